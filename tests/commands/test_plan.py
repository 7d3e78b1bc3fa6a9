import json
import re
import shutil
import sys
from pathlib import Path

import pytest
from rich.console import Console

import neuron_po
from neuron_po import Refused, console
from tests.support import tiny
from tests.support.data import ids_of
from tests.support.processes import ROOT, cli

LLAMAS = {
    "1B": {
        "hidden_size": 2048,
        "intermediate_size": 8192,
        "num_hidden_layers": 16,
        "num_attention_heads": 32,
        "tie_word_embeddings": True,
    },
    "8B": {"hidden_size": 4096, "intermediate_size": 14336, "num_hidden_layers": 32, "num_attention_heads": 32},
}
QWEN3_30B = {
    "model_type": "qwen3_moe",
    "vocab_size": 151936,
    "num_hidden_layers": 48,
    "hidden_size": 2048,
    "head_dim": 128,
    "num_attention_heads": 32,
    "num_key_value_heads": 4,
    "num_experts": 128,
    "num_experts_per_tok": 8,
    "moe_intermediate_size": 768,
}


@pytest.fixture
def llama(zoo, tmp_path):
    """A real model's configuration, with no weights."""

    def make(size):
        folder = shutil.copytree(zoo.model(), tmp_path / size, ignore=shutil.ignore_patterns("*.safetensors"))
        (folder / "config.json").write_text(
            json.dumps(LLAMAS[size] | {"model_type": "llama", "num_key_value_heads": 8, "vocab_size": 128256})
        )
        return str(folder)

    return make


def test_counts_and_fill_are_those_of_the_ids(job):
    made = job(packing=False, train__num_train_epochs=2, shape=[3, 64])
    plan = cli("plan", made, "--json").json()
    examples = [[(*prompt, *answer) for answer in answers] for prompt, answers, _ in ids_of(made)]
    # A slot holds a token and the one that it predicts, so there is one for each opening of two tokens or more.
    tokens = sum(len({text[:end] for text in texts for end in range(2, len(text) + 1)}) for texts in examples)
    written = sum(len(text) for texts in examples for text in texts)
    assert plan["tokens"] == {"written": written, "shared": tokens, "slots": 7 * 3 * 64}
    assert (plan["examples"], plan["steps"], plan["batches"], plan["key"], plan["cached"]) == (14, 8, 7, None, False)
    assert plan["fill"] == pytest.approx(tokens / (7 * 3 * 64))
    assert not Path("run").exists() and not Path("cache").exists()


def test_advice_is_an_override_that_raises_the_fill(job):
    made = job(shape=[1, 1024], backend="auto", target="trn1", world_size=1)
    before = neuron_po.plan(made)
    after = neuron_po.plan(made, overrides=[before["advice"].split()[0]])
    assert after["fill"] > 2 * before["fill"] and after["truncated"] == 0
    # A CPU skips the padding, so its run has nothing to warn of.
    on_cpu = job(shape=[1, 1024])
    assert neuron_po.plan(on_cpu)["advice"] is None
    assert "token slots" not in cli("train", on_cpu, "train.max_steps=1").err


def test_likely_mistakes_are_warned_of(job):
    rows = [row | {"chosen": row["rejected"] + " now"} for row in tiny.rows(count=30)]
    swapped = rows[1] | {"chosen": rows[1]["rejected"], "rejected": rows[1]["chosen"]}
    warnings = "\n".join(
        neuron_po.plan(
            job(dataset__train=[*rows, rows[0], swapped], dataset__eval=[rows[5]], train__learning_rate=1e-8)
        )["warnings"]
    )
    for expected in (
        "earlier one (records 30)",
        "contradict each other (records 1, 31)",
        "also in dataset.eval (records 5)",
        "longer in 97%",
        "barely moves",
    ):
        assert expected in warnings
    assert neuron_po.plan(job(dataset__chat_template="none"))["warnings"] == []


def test_a_run_with_no_step_above_rate_zero_is_refused(job):
    with pytest.raises(Refused, match="nothing trains"):
        neuron_po.plan(job(train__batch_size=99, train__warmup_ratio=0.03))


