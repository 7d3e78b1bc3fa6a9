"""What `evaluate` returns: each run's figures and verdict on each set, and the runs compared."""

from dataclasses import dataclass, field
from itertools import combinations

import numpy as np

from neuron_po.data.examples import unmarked
from neuron_po.evaluation import damage, judge, scores
from neuron_po.evaluation.entries import Entry
from neuron_po.evaluation.figures import PolicyScores
from neuron_po.evaluation.intervals import interval
from neuron_po.evaluation.scores import Store
from neuron_po.evaluation.verdicts import Decision, Measured, against_start, between
from neuron_po.reports.figure_text import Report

WORST_SHOWN, SHOWN_TOKENS = 5, 300
_BY_OBJECTIVE = ("accuracy", "accuracy_shorter", "accuracy_longer")
_ALSO_COMPARED = ("likelihood_accuracy_after", "best_of_n_accuracy", "brier_score", "squared_error")

Parts = dict[str, np.ndarray]
"""The records of each part of a set."""


@dataclass
class SetResult:
    """All runs on one set."""

    entries: list[Entry]
    store: Store
    parts: dict[str, Parts] = field(default_factory=dict)
    """Under `by` and `sources`."""

    def __post_init__(self) -> None:
        self.name = self.entries[0].data.name
        self.measured = [entry.measure(self.store) for entry in self.entries]

    def report(self, place: int) -> Report:
        entry, measured, runs = self.entries[place], self.measured[place], len(self.entries)
        report = summary(measured, entry.records, runs) | _seen(entry)
        if report["verdict"] is None:
            report["reasons"].insert(0, _why_no_verdict(entry, measured))
        if reading := entry.reading:
            is_unseen = np.isin(reading.examples.rows[reading.numbers], measured.unseen)
            report["dropped"] = reading.dropped
            report["truncated"] = int(reading.examples.was_cut[reading.numbers[is_unseen]].sum())
            report["worst"] = _worst(entry, scores.margins_of(entry.run, reading, self.store), is_unseen)
        for key, parts in self.parts.items():
            if parts:
                report[key] = {name: summary(measured, records, runs * len(parts)) for name, records in parts.items()}
        return report

    def comparisons(self, start_verdicts: list[str | None], baseline: int | None) -> list[Report]:
        """Each run with the `baseline` or, without one, with each earlier run."""
        places = range(len(self.entries))
        pairs = [(later, earlier) for earlier, later in combinations(places, 2)]
        if baseline is not None:
            pairs = [(place, baseline) for place in places if place != baseline]
        found = []
        for one, other in pairs:
            verdicts = start_verdicts[one], start_verdicts[other]
            decision = between(self.measured[one], self.measured[other], verdicts, among=len(pairs))
            if decision.verdict is None:
                decision.reasons = ["They share no unseen prompt on which both have the same kind of figure."]
            names = {"set": self.name, "run": self.entries[one].run.name, "other": self.entries[other].run.name}
            metrics = self._differences(one, other, decision)
            found.append(names | decision.summary() | {"lead": decision.lead, "metrics": metrics})
        return found

    def _differences(self, one: int, other: int, decision: Decision) -> Report:
        """Only the deciding figure has a verdict."""
        metrics: Report = {}
        if decision.figure and decision.decided_by:
            metrics[decision.decided_by] = {**decision.figure, "rows": decision.records, "verdict": decision.verdict}
        measured = self.measured[one], self.measured[other]
        has_one_baseline = self.entries[one].run.baseline_key == self.entries[other].run.baseline_key
        for name in _BY_OBJECTIVE * has_one_baseline + _ALSO_COMPARED:
            ours, theirs = (run.figures.tallies.get(name) for run in measured)
            if ours and theirs:
                records = np.intersect1d(ours.only(measured[0].unseen).records, theirs.only(measured[1].unseen).records)
                if len(records):
                    found = interval(ours.only(records), theirs.only(records))
                    metrics[name] = {**found, "rows": len(records), "verdict": None}
        return metrics

    def answers(self) -> list[Report]:
        """The judged prompts, each with every run's answers."""
        if (questions := self.entries[0].questions) is None:
            return []
        by_run = [judge.answers_of(entry.run, entry.questions, self.store) for entry in self.entries if entry.questions]
        return [
            {"row": number, "prompt": record["prompt"], "runs": list(answers)}
            for number, record, *answers in zip(questions.numbers, questions.records, *by_run, strict=True)
        ]


def figures_on(measured: Measured, records: np.ndarray) -> Report:
    """A figure that has nothing to rest on among `records` is left out."""
    figures, report = measured.figures, {"examples": 0, "prompts": 0}
    if measured.scores:
        table = measured.scores.table
        report["examples"] = int(np.isin(measured.examples, records).sum())
        report["prompts"] = len(np.unique(table.prompts[np.isin(table.records, records)]))
    if measured.judged:
        report["judged"] = int(np.isin(measured.judged.records, records).sum())
    found: Report = {}
    for name, tally in figures.tallies.items():
        if part := tally.only(records):
            found[name] = interval(part)
    for name, (tally, minus) in figures.changes.items():
        if (part := tally.only(records)) and (other := minus.only(records)):
            found[name] = interval(part, other)
    for (low, high), (confidence, accuracy) in figures.calibration.items():
        if part := accuracy.only(records):
            about = {"from": low, "to": high, "pairs": len(part), "confidence": confidence.only(records).value}
            found.setdefault("calibration", []).append(about | {"accuracy": interval(part)})
    return report | found


