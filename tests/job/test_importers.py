"""Configs of TRL, Axolotl and LLaMA-Factory. The expected defaults are those in each tool's source."""

import json
import re
from pathlib import Path

import pytest
import yaml

from neuron_po import Refused, load_job, plan
from neuron_po.commands.convert import convert
from neuron_po.job.documents import lookup
from tests.support.processes import cli

TRL = {"type": "dpo", "model_name_or_path": "a/model", "dataset_name": "a/pairs", "use_peft": True}
AXOLOTL = {
    "base_model": "a/model",
    "adapter": "lora",
    "lora_r": 4,
    "lora_alpha": 8,
    "lora_dropout": 0.1,
    "lora_target_linear": True,
    "learning_rate": "2e-4",
    "datasets": [{"path": "a/chats", "type": "chat_template"}],
}
GRPO = TRL | {"type": "grpo", "reward_funcs": ["accuracy_reward"]}
FACTORY = {"model_name_or_path": "a/model", "do_train": True, "dataset": "tasks", "template": "llama3"}
FACTORY_V1 = {"type": "dpo", "model": "a/model", "peft_config": {"name": "lora"}, "train_dataset": "data/sets.yaml"}
UNREAD = dict.fromkeys(("system", "context", "history", "tools", "weight"))
SHAREGPT = {"formatting": "sharegpt", "file_name": "chats.json"}
INFO = {
    "tasks": {"file_name": "tasks.json"},
    "chats": SHAREGPT,
    "renamed": {"file_name": "tasks.json", "columns": {"prompt": "q", "response": "a"}},
    "queried": {"file_name": "tasks.json", "columns": {"prompt": "q", "query": "passage"}},
    "pairs": {"hf_hub_url": "a/pairs", "subset": "en", "formatting": "sharegpt", "ranking": True}
    | {"columns": {"messages": "talk", "chosen": "good", "rejected": "bad"}},
    "ordered": {"file_name": "ordered.json", "ranking": True},
    "sampled": {"file_name": "tasks.json", "num_samples": 5},
    "votes": SHAREGPT | {"columns": {"kto_tag": "liked"}, "tags": {"role_tag": "role", "user_tag": "user"}},
    "pictures": SHAREGPT | {"columns": {"images": "images"}},
    "swapped": SHAREGPT | {"tags": {"user_tag": "gpt"}},
}


@pytest.fixture(autouse=True)
def data_folder(private_folders):
    Path("data").mkdir()
    Path("data/dataset_info.json").write_text(json.dumps(INFO))
    Path("data/sets.yaml").write_text("pairs: {path: a/pairs, split: train_prefs, converter: pair}")


def saved(config, name="config.yaml"):
    Path(name).parent.mkdir(parents=True, exist_ok=True)
    Path(name).write_text(config if isinstance(config, str) else yaml.safe_dump(config))
    return name


def chats(**keys):
    return {"datasets": [AXOLOTL["datasets"][0] | keys]}


def values(job, keys):
    """Paths are given from the working directory."""
    dumped = json.loads(job.model_dump_json().replace(f"{Path.cwd()}/", ""))
    return {key: lookup(dumped, key) for key in keys}