def test_kto_classes_are_checked(job):
    def warnings(labels, **changes):
        rows = [row | {"label": label} for row, label in zip(tiny.rows("kto"), labels, strict=False)]
        return neuron_po.plan(job("kto", dataset__train=rows, dataset__chat_template="none", **changes))["warnings"]

    assert "every example is desirable" in warnings([1, 1, 1])[0]
    assert "undesirable_weight between 2.26 and 3," in warnings([1, 1, 1, 0])[0]
    assert (
        warnings([1, 1, 1, 0], loss__undesirable_weight="auto")
        == warnings([1, 1, 1, 0], loss__undesirable_weight=2.5)
        == []
    )


def use_colour():
    console.out = Console(force_terminal=True, color_system="standard", no_color=False, markup=False, highlight=False)


@pytest.mark.parametrize("colour", [False, True])
def test_shown_examples_mark_scored_tokens_and_cuts_and_stay_text(job, colour):
    row = {"prompt": "a" + " cat" * 60 + "[bold]\x1b[2J", "chosen": " yes", "rejected": " no"}
    text = cli("plan", job(dataset__train=[row]), "--show", 1, before=use_colour if colour else None).out
    assert "[[ yes<|im_end|>]]" in text and " tokens cut>" in text and "[bold]\\x1b[2J" in text
    assert ("\x1b[32m" in text) == colour and "\x1b[2J" not in text and len(text.splitlines()) < 40


def use_ascii():
    sys.stdout.reconfigure(encoding="ascii", errors="strict")


def test_text_that_the_terminal_cannot_encode_is_shown_escaped(job):
    row = {"prompt": "a café", "chosen": " yes ✅", "rejected": " no"}
    text = cli("plan", job(dataset__train=[row]), "--show", 1, before=use_ascii).out
    assert "a caf\\xe9" in text and "[[ yes \\u2705<|im_end|>]]" in text


def test_the_shipped_jobs_fit_their_instances(job, llama):
    data = f"dataset.train={job()['dataset']['train']}"
    small = neuron_po.plan(ROOT / "launch/llama-3.2-1b.yaml", overrides=[f"model={llama('1B')}", data])
    large = neuron_po.plan(ROOT / "launch/llama-3.1-8b.yaml", overrides=[f"model={llama('8B')}", data])
    assert (small["instance"], small["trainable_parameters"]) == ("trn1.2xlarge", 11_272_192)
    assert (large["instance"], large["tensor_parallel_size"], large["trainable_parameters"]) == (
        "trn1.32xlarge",
        8,
        41_943_040,
    )
    assert large["memory"]["weights"] == pytest.approx(2 * 8.03e9 / 8, rel=0.01)


@pytest.mark.parametrize(
    ("world", "batch", "tensor"), [(2, 32, 1), (2, 8, 2), (32, 32, 8), (32, 16, 32), (32, 256, 1), (64, 64, 8)]
)
def test_auto_takes_the_least_tensor_size_that_keeps_ranks_fed(job, world, batch, tensor):
    assert (
        neuron_po.plan(job(backend="auto", target="trn1", world_size=world, train__batch_size=batch))[
            "tensor_parallel_size"
        ]
        == tensor
    )


def test_llama_8b_fits_with_a_long_context_where_one_long_row_would_not(job, llama):
    overrides = [f"model={llama('8B')}", f"dataset.train={job()['dataset']['train']}"]
    shipped = ROOT / "launch/llama-3.1-8b.yaml"
    plan = neuron_po.plan(shipped, overrides=[*overrides, "context=32768"])
    assert plan["instance"] == "trn1.32xlarge" and plan["instructions"] < 5e6
    assert 0 < plan["memory"]["earlier_rows"] < plan["memory"]["total"] < 16 * 2**30
    with pytest.raises(Refused, match="The job needs about"):
        neuron_po.plan(shipped, overrides=[*overrides, "shape=[1,32768]"])