def summary(measured: Measured, records: np.ndarray, among: int) -> Report:
    """The figures and the verdict, on those of `records` that the run has not seen."""
    records = np.intersect1d(records, measured.unseen)
    report, decision = figures_on(measured, records), against_start(measured, records, among)
    if measured.judged and isinstance(scored := measured.scores, PolicyScores) and scored.kind == "preferences":
        report |= {"matched_accuracy": interval(one)} if (one := measured.accuracy(records, scored.lineage[1])) else {}
    return report | ({decision.decided_by: decision.figure} if decision.decided_by else {}) | decision.summary()


def _seen(entry: Entry) -> Report:
    seen = entry.run.seen
    is_trained, is_chosen_on = np.isin(entry.prompts, seen.trained), np.isin(entry.prompts, seen.chosen_on)
    return {
        "trained_on": int(is_trained.sum()) if seen.complete else None,
        "chosen_on": int((is_chosen_on & ~is_trained).sum()),
        "left_out": int((is_trained | is_chosen_on).sum()),
    }


def _why_no_verdict(entry: Entry, measured: Measured) -> str:
    if not len(measured.unseen):
        how = "trained" if np.isin(entry.prompts, entry.run.seen.trained).all() else "trained or chosen"
        return f"It was {how} on every prompt of this set. Give other prompts: --data NAME=SOURCE."
    if measured.scores and len(np.unique(measured.scores.table.ranks)) == 1:
        return "Every answer has the same label, so none is preferred to another."
    if entry.run.is_reward_model:
        return "Length alone tells this set's answers apart. Add pairs in which it points the other way."
    return "No unseen prompt is left to compare answers on."


def _worst(entry: Entry, margins: np.ndarray, is_unseen: np.ndarray) -> list[Report]:
    assert entry.reading is not None
    examples, decode, found = entry.reading.examples, entry.run.model.renderer.tokenizer.decode, []
    order = np.argsort(margins, kind="stable")
    for place in order[is_unseen[order]][:WORST_SHOWN]:
        number = entry.reading.numbers[place]
        example = examples[number]
        names = examples.job.objective.answer_names(examples.values[number], len(example.answers))
        texts = [decode(unmarked(ids)[:SHOWN_TOKENS]) for ids in example.answers]
        about = {"row": int(examples.rows[number]), "margin": float(margins[place])}
        shown = {"prompt": decode(example.prompt[-SHOWN_TOKENS:]), "answers": dict(zip(names, texts, strict=True))}
        found.append(about | shown)
    return found


def _ranking(reports: dict[str, Report], comparisons: list[Report], damaged: set[str]) -> list[str]:
    """By each run's mean lead over those that it was compared with. Damaged runs come last."""
    leads: dict[str, list[float]] = {name: [] for name in reports}
    for one in comparisons:
        if one["decided_by"]:
            leads[one["run"]].append(one["lead"])
            leads[one["other"]].append(-one["lead"])
    return sorted(leads, key=lambda name: (name in damaged, not leads[name], -np.mean(leads[name] or 0)))


def results(sets: list[SetResult], retained: list[SetResult], tolerance: float, baseline: int | None) -> Report:
    """`baseline` is the place of `--against` among the runs."""
    runs: list[Report] = []
    for place, entry in enumerate(sets[0].entries):
        run, retain = entry.run, {}
        harms = [harm for one in sets for harm in damage.fallen_likelihood(one.name, one.measured[place])]
        for one in retained:
            retain[one.name] = figures_on(one.measured[place], one.entries[place].records)
            harms += damage.forgetting(one.name, one.measured[place], tolerance)
        harms += run.damage_in_training()
        for one in sets:
            one.measured[place].damage = harms
        stored = run.model.run
        # An adapter's folder does not say how it was trained.
        kind = run.model.job.type if stored or run.is_reward_model else None
        about = {"name": run.name, "path": run.model.place, "step": stored and stored.step, "type": kind}
        about["is_reward_model"] = run.is_reward_model
        runs.append(about | {"sets": {one.name: one.report(place) for one in sets}, "retain": retain, "damage": harms})
    comparisons, ranking = [], {}
    for one in sets:
        reports = {run["name"]: run["sets"][one.name] for run in runs}
        compared = one.comparisons([report["verdict"] for report in reports.values()], baseline)
        ranking[one.name] = _ranking(reports, compared, {run["name"] for run in runs if run["damage"]})
        comparisons += compared
    return {
        "runs": runs,
        "comparisons": comparisons,
        "ranking": ranking,
        "against": None if baseline is None else runs[baseline]["name"],
        "answers": {one.name: one.answers() for one in sets if one.entries[0].questions},
        "warnings": _unknown_training_data(runs),
    }


def _unknown_training_data(runs: list[Report]) -> list[str]:
    names = [run["name"] for run in runs if any(found["trained_on"] is None for found in run["sets"].values())]
    if not names:
        return []
    return [
        f"It is unknown which prompts {', '.join(names)} was trained on, in its last round or an earlier one. "
        "The verdict holds only if the sets are new to it."
    ]