# fmt: off
CONVERSIONS = {
    "trl defaults": (TRL, {
        "train.batch_size": 8, "train.learning_rate": 1e-6, "train.num_train_epochs": 3, "train.seed": 42,
        "train.lr_scheduler_type": "linear", "train.warmup_ratio": 0, "train.gradient_checkpointing": True,
        "train.save_total_limit": None, "precision": "bfloat16", "dataset.max_length": 1024, "shape": [1, 2048],
        "dataset.overlong": "cut_end", "dataset.train.split": "train", "dataset.eval": None, "lora.rank": 16,
        "lora.alpha": 32, "lora.dropout": 0, "lora.target_modules": ["q_proj", "v_proj"], "dataset.literal": True,
    }),
    "trl sft keeps dropout": (TRL | {"type": "sft", "beta": 0.3}, {
        "train.learning_rate": 2e-5, "lora.dropout": 0.05, "train.disable_dropout": False, "loss.beta": None,
        "dataset.score_prompts": "conversations",
    }),
    "trl sft on answers": (TRL | {"type": "sft", "assistant_only_loss": True, "eos_token": "<e>", "max_length": None}, {
        "dataset.score_prompts": "never", "dataset.special_tokens.eos_token": "<e>", "dataset.max_length": None,
    }),
    "trl packs full rows": (TRL | {"type": "sft", "packing": True, "max_length": 100, "completion_only_loss": False}, {
        "train.batch_tokens": 800, "dataset.score_prompts": "always",
    }),
    "trl experts": (TRL | {"lora_target_modules": "all-linear", "lora_target_parameters": ["experts.down_proj"]}, {
        "lora.target_modules": ["all-linear", "experts.down_proj"], "lora.expert_rank": 16,
    }),
    "trl grpo": (GRPO | {"gradient_accumulation_steps": 4, "scale_rewards": False, "use_vllm": True, "top_k": 0}, {
        "type": "grpo", "train.batch_size": 4, "rollout.n": 8, "rollout.max_new_tokens": 512, "loss.beta": 0,
        "loss.scale_rewards": "none", "train.learning_rate": 1e-6, "lora.dropout": 0.05, "dataset.max_length": None,
    }),
    "trl rloo": (GRPO | {"type": "rloo", "max_completion_length": 40, "epsilon_high": 0.3}, {
        "loss.type": ["rloo"], "loss.beta": 0.05, "train.batch_size": 4, "rollout.n": 2, "rollout.max_new_tokens": 40,
        "dataset.max_completion_length": None, "loss.epsilon_high": 0.3,
    }),
    "trl online dpo": (TRL | {"type": "online_dpo", "reward_model_path": "a/scorer", "beta": [0.2]}, {
        "type": "dpo", "train.batch_size": 8, "rollout.n": 2, "rollout.max_new_tokens": 64, "rollout.temperature": 0.9,
        "loss.beta": 0.2, "train.learning_rate": 5e-7, "dataset.max_prompt_length": 448, "lora.dropout": 0,
    }),
    "trl kto keeps the order": (TRL | {"type": "kto"}, {"train.shuffle": False, "shape": [1, 1024]}),
    "trl reward": (TRL | {"type": "reward", "lora_modules_to_save": ["score"], "lora_task_type": "SEQ_CLS"}, {
        "train.learning_rate": 1e-4, "dataset.overlong": "drop",
    }),
    "trl cpo": (TRL | {"type": "cpo", "loss_type": "sigmoid"}, {"type": "dpo", "loss.type": ["cpo"]}),
    "trl simpo keeps its sft term": (TRL | {"type": "cpo", "loss_type": "simpo"}, {"loss.cpo_alpha": 1}),
    "trl step": (TRL | {"per_device_train_batch_size": 2, "gradient_accumulation_steps": 3, "num_processes": 4}, {
        "train.batch_size": 24,
    }),
    "trl evaluates at each log entry": (TRL | {"eval_strategy": "steps", "logging_steps": 7, "save_strategy": "no"}, {
        "train.eval_steps": 7, "dataset.eval.split": "test", "train.save_steps": None,
    }),
    "trl eval_steps without a strategy": (TRL | {"eval_steps": 5, "save_strategy": "epoch"}, {
        "train.eval_steps": None, "train.save_steps": "epoch",
    }),
    "trl warm-up": (TRL | {"warmup_steps": 5, "warmup_ratio": 0.1, "max_steps": -1}, {
        "train.warmup_steps": 5, "train.max_steps": None,
    }),
    "trl constant": (TRL | {"lr_scheduler_type": "constant", "warmup_steps": 5}, {"train.warmup_steps": None}),
    "trl sigmoid is not smoothed": (TRL | {"label_smoothing": 0.1}, {"loss.label_smoothing": None}),
    "trl robust is smoothed": (TRL | {"label_smoothing": 0.1, "loss_type": "robust"}, {"loss.label_smoothing": 0.1}),
    "trl older keys": (TRL | {"rpo_alpha": 0.5, "max_prompt_length": 64, "bf16": "no", "load_in_4bit": True}, {
        "loss.type": ["sigmoid", "sft"], "loss.loss_weights": [1, 0.5], "dataset.truncation_mode": "keep_end",
        "precision": "float32", "quantization": "nf4",
    }),
    "trl mix": (TRL | {"datasets": [{"path": "json", "data_files": ["a.json", "b.json"]}], "test_split_size": 0.2}, {
        "dataset.train": ["a.json", "b.json"], "dataset.eval": 0.2, "dataset.exact_split": True,
    }),
    "trl rslora": (TRL | {"use_rslora": True, "lora_r": 64, "lora_alpha": 2}, {"lora.alpha": 16}),
    "trl no sync": (TRL | {"sync_ref_model": "no", "ref_model_sync_steps": 4}, {"loss.ref_model_sync_steps": None}),
    "trl long": (TRL | {"max_length": 3000}, {"shape": [1, 4096], "context": 8192}),
    "axolotl defaults": (AXOLOTL, {
        "type": "sft", "train.batch_size": 1, "train.learning_rate": 2e-4, "train.num_train_epochs": 1,
        "train.lr_scheduler_type": "cosine", "train.warmup_rule": "axolotl", "train.seed": 42,
        "train.save_steps": "epoch",
        "dataset.max_length": 512, "dataset.overlong": "drop", "dataset.chat_template": "model", "precision": "auto",
        "lora.dropout": 0.1, "lora.target_modules": "linear-names", "output_dir": "model-out",
    }),
    "axolotl qlora": (AXOLOTL | {"adapter": "qlora", "load_in_4bit": True, "load_in_8bit": False}, {
        "quantization": "nf4", "adapter": None,
    }),
    "axolotl template": (AXOLOTL | {"default_system_message": "Hi", "chat_template_kwargs": {"think": False}}, {
        "dataset.system": "Hi", "dataset.chat_template_kwargs": {"think": False},
    }),
    "axolotl speakers": (AXOLOTL | chats(roles={"user": ["pupil", "human"], "assistant": ["tutor"]}), {
        "dataset.speakers": {"pupil": "user", "tutor": "assistant"},
    }),
    "axolotl reasoning": (AXOLOTL | chats(field_thinking="thinking", split_thinking=False), {"type": "sft"}),
    "axolotl marked turns": (AXOLOTL | chats(message_field_training="train", roles_to_train=["gpt", "assistant"]), {
        "type": "sft",
    }),
    "axolotl intervals": (AXOLOTL | {"num_epochs": 2, "evals_per_epoch": 4, "val_set_size": 0.1, "warmup_steps": 1}, {
        "train.eval_steps": 0.125, "dataset.eval": 0.1, "train.warmup_steps": 2,
    }),
    "axolotl nothing held out": (AXOLOTL | {"evals_per_epoch": 4, "val_set_size": 0}, {"train.eval_steps": None}),
    "axolotl floor": (AXOLOTL | {"cosine_min_lr_ratio": 0.1, "warmup_steps": 0, "wandb_project": None}, {
        "train.lr_scheduler_type": "cosine_with_min_lr", "train.lr_scheduler_kwargs.min_lr_rate": 0.1,
        "train.warmup_ratio": 0, "train.report_to": [],
    }),
    "axolotl shared batch": (AXOLOTL | {"micro_batch_size": 3, "num_processes": 8, "tensor_parallel_size": 4}, {
        "train.batch_size": 6, "tensor_parallel_size": "auto",
    }),
    "axolotl alpaca": (AXOLOTL | chats(type="alpaca", path="tasks.jsonl", split="train[:50]"), {
        "dataset.chat_template": "alpaca", "dataset.train.max_rows": 50, "dataset.train.split": None,
    }),
    "axolotl orpo": (AXOLOTL | {"rl": "orpo", "orpo_alpha": 0.2} | chats(type="chatml.intel"), {
        "loss.type": ["orpo"], "loss.beta": 0.2, "lora.dropout": 0, "dataset.chat_template": "chatml",
        "dataset.columns": {"prompt": "question", "context": None, "history": None, "weight": None, "tools": None},
        "lora.trainable_tokens": [],
    }),
    "axolotl dpo reads no system": (AXOLOTL | {"rl": "dpo", "sample_packing": True}, {
        "dataset.columns": UNREAD | {"prompt": "messages", "chosen": "chosen", "rejected": "rejected"},
        "train.batch_tokens": None,
    }),
    "axolotl argilla_chat": (AXOLOTL | {"rl": "dpo"} | chats(type="llama3.argilla_chat"), {"dataset.columns": UNREAD}),
    "axolotl packs": (AXOLOTL | {"sample_packing": True, "micro_batch_size": 2, "train_on_inputs": True}, {
        "train.batch_tokens": 1024, "dataset.score_prompts": "always",
    }),
    "axolotl head": (AXOLOTL | {"lora_target_modules": ["lm_head"], "special_tokens": {"bos_token": "<s>"}}, {
        "lora.target_modules": ["linear-names", "lm_head"], "dataset.special_tokens.bos_token": "<s>",
    }),
    "axolotl own template": (AXOLOTL | {"base_model": "Qwen/Qwen3.5-9B", "chat_template": "qwen3_5"}, {
        "dataset.chat_template": "model", "lora.trainable_tokens": "auto",
    }),
    "axolotl fields": (AXOLOTL | {"rl": "dpo"} | chats(type={"field_chosen": "good", "prompt_format": "{prompt}"}), {
        "dataset.columns": UNREAD | {"chosen": "good"}, "dataset.chat_template": "none",
    }),
    "axolotl reward": (AXOLOTL | {"reward_model": True, "num_labels": 1} | chats(type="bradley_terry.chat_template"), {
        "type": "reward", "dataset.columns.prompt": "input",
    }),
    "factory defaults": (FACTORY, {
        "type": "sft", "train.batch_size": 8, "train.learning_rate": 5e-5, "train.num_train_epochs": 3,
        "train.lr_scheduler_type": "linear", "train.logging_steps": 500, "train.gradient_checkpointing": True,
        "lora.rank": 8, "lora.alpha": 16, "lora.target_modules": "linear-names", "dataset.max_length": 2048,
        "dataset.train": "data/tasks.json", "dataset.chat_template": "llama_3", "lora.trainable_tokens": [],
        "dataset.overlong": "refuse",
    }),
    "factory lora": (FACTORY | {"lora_rank": 32, "lora_target": "q_proj, o_proj", "quantization_bit": 8}, {
        "lora.alpha": 64, "lora.target_modules": ["q_proj", "o_proj"], "quantization": "int8",
    }),
    "factory orpo": (FACTORY | {"stage": "dpo", "dataset": "pairs", "pref_loss": "orpo"}, {
        "loss.sft_per_answer": True,
    }),
    "factory columns": (FACTORY | {"dataset": "renamed", "max_samples": 9}, {
        "dataset.columns": UNREAD | {"prompt": "q", "response": "a"},
        "dataset.train.max_rows": 9,
    }),
    "factory simpo": (FACTORY | {"stage": "dpo", "dataset": "pairs", "pref_loss": "simpo", "pref_beta": 2}, {
        "loss.type": ["simpo"], "loss.beta": 2, "loss.cpo_alpha": None, "dataset.train.subset": "en",
        "dataset.columns": UNREAD | {"messages": "talk", "chosen": "good", "rejected": "bad"},
    }),
    "factory reference lacks the adapter": (
        FACTORY | {"stage": "kto", "dataset": "votes", "adapter_name_or_path": "a/lora", "kto_rejected_weight": 2}, {
        "adapter": "a/lora", "reference": {"model": "a/model", "adapter": None}, "loss.undesirable_weight": 2,
        "dataset.columns": UNREAD | {"messages": "conversations", "label": "liked"},
    }),
    "factory answers in order": (FACTORY | {"stage": "rm", "dataset": "ordered"}, {
        "type": "reward", "dataset.columns": UNREAD | {"prompt": "instruction", "responses": "output"},
    }),
    "factory system": (FACTORY | {"template": "zephyr"}, {"dataset.system": "You are Zephyr, a helpful assistant."}),
    "factory v1 takes 4 bits": (FACTORY_V1 | {"quant_config": {"name": "bnb"}}, {"quantization": "nf4"}),
    "factory v1": (FACTORY_V1, {
        "train.batch_size": 1, "train.learning_rate": 1e-4, "train.lr_scheduler_type": "constant",
        "train.weight_decay": 0.01, "lora.rank": 8, "lora.dropout": 0.05, "dataset.train.split": "train_prefs",
    }),
}
# fmt: on


