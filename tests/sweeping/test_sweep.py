"""`sweep` on tiny models, against `train` and `evaluate`."""

from pathlib import Path

import pytest

import neuron_po
from neuron_po import Refused
from neuron_po.learner import device
from neuron_po.learner.learner import Learner
from neuron_po.reports import sweep_view
from neuron_po.sweeping.choosing import Chooser
from neuron_po.training.reference import ReferenceScores
from tests.support import tiny
from tests.support.on_policy import on_policy_job
from tests.support.processes import cli

HELD_OUT = tiny.rows(count=24, seed=1)
RATES = {"train.learning_rate": [1e-9, 1e-2]}


def weights(run):
    return Path(run, "adapter/adapter_model.safetensors").read_bytes()


def counted(monkeypatch, holder, name):
    results, real = [], getattr(holder, name)
    monkeypatch.setattr(holder, name, lambda *given: results.append(real(*given)) or results[-1])
    return results


def test_nine_trials_take_one_load_one_reference_pass_and_the_steps_of_three_and_a_half_runs(job, monkeypatch, capsys):
    made = job(dataset__eval=HELD_OUT)
    loads, updates = counted(monkeypatch, device, "Engine"), counted(monkeypatch, Learner, "update")
    recalled = counted(monkeypatch, ReferenceScores, "compute")
    result = neuron_po.sweep(made, vary=["train.learning_rate=1e-9,3e-3,1e-2", "loss.beta=0.05,0.1,0.2"])
    assert (len(loads), len(updates)) == (1, 14) == (1, sum(trial["steps"] for trial in result["trials"]))
    assert recalled[0] == 0 and set(recalled[1:]) == {14 + 24}
    assert [trial["path"] for trial in result["trials"] if trial["finished"]] == [result["best"]]
    assert weights(result["best"]) == weights(neuron_po.train(made, overrides=[*result["overrides"], "output_dir=a"]))

    (found,) = neuron_po.evaluate(result["best"])["runs"][0]["sets"].values()
    assert (found["examples"], found["chosen_on"], found["verdict"]) == (12, 12, "better")
    assert result["evaluation"]["matched_accuracy"] == pytest.approx(found["matched_accuracy"])

    stopped = result["trials"][0]
    resumed = neuron_po.train(f"{stopped['path']}/job.yaml")
    assert weights(resumed) == weights(neuron_po.train(made, overrides=stopped["settings"] | {"output_dir": "b"}))
    capsys.readouterr()
    sweep_view.print_result(result)
    lines = capsys.readouterr().out.splitlines()
    assert lines[1].endswith("best") and max(map(len, lines[:-3])) <= 80
    assert Path(result["page"]).read_text().count('"name": "trial-9"') > 1


def test_a_stopped_sweep_goes_on_and_a_changed_one_is_refused(job, monkeypatch):
    made, real = job(dataset__eval=HELD_OUT), Chooser.standing

    def stop_at_the_second(self, trial, *rest):
        if trial.name == "trial-2":
            raise KeyboardInterrupt
        return real(self, trial, *rest)

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(Chooser, "standing", stop_at_the_second)
        neuron_po.sweep(made, vary=RATES)
    updates = counted(monkeypatch, Learner, "update")
    result = neuron_po.sweep(made, vary=RATES)
    assert (len(updates), [trial["steps"] for trial in result["trials"]]) == (2, [2, 4])
    assert result["at_edge"] == ["train.learning_rate"]
    with pytest.raises(Refused, match="differs in its settings"):
        neuron_po.sweep(made, vary=RATES, overrides="loss.beta=0.5")


def test_no_damaged_trial_wins_and_the_command_then_fails_also_on_two_ranks(job):
    tiny.write_rows(Path("old.jsonl"), [{"prompt": row["prompt"], "completion": " no"} for row in HELD_OUT])
    made = job(dataset__eval=HELD_OUT, train__max_steps=2, world_size=2)
    flags = ["--vary", "train.learning_rate=1e-2,2e-2", "--retain", "old.jsonl", "--json"]
    result = cli("sweep", made, *flags, status=3).json()
    assert result["best"] is None and all("on old rose" in trial["damage"][-1] for trial in result["trials"])


def test_a_trial_that_diverges_is_dropped(job):
    made = job(dataset={}, train__learning_rate=0.01, train__max_steps=2)
    result = neuron_po.sweep(made, tiny.rows(), HELD_OUT, vary={"lora.alpha": [1e38, 8]}, halving=False)
    assert result["best"].endswith("trial-2") and "diverged" in result["trials"][0]["damage"][0]


def test_an_on_policy_sweep_chooses_by_its_own_reward(job, zoo):
    made = on_policy_job(job, zoo, dataset__eval=[{"prompt": row["prompt"], "kind": 0} for row in HELD_OUT[:4]])
    result = neuron_po.sweep(made, vary="rollout.temperature=0.7,0.9")
    assert (result["decided_by"], result["evaluation"]["judged"]) == ("win_rate", 2)


def test_a_sweep_needs_held_out_data(job):
    with pytest.raises(Refused, match=r"dataset\.eval=0\.2"):
        neuron_po.sweep(job(), vary=RATES)