def test_a_graph_past_the_compilers_instruction_limit_is_refused(job, llama):
    made = job(model=llama("8B"), backend="auto", target="trn1.2xlarge", precision="auto", shape=[8, 1024])
    with pytest.raises(Refused, match=r"million instructions .* the compiler takes 5 million"):
        neuron_po.plan(made, overrides=["quantization=nf4", "train.gradient_checkpointing=true"])


def test_a_shared_opening_is_laid_down_once_in_a_row(job):
    opening = "a" + " cat" * 999
    rows = [row | {"prompt": f"{opening} {row['prompt']}"} for row in tiny.rows(count=128)]
    plan = neuron_po.plan(job(dataset__train=rows, shape=[1, 2048], train__batch_size=32))
    assert plan["truncated"] == 0 and plan["batches"] <= 8 and plan["tokens"]["written"] > 20 * plan["tokens"]["shared"]


def test_the_context_that_plan_names_keeps_examples_whole(job):
    made = job(dataset__train=[row | {"prompt": "a" + " cat" * 150} for row in tiny.rows()])
    (context,) = set(re.findall(r"context[=:] ?(\d+)", " ".join(neuron_po.plan(made)["warnings"])))
    assert neuron_po.plan(made, overrides=[f"context={context}"])["truncated"] == 0


def test_a_job_that_cannot_fit_is_refused_with_settings_that_do(job, llama):
    made = job(model=llama("8B"), backend="auto", target="trn1", precision="auto", world_size=2, shape=[1, 2048])
    with pytest.raises(Refused, match="would fit") as refusal:
        neuron_po.plan(made)
    remedies = str(refusal.value).splitlines()[1:]
    assert len(remedies) >= 3
    for line in remedies:
        assert neuron_po.plan(made, overrides=line.partition("(")[0].split())["memory"]["total"] < 16 * 2**30


def test_a_job_may_repeat_its_start_adapters_layout_but_not_ask_for_another(job, zoo):
    made = job(adapter=zoo.adapter(zoo.model()))
    stored = json.loads(Path(made["adapter"], "adapter_config.json").read_text())
    same = {"rank": stored["r"], "alpha": stored["lora_alpha"], "target_modules": stored["target_modules"]}
    assert neuron_po.plan(made | {"lora": same})["trainable_parameters"] == neuron_po.plan(made)["trainable_parameters"]
    for key, value in {"rank": 16, "alpha": 32, "target_modules": ["k_proj"]}.items():
        with pytest.raises(Refused, match=f"lora.{key}: the start adapter has"):
            neuron_po.plan(made | {"lora": same | {key: value}})


def test_llama_8b_fits_with_32_slots_of_1024_tokens_for_each_copy(job, llama):
    overrides = [f"model={llama('8B')}", f"dataset.train={job()['dataset']['train']}"]
    overrides += ["rollout.slots=32", "rollout.max_new_tokens=1024"]
    plan = neuron_po.plan(ROOT / "launch/llama-3.1-8b.yaml", overrides=overrides)
    # A rank has one key-value head of 128 in each of 32 layers, and the cache is counted twice.
    cache = 32 * 1024 * 32 * 2 * 128 * 2
    assert plan["instance"] == "trn1.32xlarge" and 2 * cache < plan["memory"]["sampling"] < 2.2 * cache
    assert 0 < plan["graph_instructions"]["decode"] < plan["instructions"]


@pytest.mark.parametrize(
    ("kind", "trained", "place"), [("dpo", 8, {"backend": "auto", "target": "trn1"}), ("kto", 8, {}), ("sft", 1, {})]
)
def test_a_job_with_a_reward_counts_the_answers_that_it_will_sample(job, kind, trained, place):
    Path("check.py").write_text("def right(completions, **_): return [0.0] * len(completions)")
    prompts = [{"prompt": row["prompt"]} for row in tiny.rows()]
    made = job(kind, dataset__train=prompts, reward="check.py:right", rollout={"max_new_tokens": 20}, **place)
    plan = neuron_po.plan(made, overrides=["dataset.threshold=0.5"] * (kind == "kto"), show=len(prompts))
    assert plan["tokens"]["written"] == trained * sum(len(shown["prompt"]["ids"]) + 20 for shown in plan["shown"])
    assert plan["work"]["flops"]["sampling"] > 0