@pytest.mark.parametrize(("config", "expected"), CONVERSIONS.values(), ids=CONVERSIONS)
def test_a_config_becomes_the_job_that_its_tool_would_run(config, expected):
    job = load_job(saved(config))
    assert values(job, expected) == expected
    printed = convert(config)
    assert load_job(saved(printed, "elsewhere/job.yaml")) == job == load_job(yaml.safe_load(printed))


@pytest.mark.parametrize(("config", "_"), CONVERSIONS.values(), ids=CONVERSIONS)
def test_the_printed_job_names_every_key_that_was_given(config, _):
    printed = convert(config)
    assert [key for key, value in config.items() if value is not None and key not in printed] == []


@pytest.mark.parametrize(
    ("config", "messages"),
    [
        (TRL | {"type": None, "use_peft": False}, ["add type=dpo", "add use_peft=true"]),
        (
            TRL | {"use_dora": True, "optim": "sgd", "lr_scheduler_type": "polynomial", "lerning_rate": 1, "lora_r": 0},
            ["use_dora is not", "optim sgd", "polynomial", "did you mean learning_rate?", "  lora_r: should be"],
        ),
        (TRL | {"gradient_accumulation_steps": "four", "datasets": "a"}, ["must be a whole number", "must be a list"]),
        (TRL | {"load_best_model_at_end": True, "metric_for_best_model": "accuracy"}, ["metric_for_best_model"]),
        (TRL | {"model_revision": "v2", "resume_from_checkpoint": "out/5"}, ["model_revision", "adapter=..."]),
        (TRL | {"lora_modules_to_save": ["lm_head"], "num_generations": 4}, ["nearest is lora.", "add type=grpo"]),
        (GRPO | {"tools": ["a"], "environment_factory": "b", "top_k": 5}, ["tools is", "environment_factory", "top_k"]),
        (GRPO | {"num_generations": 3, "steps_per_generation": 2}, ["must divide", "steps_per_generation must be 1"]),
        (GRPO | {"reward_funcs": None, "loss_type": "sapo"}, ["add reward=FILE.py:NAME", "  loss_type: grpo has no"]),
        (AXOLOTL | {"base_model": "Qwen/Qwen3.5-9B", "chat_template": "qwen3"}, ["qwen3 is not built in"]),
        (FACTORY | {"stage": "dpo", "ref_model": "a/b", "quantization_bit": 4}, ["ref_model_quantization_bit must"]),
        (TRL | {"loss_type": ["sigmoid", "robust"], "label_smoothing": 0.1}, ["would smooth sigmoid too"]),
        (TRL | {"load_in_4bit": True, "load_in_8bit": True, "bnb_4bit_quant_type": "fp4"}, ["exclude", "are nf4"]),
        (FACTORY | {"quantization_bit": 3, "quantization_method": "hqq"}, ["quantization_bit 3", "method hqq"]),
        (AXOLOTL | {"adapter": None, "rl": "grpo"}, ["full fine-tuning", "rl grpo"]),
        (AXOLOTL | {"use_pose": True, "plugins": ["x.KDPlugin"]}, ["use_pose", "KDPlugin"]),
        (AXOLOTL | chats(train_on_eos="last", roles={"user": ["gpt"]}), ["datasets.0.train_on_eos", "rename gpt"]),
        (AXOLOTL | chats(type={"format": "Q: {instruction}"}), ["datasets.0.type.format"]),
        (AXOLOTL | chats(path="a.json", split="train[:10%]") | {"val_set_size": 50}, ["a slice", "counts records"]),
        (AXOLOTL | {"datasets": [*AXOLOTL["datasets"], {"path": "a/b", "type": "alpaca"}]}, ["mixes the formats"]),
        (FACTORY | {"stage": "ppo", "finetuning_type": "full", "pissa_init": True}, ["ppo", "full", "pissa_init"]),
        (FACTORY | {"dataset": "lost", "template": "vicuna"}, ["names lost", "template vicuna"]),
        (FACTORY | {"dataset_dir": "nowhere"}, ["nowhere/dataset_info.json"]),
        (FACTORY | {"dataset": "pictures,swapped"}, ["pictures.columns.images", "swapped.tags.user_tag"]),
        (FACTORY | {"dataset": "sampled,queried", "resize_vocab": True}, ["at random", "query", "resize_vocab"]),
    ],
)
def test_all_that_cannot_be_honoured_is_refused_in_one_message(config, messages):
    with pytest.raises(Refused) as refusal:
        load_job(config)
    assert [message for message in messages if message not in str(refusal.value)] == []


