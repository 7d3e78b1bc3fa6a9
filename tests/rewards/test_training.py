"""Rewards inside a run."""

import json
from pathlib import Path

import pytest

import neuron_po
from neuron_po import Refused, RunFailed
from neuron_po.distributed.ranks import Ranks
from neuron_po.rewards import open_reward, reward_sources
from tests.evaluation.support import reward_under
from tests.support import tiny

PROMPTS = [{"prompt": row["prompt"], "solution": str(number)} for number, row in enumerate(tiny.rows(count=4))]
ON_POLICY = {"dataset__train": PROMPTS, "rollout": {"n": 2, "max_new_tokens": 3}, "train__batch_size": 2, "loss": {}}


def test_a_reward_run_is_one_more_adapter_on_a_policy_with_its_base(zoo, job):
    run = neuron_po.train(job("reward", output_dir="scorer", train__max_steps=1, lora__target_modules=["q_proj"]))
    records, expected = (
        [{"prompt": "why", "responses": [" no", " yes it is"]}],
        reward_under(zoo.model(), run.output_dir),
    )

    def frozen(learner):
        return {tensor.data_ptr() for tensor in learner.engine.network.trunk.parameters() if tensor.dim() == 2}

    for model, is_shared in ((zoo.model(), True), (zoo.model(seed=1), False)):
        with (
            neuron_po.Learner(job(model=model)) as policy,
            open_reward(reward_sources(run), Ranks(), policy=policy) as reward,
        ):
            policy.forward_backward(tiny.rows(count=2))
            policy.optim_step(0.1)
            assert reward(records).values == [
                pytest.approx([expected("why", " no"), expected("why", " yes it is")], abs=1e-5)
            ]
            own = frozen(reward.scorers[0].learner)
            assert own and (own <= frozen(policy) if is_shared else own.isdisjoint(frozen(policy)))


def test_a_function_for_trl_gets_strings_and_its_failure_saves_the_run(job):
    breaks_at = 1

    def check(prompts, completions, solution, trainer_state, log_metric, log_extra, **kwargs):
        assert all(isinstance(text, str) for text in prompts + completions)
        assert prompts == [PROMPTS[int(number)]["prompt"] for number in solution]
        log_metric("calls", 1)
        log_extra("letters", [len(text) for text in completions])
        return [len(text) / (trainer_state.global_step != breaks_at) for text in completions]

    made = job("grpo", todays_defaults=True, **ON_POLICY)
    with pytest.raises(RunFailed, match=r"check failed on record \d.*: it raised ZeroDivisionError"):
        neuron_po.train(made, reward=check)
    assert list(Path(made["output_dir"]).glob("**/checkpoint-1"))
    breaks_at = None
    result = neuron_po.train(made, reward=check)
    assert (result.steps, result.metrics["calls"]) == (2, 1)
    group = json.loads((result.output_dir / "rollouts/step-2.jsonl").read_text().splitlines()[0])
    assert group["letters"] == group["scores"] == [len(text) for text in group["responses"]]


def test_plan_checks_that_a_reward_exists_and_does_not_run_it(job):
    made = job("grpo", reward="check.py:f", **ON_POLICY)
    with pytest.raises(Refused, match="reward: there is no file"):
        neuron_po.plan(made)
    Path("check.py").write_text("raise SystemExit")
    assert neuron_po.plan(made)["examples"] == 4