TRN1 = {"backend": "auto", "target": "trn1", "world_size": 1, "todays_defaults": True}
LONG_RANKING = {"prompt": "a" + " cat" * 150, "responses": [" yes", " no", " why", " the cat"], "scores": [4, 3, 2, 1]}


def pasted(refusal):
    return re.search(r"Add (.*?)( to train|\.$)", str(refusal.value))[1].split()


@pytest.mark.parametrize(("target", "key"), [("trn1", "context"), ("trn2", "shape")])
def test_what_fixed_shapes_cannot_hold_is_refused_with_settings_that_work_and_a_cpu_takes_it(job, target, key):
    on_cpu = neuron_po.plan(job(dataset__train=[LONG_RANKING], todays_defaults=True))
    compiled = job(dataset__train=[LONG_RANKING], **TRN1 | {"target": target})
    with pytest.raises(Refused, match="4 answers") as refusal:
        neuron_po.plan(compiled)
    overrides = pasted(refusal)
    assert [override.partition("=")[0] for override in overrides] == [key, "dataset.answers"]
    for plan in (on_cpu, neuron_po.plan(compiled, overrides=overrides)):
        assert plan["truncated"] == 0 and plan["rankings"]["answers"] == 4


def test_too_few_scored_tokens_are_refused_with_enough(job):
    made = job(**TRN1, shape=[1, 256], scored_tokens=4)
    with pytest.raises(Refused, match="scored_tokens") as refusal:
        neuron_po.plan(made)
    assert (
        pasted(refusal) == ["scored_tokens=128"] and neuron_po.plan(made, overrides=pasted(refusal))["examples"] == 14
    )


def test_long_prompts_with_short_answers_are_advised_a_smaller_head(job, llama):
    rows = [row | {"prompt": row["prompt"] + " cat" * 300} for row in tiny.rows(count=8)]
    made = job(**TRN1, model=llama("1B"), precision="auto", dataset__train=rows, shape=[1, 1024])
    before = neuron_po.plan(made)
    overrides = before["advice"].partition(" would")[0].split()
    gain = sum(before["work"]["least_seconds"].values()) / sum(
        neuron_po.plan(made, overrides=overrides)["work"]["least_seconds"].values()
    )
    assert "scored_tokens=128" in overrides and f"would need {gain:.3g} times less work" in before["advice"]


def test_the_screen_names_each_sources_format_and_share_and_says_nothing_of_shapes_on_a_cpu(job):
    pairs = tiny.write_rows(Path("pairs.jsonl"), tiny.rows())
    ranked = tiny.write_rows(Path("ranked.jsonl"), [LONG_RANKING])
    sources = [{"path": pairs, "name": "pairs", "weight": 2}, {"path": ranked, "name": "ranked", "weight": 1}]
    plan = neuron_po.plan(made := job(dataset__train=sources, todays_defaults=True))
    text = " ".join(cli("plan", made).out.split())
    for source, share in zip(plan["sources"], ("66.7%", "33.3%"), strict=True):
        (layout,) = source["layouts"]
        assert f"{source['name']}: {source['examples']} examples, {share} of an epoch Format {layout}" in text
    assert not re.search("Fill|Faster|batches|Cache", text)


def test_qwen3_30b_fits_a_trn1_with_its_experts_adapted_for_little_more_work(job, llama):
    folder = Path(llama("1B"))
    (folder / "config.json").write_text(json.dumps(QWEN3_30B))
    made = job(
        **TRN1 | {"world_size": 32}, model=str(folder), precision="auto", shape=[1, 1024], train__batch_size=32
    ) | {"lora": {}}
    adapted, frozen = (neuron_po.plan(made, overrides=[f"lora.expert_rank={rank}"]) for rank in ("auto", 0))
    assert adapted["instance"] == "trn1.32xlarge"
    assert adapted["memory"]["adapter_and_optimizer"] >= 2 * 4 * 4 * adapted["trainable_parameters"] > 3 * 2**30
    assert 1 < sum(adapted["work"]["flops"].values()) / sum(frozen["work"]["flops"].values()) < 1.15