def test_overrides_may_be_in_either_tools_keys_and_stand_in_for_what_was_refused():
    config = FACTORY | {"dataset": "lost", "template": "vicuna", "pissa_init": True, "warmup_steps": 5}
    theirs = ["pissa_init=false", "num_processes=2"]
    job = load_job(config, [*theirs, "dataset.train=a.csv", "dataset.chat_template=gemma", "train.warmup_ratio=0.2"])
    expected = {"train.batch_size": 16, "dataset.train": "a.csv", "train.warmup_ratio": 0.2}
    assert values(job, expected) == expected


def test_data_that_an_override_names_may_have_another_layout():
    assert load_job(FACTORY, ["dataset.train=chats.jsonl"]).dataset.columns == {}


def test_data_is_found_above_the_config_and_output_goes_to_the_working_directory(tmp_path, monkeypatch):
    path = tmp_path / saved(FACTORY | {"output_dir": "saves/a"}, "examples/lora/sft.yaml")
    monkeypatch.chdir(tmp_path / "examples")
    job = load_job(path)
    assert (job.dataset.train, job.output_dir) == (f"{tmp_path}/data/tasks.json", f"{tmp_path}/examples/saves/a")


def test_a_later_refusal_begins_with_the_configs_key(zoo):
    config = TRL | {"model_name_or_path": zoo.model(), "lora_target_modules": ["nothing"]}
    with pytest.raises(Refused, match=r"^lora_target_modules: "):
        plan(config)


