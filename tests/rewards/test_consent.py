from pathlib import Path

import pytest

import neuron_po

REWARD = """
from pathlib import Path

Path("imported").touch()


def length(completions, **_):
    return [len(text) for text in completions]
"""


def test_a_strangers_run_imports_its_reward_only_when_asked(job, monkeypatch, tmp_path):
    Path("check.py").write_text(REWARD)
    rollout = {"n": 2, "max_new_tokens": 3}
    run = neuron_po.train(job("grpo", reward="check.py:length", rollout=rollout, dataset__eval=0.5, train__max_steps=1))
    assert neuron_po.evaluate(run)["runs"][0]["sets"]["held_out"]["decided_by"] == "win_rate"

    Path("imported").unlink()
    monkeypatch.setenv("NEURON_PO_HOME", str(tmp_path / "another user"))
    with pytest.raises(neuron_po.Refused, match="with --judge"):
        neuron_po.evaluate(run)
    neuron_po.sample(run, ["why"], max_new_tokens=2)
    neuron_po.export(run)
    assert not Path("imported").exists()

    neuron_po.evaluate(run, judge="check.py:length")
    assert Path("imported").exists()
