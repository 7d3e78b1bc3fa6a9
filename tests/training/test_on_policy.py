"""Training on the model's own answers."""

import statistics
from pathlib import Path

import pytest

import neuron_po
from neuron_po import Refused, RunFailed
from neuron_po.engine.engine import Engine
from tests.support import plain
from tests.support.on_policy import REWARD, check_run, on_policy_job, recorded
from tests.support.processes import cli

TWICE = {"num_iterations": 2, "epsilon": 0.01}


@pytest.mark.parametrize(
    ("objective", "changes"),
    [
        ("grpo", {}),
        ("grpo", {"loss": TWICE | {"beta": 0.5, "epsilon_high": 0.02, "mask_truncated_completions": True}}),
        ("grpo", {"loss": TWICE | {"type": "grpo", "importance_sampling_level": "sequence", "scale_rewards": "batch"}}),
        ("grpo", {"loss": {"type": "dr_grpo", "scale_rewards": "none"}, "shape": [1, 16], "context": 32}),
        ("grpo", {"loss": {"type": "cispo", "epsilon_high": 1.01, "num_iterations": 2}}),
        ("grpo", {"loss": TWICE | {"type": "rloo"}}),
        ("dpo", {}),
        ("kto", {"loss": {"type": "apo_zero_unpaired"}, "dataset__threshold": 1}),
        ("sft", {}),
    ],
)
def test_each_loss_has_the_gradient_of_an_obvious_loop(job, zoo, objective, changes):
    made = on_policy_job(job, zoo, objective, **changes)
    neuron_po.train(made)
    check_run(made)


def test_two_copies_of_two_shards_match(job, zoo):
    made = on_policy_job(job, zoo, loss=TWICE | {"beta": 0.5})
    cli("train", made, "world_size=4", "tensor_parallel_size=2")
    check_run(made)


def test_the_log_describes_the_recorded_answers_and_equal_groups_are_not_run(job, zoo, monkeypatch):
    made, trained, accumulate = on_policy_job(job, zoo), [], Engine.accumulate
    monkeypatch.setattr(Engine, "accumulate", lambda *given: trained.extend(given[2].members) or accumulate(*given))
    monkeypatch.setattr(Engine, "score", lambda *_: pytest.fail("this loss needs no scores before its gradient"))
    entry, groups = neuron_po.train(made).log_history[0], recorded(made, 1)
    rewards = [score for group in groups for score in group["scores"] if score is not None]
    reasons = [reason for group in groups for reason in group["finish_reasons"]]
    assert set(reasons) == {"stop", "length"} and len(trained) == 2 * 2
    expected = {
        "reward": statistics.mean(rewards),
        "reward_std": statistics.stdev(rewards),
        "frac_reward_zero_std": 1 / 3,
        "completions/mean_length": statistics.mean(len(ids) for group in groups for ids in group["token_ids"]),
        "completions/clipped_ratio": reasons.count("length") / len(reasons),
    }
    assert {name: entry[name] for name in expected} == pytest.approx(expected)


@pytest.mark.parametrize(("objective", "changes"), [("grpo", {"loss": TWICE}), ("kto", {"dataset__threshold": 1})])
def test_a_stopped_run_resumes_to_the_unbroken_ones_answers_and_weights(job, zoo, objective, changes):
    made = on_policy_job(job, zoo, objective, dataset__eval=[{"prompt": "why", "kind": 0}], **changes)
    unbroken = made | {"output_dir": "unbroken"}
    log = neuron_po.train(unbroken).log_history
    stopped = neuron_po.train(made, callbacks=[lambda event: event.stop()])
    assert stopped.steps == made["loss"].get("num_iterations", 1)
    assert neuron_po.train(made).log_history[:-1] == log[:-1] and "eval_reward" in log[-2]
    assert recorded(made, log[-1]["step"]) == recorded(unbroken, log[-1]["step"])
    plain.Curve.of_run("run").assert_close(plain.Curve.of_run("unbroken"), 0)


def test_a_reward_that_fails_saves_the_run_and_one_that_changed_is_refused(job, zoo):
    made = on_policy_job(job, zoo)
    failing = REWARD.replace("kind, **_):", "kind, trainer_state, **_):\n    assert trainer_state.global_step < 1")
    Path("check.py").write_text(failing)
    with pytest.raises(RunFailed, match=r"Step 2: The reward function reward failed on record 3"):
        neuron_po.train(made)
    Path("check.py").write_text(REWARD.replace("% 3", "% 5"))
    with pytest.raises(Refused, match="another reward"):
        neuron_po.train(made)
    Path("check.py").write_text(REWARD)
    neuron_po.train(made)
    check_run(made)
    assert neuron_po.train(made).finished


@pytest.mark.parametrize("objective", ["grpo", "dpo"])
def test_a_python_reward_that_never_differs_trains_nothing_and_says_so(job, zoo, objective):
    made = on_policy_job(job, zoo, objective)
    del made["reward"]
    result = neuron_po.train(made, reward=lambda completions, **_: [1.0] * len(completions))
    assert result.metrics["grad_norm"] == 0 and result.findings
