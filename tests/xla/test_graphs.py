"""What is in the graphs, and what changes them."""

import json
import re
import shutil

import pytest

from neuron_po.cache.key import key_of
from neuron_po.errors import Refused
from neuron_po.job import load_job
from neuron_po.job.keys import job_keys
from neuron_po.objectives import OBJECTIVES
from tests.support import tiny
from tests.support.processes import call
from tests.xla.tracing import each_graph, graph_hash, hlo, operators

# AWS's table of operators, as HLO opcodes, and those that its other pages and its own models show to be accepted.
DOCUMENTED = """abs add all-gather all-reduce and atan2 batch-norm-grad batch-norm-inference batch-norm-training
    bitcast-convert broadcast ceil clamp compare concatenate constant convert cosine custom-call divide dot
    dynamic-update-slice exponential floor gather get-tuple-element iota log maximum minimum multiply negate not pad
    parameter power reduce reshape reverse rng rng-bit-generator rsqrt scatter select select-and-scatter
    shift-right-logical sign sine slice sqrt subtract tanh transpose tuple"""
ACCEPTED = "logistic reduce-scatter opt-barrier reduce-window or log-plus-one exponential-minus-one dynamic-slice"
SHARDED = {"backend": "auto", "target": "trn1", "world_size": 2, "tensor_parallel_size": 2}


def lint(jobs):
    for job in jobs:
        for name, text in each_graph(job, hlo)[1].items():
            found = operators(text)
            assert found["parameter"] and found["all-reduce"], name
            assert set(found) <= {*DOCUMENTED.split(), *ACCEPTED.split()}, (
                job,
                name,
                set(found) - {*DOCUMENTED.split(), *ACCEPTED.split()},
            )
            assert not re.search(r"\[[^\]]*(<=|\?)", text), "a dynamic shape"
            assert "custom-call" not in found


def test_every_graph_has_static_shapes_and_operators_that_neuron_takes(job, zoo):
    pair_losses = [name for name in OBJECTIVES["dpo"].loss_names if not name.startswith("aot")]
    losses = [
        ("kto", {}),
        ("sft", {"type": "dft"}),
        ("reward", {}),
        ("reward", {"type": "regression"}),
        ("dpo", {"type": pair_losses, "label_smoothing": 0.1, "use_weighting": True}),
        ("dpo", {"f_divergence_type": "alpha_divergence"}),
    ]
    jobs = [job(objective, **SHARDED, loss=loss) for objective, loss in losses]
    extras = {
        "precision": "bfloat16",
        "lora__dropout": 0.1,
        "train__gradient_checkpointing": True,
        "dataset__chat_template": "phi_3",
    }
    jobs.append(job(**SHARDED, model=zoo.model("gemma2"), context=128, **extras))
    jobs.append(job("grpo", **SHARDED, model=zoo.model("gemma2"), context=128, reward="a.py:b", precision="bfloat16"))
    call(lint, jobs + [job(**SHARDED, model=zoo.model(family), **extras) for family in ("qwen3", "granite", "phi3")])


GRAPH, NOTHING, KEY_ONLY = "changes the graphs and the key", "changes neither", "may change the key"


