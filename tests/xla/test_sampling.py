"""The learner, sampling and on-policy training on real torch-xla."""

import json
from pathlib import Path

import pytest

import neuron_po
from neuron_po.job.on_policy import Rollout
from tests.support import tiny
from tests.support.learner import check_loop
from tests.support.on_policy import check_run, on_policy_job
from tests.support.processes import call, cli
from tests.support.sampling import PROMPTS, check_sampling
from tests.xla.tracing import logged_graphs


def test_a_loop_of_ones_own_matches_the_plain_implementation(job, zoo):
    call(check_loop, job(backend="xla", adapter=zoo.adapter(zoo.model())))


@pytest.mark.parametrize(("family", "changes"), [("gemma2", {"shape": [1, 16], "context": 32}), ("mixtral", {})])
def test_answers_are_those_of_the_obvious_loop(job, zoo, family, changes):
    call(check_sampling, job(backend="xla", model=zoo.model(family), **changes))


def sample_twice(job):
    import torch_xla

    def addresses():
        return [torch_xla._XLAC._unsafe_buffer_pointer(cache) for cache in learner.engine.sampler._caches]

    with neuron_po.Learner(job) as learner:
        learner.complete(PROMPTS[:1], [0], Rollout(max_new_tokens=1))
        before = addresses()
        # Had the old buffers been freed and not reused, these would take their places.
        kept = learner.engine.sampler._caches
        learner.complete(PROMPTS[:2], [0, 1], Rollout(max_new_tokens=9))
        assert addresses() == before and kept is not learner.engine.sampler._caches


def test_under_replay_the_cache_is_written_in_place(job):
    call(sample_twice, job(backend="xla", replay=True))


def test_other_prompts_and_settings_compile_nothing(job, tmp_path):
    made = job(backend="xla", replay=False, shape=[1, 32], context=64, rollout={"slots": 3, "max_new_tokens": 4})
    cli("precompile", made, env={"XLA_SAVE_TENSORS_FILE": tmp_path / "before"})
    prompts = tiny.write_rows(Path("prompts.jsonl"), [{"prompt": "why"}, {"prompt": " cat" * 40}])
    words = [
        "generate",
        made,
        "--prompts",
        prompts,
        "-n",
        2,
        "--max-new-tokens",
        6,
        "--temperature",
        0.5,
        "--top-p",
        0.9,
    ]
    cli(
        *words,
        "--output",
        "xla.jsonl",
        "--seed",
        3,
        "rollout.stop=zz",
        env={"XLA_SAVE_TENSORS_FILE": tmp_path / "after"},
    )
    cli(*words, "--output", "cpu.jsonl", "--seed", 3, "backend=cpu", "rollout.slots=8")
    after = set(logged_graphs(tmp_path / "after"))
    # The device's check, a first row, a later row, and `decode`.
    assert len(after) == 4 and after <= set(logged_graphs(tmp_path / "before"))
    assert Path("xla.jsonl").read_text() == Path("cpu.jsonl").read_text()
    assert len(json.loads(Path("xla.jsonl").read_text().splitlines()[1])["responses"]) == 2


@pytest.mark.parametrize(("objective", "loss"), [("grpo", {"beta": 0.5, "num_iterations": 2}), ("dpo", {})])
def test_on_policy_training_matches_and_compiles_nothing(job, zoo, objective, loss):
    made = on_policy_job(job, zoo, objective, loss=loss, backend="xla", shape=[1, 24])
    cli("precompile", made)
    cli("train", made, "--require-cache")
    check_run(made)
