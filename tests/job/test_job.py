import ast
import json
import re
import subprocess
import sys
from pathlib import Path

import pytest

from neuron_po import Job, Refused, convert, load_job
from neuron_po.job import overridden_keys
from neuron_po.job.keys import job_keys
from neuron_po.job.loading import EXAMPLES, dump_job
from tests.support.processes import ROOT, cli

BASE = {"type": "dpo", "model": "owner/model", "dataset": {"train": "pairs.jsonl"}}
TEXT = "type: dpo\nmodel: owner/model\ndataset:\n  train: pairs.jsonl\ntrain:\n  learning_rate: 5e-5\n"


def write(name, content):
    Path(name).parent.mkdir(parents=True, exist_ok=True)
    Path(name).write_bytes(content if isinstance(content, bytes) else content.encode())
    return name


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        (["train.lerning_rate=1"], "train.lerning_rate: unknown key; did you mean train.learning_rate?"),
        (["beta=0.2"], "did you mean loss.beta?"),
        (["lora.r=4"], "did you mean lora.rank?"),
        (["train.bf16=true"], "train.bf16: unknown key; did you mean precision?"),
        (["train.gradient_accumulation_steps=4"], "did you mean train.batch_size? It is a whole step"),
        (["model_name_or_path=a/b"], "did you mean model?"),
        (["lora.lora_alpha=4"], "did you mean lora.alpha?"),
        (["loss.pref_beta=0.2"], "did you mean loss.beta?"),
        (["train.dataloader_num_workers=4"], "remove it (steers only speed or memory)"),
        (["lora.use_dora=true"], "TRL's use_dora is not supported"),
        (["train.eval_steps=1.5"], "train.eval_steps: "),
        (["train.lr_scheduler_type=cosine_with_min_lr"], "needs one of min_lr and min_lr_rate"),
        (["train.lr_scheduler_kwargs.min_lr=1e-6"], "has no effect on cosine; use cosine_with_min_lr"),
        (["Model=x"], "did you mean model?"),
        (["train.batch_size=true"], "train.batch_size: needs a number"),
        (["train.learning_rate=2"], "train.learning_rate: should be less than or equal to 1"),
        (["train.learning_rate=.nan"], "train.learning_rate"),
        (["shape=[1,4]"], "shape: a row holds at least 16"),
        (["shape=512"], "shape:"),
        (["loss.type=kto"], "dpo has no loss 'kto'"),
        (["loss.undesirable_weight=2"], "loss.undesirable_weight: has no effect"),
        (["loss.type=hinge", "loss.label_smoothing=0.1"], "loss.label_smoothing: has no effect"),
        (["loss.type=[sigmoid,sft]", "loss.loss_weights=[1]"], "loss.loss_weights: needs 2"),
        (["type=sft", "loss.beta=0.1"], "loss.beta: has no effect"),
        (["loss.type=orpo", "reference.model=a/b"], "reference: the orpo loss uses no reference"),
        (["dataset.columns.label=x"], "dataset.columns.label: the sigmoid loss reads no such column"),
        (["dataset.eval=1.5"], "dataset.eval: should be less than 1"),
        (["replay=true", "lora.dropout=0.1"], "replay: would repeat one dropout mask"),
        (["train.lr_scheduler_type=constant", "train.warmup_ratio=0.1"], "use constant_with_warmup"),
        (["format_version=3"], "format_version 3"),
        (["lora=null"], "lora: every run trains a LoRA"),
        (["lora=false"], "lora: every run trains a LoRA"),
        (["train.warmup_ratio=null"], "train.warmup_ratio: "),
        (["reward=check.py"], "file.py:name"),
        (["reward=a.py:f", "rollout.n=1"], "rollout.n: "),
        (["reward=a.py:f", "rollout.temperature=0"], "rollout.temperature: "),
        (["reward=a.py:f", "dataset.max_completion_length=9"], "the limit is rollout.max_new_tokens"),
        (["reward=a.py:f", "type=kto"], "dataset.threshold: is required"),
        (["reward=a.py:f", "type=reward"], "reward: a reward model writes no text"),
        (["model.name=x"], "model holds a single value"),
        (["train.seed"], "is not an override"),
    ],
)
def test_a_bad_job_is_refused_by_key(overrides, message):
    with pytest.raises(Refused) as refusal:
        load_job(BASE, overrides)
    assert message in str(refusal.value)


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ({"teacher": "a/b", "train.flavour": 1}, "train.flavour: unknown key\nteacher: unknown key"),
        ({"type": "sft", "beta": 0.1}, "beta: unknown key; a job of type sft has no such option"),
        ({"type": "orpo"}, "type: orpo is a loss: write type: dpo, with loss.type: orpo (got orpo)"),
        ({"dataset": "a.jsonl"}, "dataset: must hold keys and values, such as train: ..."),
        (
            {"dataset.train": {"path": "a", "spilt": "x"}},
            "dataset.train: a source has no key spilt; did you mean split?",
        ),
        ({"dataset.eval": ["a", {"paht": "b"}]}, "dataset.eval: a source has no key paht; did you mean path?"),
        ({"dataset.train": [{"split": "x"}]}, "dataset.train: a source needs path"),
        (
            {"dataset.eval": {"path": "a", "max_rows": 0}},
            "dataset.eval: max_rows should be greater than or equal to 1 (got 0)",
        ),
        ({"reward": {"source": "a/b", "Scale": 2}}, "reward: a source has no key Scale; use source, weight, timeout"),
    ],
)
def test_a_refusal_is_one_plain_sentence_with_no_far_fetched_hint(overrides, message):
    with pytest.raises(Refused) as refusal:
        load_job(BASE, overrides)
    assert str(refusal.value) == message