def classes(zoo, folder):
    """Each job key: its class, another value, and the settings that both sides of the comparison need."""
    renamed = shutil.copytree(zoo.model(), folder / "renamed")
    kto, template = {"type": "kto"}, folder / "template.jinja"
    mixture = {"model": zoo.model("mixtral"), "loss.router_aux_loss_coef": 0.5}
    floor = {"train.lr_scheduler_type": "cosine_with_min_lr"}
    writes = {"train.generate_during_eval": True}
    grpo = {"type": "grpo", "reward": "mine.py:first", "rollout.n": 2, "rollout.max_new_tokens": 8}
    template.write_text(tiny.WITH_BOS)
    neutral = {
        "format_version": 2,
        "ignore_files": ["notes.txt"],
        "merged_dtype": "float16",
        "output_dir": "elsewhere",
        "packing": False,
        "cache_dir": "elsewhere",
        "cache_remote": "elsewhere",
        "packaging": "merged_model",
        "compile": False,
        "lora.alpha": 4,
        "dataset.train": "other.jsonl",
        "dataset.eval": 0.5,
        "dataset.columns": {"prompt": "q"},
        "dataset.max_length": 20,
        "dataset.max_prompt_length": 9,
        "dataset.max_completion_length": 9,
        "dataset.truncation_mode": "keep_start",
        "dataset.overlong": "drop",
        "dataset.on_error": "skip",
        "dataset.num_proc": 2,
        "dataset.split_by": "user",
        "dataset.winners": {"1": "first", "2": "second"},
        "dataset.system": "Be brief.",
        "dataset.exact_split": True,
        "dataset.drop": ["duplicates"],
        "dataset.ignore": ["notes"],
        "dataset.speakers": {"tutor": "assistant"},
        "dataset.allow_empty": True,
        "dataset.literal": True,
        "dataset.tokenizer": "transformers",
        "dataset.cut_to_row": True,
        "dataset.chat_template_kwargs": {"thinking": False},
        "loss.beta": 1.0,
        "loss.sync_ref_model": True,
        "loss.label_smoothing": 0.1,
        "loss.ld_alpha": 0.0,
        "loss.loss_weights": [0.5],
        "train.batch_size": 1,
        "train.num_train_epochs": 3,
        "train.max_steps": 1,
        "train.learning_rate": 0.0,
        "train.lr_scheduler_type": "cosine",
        "train.warmup_ratio": 0.5,
        "train.warmup_steps": 1,
        "train.weight_decay": 1.0,
        "train.adam_beta1": 0.0,
        "train.adam_beta2": 0.5,
        "train.adam_epsilon": 1.0,
        "train.max_grad_norm": None,
        "train.shuffle": True,
        "train.seed": 1,
        "train.logging_steps": 7,
        "train.eval_steps": 1,
        "train.save_steps": 1,
        "train.save_minutes": 1,
        "train.save_total_limit": 1,
        "train.load_best_model_at_end": True,
        "train.early_stopping_patience": 1,
        "train.warmup_rule": "transformers",
        "train.report_to": ["wandb"],
    }
    return [
        *((key, NOTHING, value, {}) for key, value in neutral.items()),
        ("model", NOTHING, str(renamed), {}),
        ("model", NOTHING, zoo.model(seed=3), {}),
        ("model", GRAPH, zoo.model(intermediate_size=40), {}),
        ("model", GRAPH, zoo.model(tie_word_embeddings=True), {}),
        ("model", GRAPH, zoo.model("mistral", sliding_window=None), {"model": zoo.model("mistral")}),
        ("adapter", NOTHING, zoo.adapter(zoo.model()), {}),
        ("adapter", GRAPH, zoo.adapter(zoo.model(), r=2), {}),
        ("reference.model", GRAPH, zoo.model("qwen3"), {}),
        ("reference.adapter", GRAPH, zoo.adapter(zoo.model(), r=2), {"reference.model": zoo.model()}),
        ("type", GRAPH, "kto", {}),
        ("shape", GRAPH, [2, 32], {}),
        ("precision", GRAPH, "bfloat16", {}),
        ("dataset.chat_template", NOTHING, str(template), {}),
        ("dataset.chat_template", GRAPH, "gemma", {}),
        ("dataset.labels.desirable", NOTHING, "up", kto | {"dataset.labels": {"desirable": "y", "undesirable": "n"}}),
        (
            "dataset.labels.undesirable",
            NOTHING,
            "down",
            kto | {"dataset.labels": {"desirable": "y", "undesirable": "n"}},
        ),
        ("dataset.threshold", NOTHING, 0.5, kto),
        ("train.lr_scheduler_kwargs.min_lr", NOTHING, 0.0, floor | {"train.lr_scheduler_kwargs.min_lr": 1e-4}),
        ("train.lr_scheduler_kwargs.min_lr_rate", NOTHING, 1.0, floor | {"train.lr_scheduler_kwargs.min_lr_rate": 0.1}),
        ("loss.type", GRAPH, "ipo", {}),
        ("loss.discopop_tau", NOTHING, 1.0, {"loss.type": "discopop"}),
        ("loss.simpo_gamma", NOTHING, 0.0, {"loss.type": "simpo"}),
        ("loss.cpo_alpha", NOTHING, 0.0, {"loss.type": "cpo"}),
        ("loss.desirable_weight", NOTHING, 2.0, kto),
        ("loss.undesirable_weight", NOTHING, "auto", kto),
        ("loss.center_rewards_coefficient", NOTHING, 1.0, {"type": "reward"}),
        ("loss.function", GRAPH, "mine.py:first", {}),
        ("loss.function", NOTHING, "mine.py:second", {"loss.function": "mine.py:first"}),
        ("loss.use_weighting", GRAPH, True, {}),
        ("loss.f_divergence_type", GRAPH, "forward_kl", {}),
        ("loss.f_alpha_divergence_coef", NOTHING, 2.0, {"loss.f_divergence_type": "alpha_divergence"}),
        ("loss.ref_model_sync_steps", NOTHING, 2, {"loss.sync_ref_model": True}),
        ("loss.ref_model_mixup_alpha", NOTHING, 1.0, {"loss.sync_ref_model": True}),
        ("loss.router_aux_loss_coef", GRAPH, 0.0, mixture),
        ("loss.router_aux_loss_coef", NOTHING, 1.0, mixture),
        ("train.generate_during_eval", GRAPH, True, {}),
        ("reward", GRAPH, "mine.py:first", {"rollout.max_new_tokens": 8}),
        ("reward", NOTHING, "mine.py:second", grpo),
        ("rollout.n", KEY_ONLY, 4, grpo),
        ("rollout.slots", GRAPH, 3, writes),
        ("rollout.max_new_tokens", NOTHING, 4, grpo),
        ("rollout.max_new_tokens", GRAPH, 80, grpo | {"context": 128}),
        ("rollout.temperature", NOTHING, 0.5, grpo),
        ("rollout.top_p", NOTHING, 0.5, grpo),
        ("rollout.stop", NOTHING, ["."], grpo),
        ("loss.epsilon", NOTHING, 0.1, grpo),
        ("loss.epsilon_high", NOTHING, 0.3, grpo),
        ("loss.scale_rewards", NOTHING, "batch", grpo),
        ("loss.mask_truncated_completions", NOTHING, True, grpo),
        ("loss.num_iterations", NOTHING, 2, grpo),
        ("loss.importance_sampling_level", NOTHING, "sequence", grpo),
        ("loss.sft_per_answer", GRAPH, True, {"loss.type": "sft"}),
        ("train.batch_tokens", NOTHING, 64, {}),
        (
            "dataset.epoch",
            NOTHING,
            "first_exhausted",
            {"dataset.train": [{"path": name, "weight": 1} for name in "ab"]},
        ),
        ("dataset.score_prompts", NOTHING, "always", {"type": "sft"}),
        ("dataset.special_tokens", NOTHING, {"bos_token": "a"}, {}),
        ("lora.expert_rank", GRAPH, 0, {"model": zoo.model("mixtral")}),
        ("context", GRAPH, 128, {}),
        ("scored_tokens", GRAPH, 32, {}),
        ("quantization", GRAPH, "int8", {}),
        ("dataset.answers", GRAPH, 3, {}),
        ("lora.rank", GRAPH, 2, {}),
        ("lora.dropout", GRAPH, 0.1, {}),
        ("lora.target_modules", GRAPH, ["q_proj"], {}),
        ("lora.trainable_tokens", GRAPH, [1], {}),
        ("lora.trainable_tokens", NOTHING, [0], {"lora.trainable_tokens": [5]}),
        ("train.gradient_checkpointing", GRAPH, True, {}),
        ("train.disable_dropout", GRAPH, False, {"model": zoo.model(attention_dropout=0.1)}),
        ("backend", NOTHING, "auto", {"target": "trn1"}),
        ("target", KEY_ONLY, "trn1", {"world_size": 1}),
        ("replay", KEY_ONLY, False, {}),
        ("compiler_flags", KEY_ONLY, ["-O1"], {"target": "trn1"}),
        ("world_size", GRAPH, 2, {"target": "trn1", "world_size": 1, "tensor_parallel_size": 1}),
        ("tensor_parallel_size", GRAPH, 2, {"target": "trn1", "world_size": 2, "tensor_parallel_size": 1}),
    ]


def test_every_job_key_is_classed(zoo, tmp_path):
    assert {key for key, *_ in classes(zoo, tmp_path)} == set(job_keys())


def compare(base, table):
    seen = {}

    def look(changes):
        if (name := json.dumps(changes, sort_keys=True)) not in seen:
            setup, hashes = each_graph(load_job(base, changes), graph_hash)
            seen[name] = key_of(setup.record()), hashes
        return seen[name]

    wrong = []
    for key, kind, value, needs in table:
        try:
            (old_key, old_graphs), (new_key, new_graphs) = look(needs), look(needs | {key: value})
        except Refused as error:
            wrong.append((key, str(error)))
            continue
        if (old_graphs != new_graphs, old_key != new_key) != (kind == GRAPH, kind != NOTHING):
            wrong.append((key, value, kind, old_graphs != new_graphs, old_key != new_key))
    assert not wrong, wrong


@pytest.mark.parametrize("half", [0, 1])
def test_the_key_changes_whenever_a_graph_does(job, zoo, tmp_path, half):
    base = job(backend="xla")
    del base["train"]["batch_size"]
    call(compare, base, classes(zoo, tmp_path)[half::2])
