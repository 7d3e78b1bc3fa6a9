"""The reference is the policy before its first update, and its scores are made once."""

import json
import math
import shutil
from pathlib import Path

import pytest
from safetensors.numpy import load_file, save_file

import neuron_po
from neuron_po import Refused
from neuron_po.engine.engine import Engine
from tests.support import plain, tiny
from tests.support.plain import Curve


@pytest.fixture
def scored(monkeypatch):
    """Run a job afresh, and count the batches that it scores."""
    calls, score = [], Engine.score
    monkeypatch.setattr(Engine, "score", lambda *arguments: calls.append(1) or score(*arguments))

    def run(job, *overrides):
        calls.clear()
        neuron_po.train(job, overrides=overrides, overwrite=True)
        return len(calls)

    return run


def test_dpo_from_an_adapter_starts_at_ln_2_as_it_does_from_the_merged_model(job):
    sft = neuron_po.train(job("sft", packaging="model_and_adapter", output_dir="sft", train__learning_rate=0.02))
    continued, merged = (
        neuron_po.train(job(**start), overwrite=True).log_history[0]
        for start in ({"adapter": str(sft.adapter)}, {"model": str(sft.merged)})
    )
    assert [continued["loss"], merged["loss"]] == pytest.approx([math.log(2)] * 2, abs=1e-5)
    assert continued["logps/chosen"] == pytest.approx(merged["logps/chosen"], abs=1e-4)


def test_stored_scores_change_no_number_and_no_order(job, scored):
    made = job(train__shuffle=True)
    assert scored(made) > 0
    first = Curve.of_run("run")
    assert scored(made) == 0
    Curve.of_run("run").assert_close(first, 0)
    assert scored(made, "loss.beta=0.5", "train.seed=3", "lora.rank=2", "train.batch_size=3") == 0
    assert not Path("cache").exists()


def test_scores_are_made_again_when_anything_that_moves_them_changes(job, zoo, scored):
    model = shutil.copytree(zoo.model(), "model")
    made = job(model=model)
    scored(made, "train.max_steps=1")
    for change in ("train.max_steps=4", "precision=bfloat16", "shape=[1,48]", f"adapter={zoo.adapter(zoo.model())}"):
        assert scored(made, change) > 0, change
        assert plain.log_of("run")[0]["loss"] == pytest.approx(math.log(2), abs=0.01)
    shutil.copy(Path(zoo.model(seed=5)) / "model.safetensors", model)
    assert scored(made) > 0


def test_a_damaged_part_is_scored_again_and_a_newer_one_is_refused(job, scored):
    whole = scored(job())
    part = min(Path("home/scores").rglob("*.safetensors"))
    part.write_bytes(part.read_bytes()[:-2] + b"\0\0")
    assert 0 < scored(job()) < whole
    save_file(load_file(part), part, {"format_version": "2"})
    with pytest.raises(Refused, match="format_version 2"):
        scored(job())


@pytest.mark.parametrize(("objective", "other"), [("kto", "model"), ("dpo", "adapter"), ("dpo", "neither")])
def test_a_separate_reference(job, zoo, objective, other):
    reference = {
        "model": {"model": zoo.model("qwen3")},
        "adapter": {"adapter": zoo.adapter(zoo.model(), seed=4, r=2)},
        "neither": {},
    }[other]
    made = job(objective, adapter=zoo.adapter(zoo.model()), reference=reference)
    neuron_po.train(made)
    Curve.of_run("run").assert_close(
        plain.train(made, reference=plain.load(reference.get("model", zoo.model()), reference.get("adapter")))
    )


def test_a_reference_with_another_vocabulary_is_refused(job, zoo):
    with pytest.raises(Refused, match="another vocabulary"):
        neuron_po.plan(job(reference={"model": zoo.model(tokenizer="pieces")}))


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"use_dora": True}, "use_dora"),
        ({"r": 2}, r"should be \[2, 32\]"),
        ({"modules_to_save": ["lm_head"]}, "lm_head"),
    ],
)
def test_an_adapter_that_cannot_be_continued_is_refused(job, zoo, changes, message):
    config = Path(shutil.copytree(zoo.adapter(zoo.model()), "start")) / "adapter_config.json"
    config.write_text(json.dumps(json.loads(config.read_text()) | changes))
    with pytest.raises(Refused, match=message):
        neuron_po.train(job(adapter="start"))


def test_score_gives_kto_both_answers_of_a_pair_and_never_replaces_its_input(job):
    made = job("kto", dataset__train=tiny.rows())
    for kind, name in ((made, "votes"), (job(), "pairs")):
        neuron_po.score(kind, output=name)
    votes, pairs = ([json.loads(line) for line in Path(name).read_text().splitlines()] for name in ("votes", "pairs"))
    assert votes == [line | {"logps": pytest.approx(line["logps"], abs=1e-4)} for line in pairs]
    with pytest.raises(Refused, match="the data itself"):
        neuron_po.score(made, output=made["dataset"]["train"])


def test_a_synchronised_reference_follows_the_policy_and_resumes(job, zoo):
    loss = {"sync_ref_model": True, "ref_model_sync_steps": 2, "ref_model_mixup_alpha": 0.6}
    made = job(adapter=zoo.adapter(zoo.model()), loss=loss, train__batch_size=2, train__save_steps=3)

    def mix(step, policy, reference):
        for own, followed in zip(reference.parameters(), policy.parameters(), strict=True) if step % 2 == 0 else ():
            own.data.lerp_(followed.data, 0.6)

    expected = plain.train(made, after_step=mix)
    neuron_po.train(made)
    tiny.rewind("run", 6)
    neuron_po.train(made)
    Curve.of_run("run").assert_close(expected)