@pytest.mark.parametrize(
    ("document", "message"),
    [
        ({"model": {"_component_": "a"}, "loss": {"_component_": "b"}, "epochs": 1}, "a torchtune config"),
        (
            {"data": {}, "actor_rollout_ref": {}, "algorithm": {"adv_estimator": "grpo"}},
            "not a job, nor a config of TRL",
        ),
    ],
)
def test_a_format_that_is_not_read_gets_no_hints(document, message):
    with pytest.raises(Refused, match=message) as refusal:
        load_job(document)
    assert "did you mean" not in str(refusal.value)


def test_every_key_that_a_message_names_exists():
    dotted = re.compile(r"(?<![\w./-])(?:dataset|loss|lora|train|rollout|reference)\.[a-z_]+\b(?![(*])")
    known = {".".join(key.split(".")[:2]) for key in job_keys()}
    named = {
        key
        for path in (ROOT / "neuron_po").rglob("*.py")
        for node in ast.walk(ast.parse(path.read_text()))
        if isinstance(node, ast.Constant) and isinstance(node.value, str) and " " in node.value
        for key in dotted.findall(node.value)
    }
    assert {key for key in named - known if not key.endswith(("_", ".py", ".json", ".jsonl"))} == set()


def test_text_and_empty_values_survive_being_written():
    dataset = {"system": "a\x85b\u2028 c\n", "chat_template_kwargs": {"empty": {}, "inner": {"x": {}, "y": "no"}}}
    job = load_job(write("job.json", json.dumps(BASE | {"dataset": dataset, "rollout": {}}, ensure_ascii=False)))
    assert job.given()["dataset"] == dataset
    for text in (convert(job), dump_job(job)):
        assert load_job(write("job.yaml", text)) == job


def test_a_value_that_says_what_happens_anyway_is_accepted():
    overrides = [
        "train.lr_scheduler_type=constant",
        "train.warmup_ratio=0",
        "loss.type=HINGE",
        "loss.label_smoothing=0",
        "reference=null",
    ]
    job = load_job(BASE, [*overrides, "loss.desirable_weight=1", "train.report_to=none"])
    assert (job.losses, job.lora.rank) == (["hinge"], 16)


@pytest.mark.parametrize(
    "overrides",
    [
        {"train.seed": 3, "dataset.eval": Path("held.jsonl")},
        {"train": {"seed": 3}, "dataset": {"eval": "held.jsonl"}},
        ["train.seed=1", {"train.seed": 3}, ["dataset.eval=held.jsonl"]],
    ],
)
def test_overrides_as_a_dict_change_only_the_keys_that_they_name(overrides):
    path = write("job.yaml", TEXT.replace("5e-5", "1e-3"))
    assert load_job(path, overrides) == load_job(path, ["train.seed=3", "dataset.eval=held.jsonl"])
    assert overridden_keys(overrides) == ["train.seed", "dataset.eval"]


