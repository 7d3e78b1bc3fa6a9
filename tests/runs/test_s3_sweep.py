"""`sweep` and `evaluate` on runs in a bucket."""

from pathlib import Path

import neuron_po
from neuron_po.learner.learner import Learner
from tests.support import tiny


def test_a_sweep_goes_on_from_another_machine_and_its_trials_go_by_their_urls(job, s3, monkeypatch):
    made = job(output_dir=f"{s3.url}/search", dataset__eval=tiny.rows(count=8, seed=1), train__max_steps=2)
    vary = "train.learning_rate=1e-9,1e-2"
    first = neuron_po.sweep(made, vary=vary)
    assert first["best"] == f"{s3.url}/search/trial-2"

    monkeypatch.setenv("NEURON_PO_HOME", str(Path("elsewhere").absolute()))
    steps, update = [], Learner.update
    monkeypatch.setattr(Learner, "update", lambda *given: steps.append(1) or update(*given))
    whole = neuron_po.sweep(made, vary=vary, halving=False)
    assert (len(steps), whole["best"]) == (1, first["best"])

    later = neuron_po.train(job(adapter=f"{first['best']}/adapter", dataset__train=tiny.rows(count=4, seed=3)))
    result = neuron_po.evaluate(first["best"], later, data=tiny.rows()[:3] + tiny.rows(count=8, seed=1))
    assert result["runs"][0]["name"] == first["best"]
    found = result["runs"][1]["sets"]["data"]
    assert (found["trained_on"], found["chosen_on"], found["examples"]) == (3, 4, 4)