def test_ignored_keys_are_named_once(capsys):
    load_job(AXOLOTL | {"flash_attention": True, "sample_packing": True, "micro_batch_size": 2})
    said = capsys.readouterr().err
    assert said.count("flash_attention") == 1 and "2 a device x 1 accumulated x 1 device" in said


def test_each_source_keeps_its_columns_and_its_share():
    mixing = {"dataset": "tasks, renamed", "mix_strategy": "interleave_over", "interleave_probs": "0.25,0.75"}
    data = load_job(FACTORY | mixing).dataset
    assert [(source.columns["prompt"], source.weight) for source in data.train] == [("instruction", 0.25), ("q", 0.75)]
    assert (data.columns, data.epoch) == ({}, "all_exhausted")
    mixed = [{"path": "a/one", "fraction": 1, "columns": ["chosen", "rejected"]}, {"path": "a/two", "fraction": 3}]
    data = load_job(TRL | {"datasets": mixed}).dataset
    assert ([source.weight for source in data.train], data.epoch) == ([1, 3], "first_exhausted")
    assert data.train[0].columns["prompt"] is None and "chosen" not in data.train[0].columns


def test_trls_rewards_keep_their_order_and_weights(tmp_path):
    Path("mine.py").touch()
    functions = ["think_format_reward", "mine.check", "a.package.check"]
    job = load_job(
        GRPO | {"reward_model_name_or_path": "a/rm", "reward_funcs": functions, "reward_weights": [1, 2, 3, 4]}
    )
    sources = ["a/rm", "trl.rewards:think_format_reward", f"{tmp_path}/mine.py:check", "a.package:check"]
    assert [(one.source, one.weight) for one in job.reward] == list(zip(sources, [1, 2, 3, 4], strict=True))