@pytest.mark.parametrize("text", ["Rule #1 is brevity", "Answer thus: briefly", "42"])
def test_a_system_prompt_in_an_override_is_taken_as_typed(text):
    job = {"type": "sft", "model": "a/model"}
    assert load_job(job, f"dataset.system={text}").dataset.system == text
    assert load_job(job, f"dataset.system='{text}'").dataset.system == text


def test_intervals_and_warmup_may_be_shares_of_the_run():
    shares = {"logging_steps": 1.0, "eval_steps": 0.25, "save_steps": "epoch", "warmup_steps": 0.1}
    settings = load_job(BASE, {"train": shares}).train
    assert (settings.intervals(steps=42, steps_per_epoch=14), settings.warmup(42)) == ((1, 11, 14), 5)


@pytest.mark.parametrize(
    ("settings", "warmups"),
    [({}, [0, 0, 3]), ({"warmup_ratio": 0.03}, [1, 3, 3]), ({"lr_scheduler_type": "constant"}, [0, 0, 0])],
)
def test_a_short_run_warms_up_only_if_the_job_says_so(settings, warmups):
    assert [load_job(BASE, {"train": settings}).train.warmup(steps) for steps in (1, 99, 100)] == warmups


@pytest.mark.parametrize(
    ("override", "steps"), [("warmup_ratio=0.03", 1), ("warmup_steps=5", 1), ("learning_rate=0", 9)]
)
def test_a_run_with_no_step_above_rate_zero_is_refused(override, steps):
    load_job(BASE).train.require_learning(steps)
    with pytest.raises(Refused, match=f"train.{override.partition('=')[0]}: .*nothing trains"):
        load_job(BASE, f"train.{override}").train.require_learning(steps)


def test_which_keys_were_set_survives_reloading(tmp_path):
    job = load_job(BASE, ["train.seed=0", "train.warmup_steps=2", "rollout={}", "dataset.eval=[{path: a/b}]"])
    job.lora.rank = 16
    given = BASE | {"dataset": {"train": f"{tmp_path}/pairs.jsonl", "eval": [{"path": "a/b"}]}, "rollout": {}}
    given |= {"train": {"seed": 0, "warmup_steps": 2}, "lora": {"rank": 16}, "output_dir": f"{tmp_path}/runs/dpo"}
    assert job.given() == load_job(job).given() == load_job(json.loads(json.dumps(job.given()))).given() == given


def test_a_reward_is_a_weighted_list_and_brings_rollout_with_it(tmp_path):
    write("jobs/scorer/config.json", "{}")
    job = load_job(write("jobs/a.yaml", TEXT + "reward: [check.py:right, {source: scorer, weight: -2}, owner/model]"))
    sources = [f"{tmp_path}/jobs/check.py:right", f"{tmp_path}/jobs/scorer", "owner/model"]
    assert [(entry.source, entry.weight) for entry in job.reward] == list(zip(sources, [1, -2, 1], strict=True))
    assert (job.rollout.n, load_job(BASE).rollout) == (8, None)
    from_python = load_job(load_job(BASE | {"reward": len}), "rollout.n=4")
    assert (from_python.reward[0].source, from_python.given()["reward"]) == (len, [{"source": "python:len"}])


def test_a_short_run_is_logged_often_enough_to_draw_a_curve():
    assert [load_job(BASE).train.intervals(steps, steps).logging for steps in (5, 100, 5000)] == [1, 5, 10]


@pytest.mark.parametrize("key", ["load_best_model_at_end=true", "early_stopping_patience=2"])
def test_choosing_among_evaluations_without_eval_steps_is_warned_of(key, job):
    made = job(dataset__eval=0.25)
    warning = f"train.{key.partition('=')[0]} does nothing without train.eval_steps"
    said = cli("plan", write("job.yaml", json.dumps(made)), f"train.{key}")
    assert (said.out + said.err).count(warning) == 1
    assert load_job(made, [f"train.{key}", "train.eval_steps=2"]).train.idle_keys == []


