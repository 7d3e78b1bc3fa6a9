"""Measure trials on one half of the held-out prompts, and give the winner its verdict on the other."""

from dataclasses import dataclass, field, replace

import numpy as np
from torch import Tensor

from neuron_po.errors import Refused
from neuron_po.evaluation import damage
from neuron_po.evaluation.entries import Entry, entries_for, retained_entries, tasks_for
from neuron_po.evaluation.figures import PolicyScores
from neuron_po.evaluation.intervals import interval
from neuron_po.evaluation.judge import Judge, Judging
from neuron_po.evaluation.results import SetResult, results
from neuron_po.evaluation.runs import TRAINED, EvaluatedRun
from neuron_po.evaluation.scores import Store
from neuron_po.evaluation.sets import DataSet
from neuron_po.evaluation.tasks import run_on_device
from neuron_po.evaluation.verdicts import Evidence, Measured, evidence_against_start
from neuron_po.learner.device import Device
from neuron_po.reports.figure_text import Report
from neuron_po.runs.prompts import Seen
from neuron_po.sweeping.halving import Standing


@dataclass
class Trial(EvaluatedRun):
    """Its model is that of its job. What its folder holds is given, as only the first rank may see that."""

    trained: Tensor
    known: Seen
    findings: list[str]

    def __post_init__(self) -> None:
        self.seen = self.known

    def adapter(self, place: int) -> Tensor:
        return self.trained if place == TRAINED else super().adapter(place)

    def damage_in_training(self) -> list[str]:
        return self.findings


@dataclass
class Chooser:
    held_out: DataSet
    """With the hashes of its prompts."""
    retained: list[DataSet]
    tolerance: float
    judging: Judging | None
    judge: Judge
    store: Store = field(default_factory=Store)

    def __post_init__(self) -> None:
        assert self.held_out.prompts is not None
        self.prompts = np.unique(self.held_out.prompts)
        self.choosing = self.prompts[::2]

    def read(self, untrained: Trial) -> None:
        """Once for all trials, as they have the same tokens. What cannot be used is refused here, before any trains."""
        self._entry = entries_for([untrained], replace(self.held_out, prompts=self.choosing), self.judging)[0]
        self._retained = [retained_entries([untrained], data)[0] for data in self.retained]

    def _run(self, trial: Trial, entries: list[Entry], device: Device) -> list[Entry]:
        entries = [replace(entry, run=trial) for entry in entries]
        # The objective's own figures would need its reference, and cannot be compared between trials.
        tasks = [replace(task, with_training_figures=False) for task in tasks_for(entries)]
        run_on_device(tasks, device, self.store, self.judge)
        return entries

    def standing(self, trial: Trial, step: int, device: Device) -> Standing:
        trial = replace(trial, known=Seen(trial.seen.trained))
        entry, *retained = self._run(trial, [self._entry, *self._retained], device)
        measured = entry.measure(self.store)
        evidence = evidence_against_start(measured, entry.records) or _plain_accuracy(measured)
        if not evidence:
            raise Refused(
                "dataset.eval: the half that chooses among trials has no unseen answers to compare. Hold out more."
            )
        harms = damage.fallen_likelihood(entry.data.name, measured) + trial.findings
        for one in retained:
            harms += damage.forgetting(one.data.name, one.measure(self.store), self.tolerance)
        merit = [round(value, 9) for value in (evidence.gain, *_tie_breaks(measured))]
        return Standing(step, evidence.name, dict(interval(evidence.tally, evidence.minus)), merit, harms)

    def verdict(self, winner: Trial, device: Device) -> Report:
        """As `evaluate` reports a set."""
        entries = self._run(winner, entries_for([winner], self.held_out, self.judging), device)
        (run,) = results([SetResult(entries, self.store)], [], self.tolerance, None)["runs"]
        return run["sets"][self.held_out.name]


def _plain_accuracy(measured: Measured) -> Evidence | None:
    """For a reward model, where length tells all pairs apart. That allows a choice, though no verdict."""
    accuracy = measured.figures.tallies.get("accuracy")
    return Evidence("accuracy", accuracy.only(measured.unseen), even=0.5) if accuracy else None


def _tie_breaks(measured: Measured) -> list[float]:
    """An accuracy counts only signs, and on a small set many trials get all of them right."""
    tallies, scores = measured.figures.tallies, measured.scores
    if measured.judged:
        return [float(measured.judged.only(measured.unseen).after.mean())]
    if isinstance(scores, PolicyScores) and scores.kind == "preferences":
        return [measured.accuracy(measured.unseen).value, tallies["drift_preferred"].value]
    return [-tallies["brier_score"].value] if "brier_score" in tallies else []