def test_axolotl_warms_up_as_its_builder_does():
    default, tenth = (load_job(AXOLOTL | keys).train for keys in ({}, {"warmup_ratio": 0.1}))
    assert [default.warmup(steps) for steps in (1, 40, 99, 10_000)] == [0, 2, 2, 100]
    assert [tenth.warmup(steps) for steps in (9, 39, 10_000)] == [0, 3, 1000]


@pytest.mark.parametrize(
    "config",
    [
        AXOLOTL | {"lora_modules_to_save": ["lm_head"]},
        AXOLOTL | {"tokenizer_use_mistral_common": True},
        AXOLOTL | {"dataset_exact_deduplication": True},
        AXOLOTL | {"chat_template": "jamba"},
        FACTORY | {"template": "vicuna"},
        TRL | {"use_peft": False},
    ],
)
def test_the_override_that_a_refusal_suggests_works(config):
    with pytest.raises(Refused) as refusal:
        load_job(config)
    load_job(config, re.search(r"[\w.]+=(\[.*\]|\w+)", str(refusal.value))[0])


def test_convert_prints_no_secret_and_keeps_a_keys_name_inside_its_comment():
    config = {key: value for key, value in TRL.items() if key != "type"}
    config |= {"hub_token": "hf_secret", "hub_x\npacking: false": 1, "lora_r": 4}
    printed = cli("convert", saved(config), "type=kto").out
    assert "hf_secret" not in printed and "rank: 4 # from lora_r" in printed
    assert load_job(saved(printed)).packing