def test_the_file_of_a_loss_follows_the_job_and_is_not_run(tmp_path):
    write("jobs/mine.py", "raise SystemExit")
    job = load_job(write("jobs/a.yaml", TEXT + "loss: {function: 'mine.py:spread'}"))
    assert job.loss.function == f"{tmp_path}/jobs/mine.py:spread"


def test_an_emoji_that_json_escaped_is_one_character():
    path = write("job.json", json.dumps(BASE | {"dataset": {"system": "Smile 🙂"}}))
    assert load_job(path).dataset.system == "Smile 🙂"


def test_urls_are_not_taken_for_paths():
    urls = {"model": "s3://b/model", "output_dir": "s3://b/run/", "dataset.train": "s3://b/*.jsonl"}
    job = load_job(BASE, urls)
    assert [job.model, job.output_dir, job.dataset.train] == list(urls.values())


def test_paths_follow_the_file_and_overrides_the_working_directory(tmp_path):
    job = load_job(write("jobs/a.yaml", TEXT + "output_dir: out\n"), ["dataset.eval=*.jsonl", "cache_dir=2026"])
    assert (job.dataset.train, job.output_dir) == (str(tmp_path / "jobs/pairs.jsonl"), str(tmp_path / "jobs/out"))
    assert (job.dataset.eval, job.cache_dir) == (str(tmp_path / "*.jsonl"), str(tmp_path / "2026"))
    assert (job.model, job.train.learning_rate) == ("owner/model", 5e-5)
    demo = load_job("demo")
    assert (demo.output_dir, demo.dataset.train) == (str(tmp_path / "runs/demo"), str(EXAMPLES / "manners.jsonl"))


@pytest.mark.parametrize(
    "content",
    [
        b"\xef\xbb\xbf" + TEXT.encode(),
        TEXT.replace("\n", "\r\n"),
        "# My job\n\n---\n" + TEXT.replace("dpo", "DPO  "),
        json.dumps(BASE, indent="\t"),
    ],
)
def test_a_job_saved_another_way_is_the_same_job(content):
    assert load_job(write("job.yaml", content)) == load_job(BASE)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (TEXT + "type: kto\n", "line 7.*duplicate key"),
        (TEXT.replace("  train", "\ttrain"), "line 4"),
        (TEXT.replace("type: ", "type:\xa0"), "no-break space"),
        (TEXT.encode("utf-16"), "not UTF-8"),
        ("", "must hold keys"),
        ("type: !!python/object/apply:os.getcwd []", "not valid YAML"),
        ("a: " + "[" * 5000, "nested over 20"),
        ("#" * 300_000, "over 256 KiB"),
        (
            "a0: &a0 [x, x]\n" + "".join(f"a{n + 1}: &a{n + 1} [{', '.join([f'*a{n}'] * 9)}]\n" for n in range(12)),
            "over 20000 values",
        ),
    ],
    ids=range(9),
)
def test_a_broken_job_file_names_the_cause(content, message):
    with pytest.raises(Refused, match=message):
        load_job(write("job.yaml", content))


@pytest.mark.parametrize(
    "path", [*EXAMPLES.glob("*.yaml"), *(ROOT / "launch").glob("*.yaml")], ids=lambda path: path.name
)
def test_shipped_jobs_load_and_survive_being_resolved(path):
    job = load_job(path)
    assert load_job(write("job.yaml", dump_job(job))) == job == load_job(Job(**job.model_dump()))


def test_a_refusal_is_short_and_comes_before_torch_is_imported():
    program = "import sys, neuron_po.cli as c\ntry: c.main()\nfinally: print({'torch', 'numpy'} & set(sys.modules))"
    result = subprocess.run(
        [sys.executable, "-c", program, "train", "demo", "lora.rnak=2"], capture_output=True, text=True
    )
    assert (result.returncode, result.stdout, result.stderr) == (
        2,
        "set()\n",
        "lora.rnak: unknown key; did you mean lora.rank?\n",
    )


def test_the_version_and_the_schema_are_printed():
    assert cli("--version").out.startswith("neuron-po 0.")
    schema = cli("schema").json()
    assert schema["required"] == ["type", "model"] and schema["$defs"]["Lora"]["additionalProperties"] is False
