"""Score a set's answers under a run, its start and its reference, with training's `score` graph alone."""

import copy
from dataclasses import asdict
from pathlib import Path
from typing import Any

import numpy as np
from torch import Tensor

from neuron_po import console
from neuron_po.data.examples import Example
from neuron_po.data.schedule import Schedule
from neuron_po.engine.programs import COLUMNS, LOGP, SCORE
from neuron_po.errors import Diverged
from neuron_po.evaluation.figures import Figures, PolicyScores, RewardScores, Scores
from neuron_po.evaluation.intervals import Tally
from neuron_po.evaluation.pairs import AnswerTable
from neuron_po.evaluation.runs import START, TRAINED, EvaluatedRun
from neuron_po.evaluation.sets import Reading
from neuron_po.files import digest_json, read_json, write_json
from neuron_po.learner.gradients import MinibatchLoss
from neuron_po.learner.learner import Learner
from neuron_po.learner.minibatch import Minibatch, resized

RECORDS_NAMED = 20

Arrays = dict[str, np.ndarray]


class Store(dict[str, Any]):
    """Arrays or JSON that were worked out on a device, by a key of all that they depend on. Runs share them."""

    @classmethod
    def read(cls, folder: Path) -> "Store":
        arrays = {path.stem: dict(np.load(path)) for path in folder.glob("*.npz")}
        return cls(arrays | {path.stem: read_json(path) for path in folder.glob("*.json")})

    def write(self, folder: Path) -> None:
        for key, value in self.items():
            if isinstance(value, dict) and any(isinstance(item, np.ndarray) for item in value.values()):
                np.savez(folder / f"{key}.npz", **value)
            else:
                write_json(folder / f"{key}.json", value)


def stored_as(run: EvaluatedRun, *parts: object) -> str:
    """With the arithmetic, so that a run meets its start under the same rounding."""
    setup = run.model.setup
    arithmetic = [setup.choice.name, setup.choice.precision, asdict(setup.format), setup.job.objective.tail_weight]
    return digest_json([arithmetic, *parts])


def is_read_as_trained(run: EvaluatedRun, reading: Reading) -> bool:
    """Only then has it the objective's own accuracy and margin."""
    return reading.examples.job.type == run.model.job.type and not run.model.job.reward


def _minibatch(run: EvaluatedRun, reading: Reading) -> Minibatch:
    """With KTO's mismatched examples, in steps as training's evaluation has them."""
    examples = copy.copy(reading.examples)
    examples.eval = reading.numbers
    schedule = Schedule(examples)
    schedule.mismatches &= is_read_as_trained(run, reading)
    return Minibatch.of(examples, schedule.evaluation())


def has_reference(run: EvaluatedRun, reading: Reading, store: Store) -> bool:
    needs_mismatched = run.model.job.objective.needs_baseline and is_read_as_trained(run, reading)
    keys = [stored_as(run, run.reference_key, reading.key), *[_mismatched_key(run, reading)] * needs_mismatched]
    return all(key in store for key in keys)


def score_reference(run: EvaluatedRun, learner: Learner, reading: Reading, store: Store) -> None:
    """`learner` holds the job's `reference`, or else the run's own model."""
    adapter = (run.model.reference or run.model.before).start
    batch = _minibatch(run, reading)
    if (key := stored_as(run, run.reference_key, reading.key)) not in store:
        store[key] = _score(learner, adapter, batch.examples, batch.records, f"the reference of {run.name}")
    if batch.mismatched and (key := _mismatched_key(run, reading)) not in store:
        mismatched = [example for step in batch.mismatched for example in step]
        store[key] = _score(learner, adapter, mismatched, batch.records, f"the reference of {run.name}")


def _mismatched_key(run: EvaluatedRun, reading: Reading) -> str:
    return stored_as(run, run.reference_key, reading.key, run.model.job.train.batch_size)


def _own_key(run: EvaluatedRun, reading: Reading) -> str:
    return stored_as(run, run.name, run.lineage[TRAINED], reading.key)


def score_run(run: EvaluatedRun, place: int, learner: Learner, reading: Reading, store: Store) -> None:
    """Under the model at `place` in its lineage."""
    if (key := stored_as(run, run.lineage[place], reading.key)) not in store:
        examples, records = [reading.examples[one] for one in reading.numbers], reading.examples.rows[reading.numbers]
        whose = run.name if place == TRAINED else f"the model before {run.name}"
        store[key] = _score(learner, run.adapter(place), examples, records, whose)


def score_objective(run: EvaluatedRun, learner: Learner, reading: Reading, store: Store) -> None:
    """Each example's accuracy and margin. The run's scores, and a separate reference's, must be in `store`."""
    if not is_read_as_trained(run, reading):
        return
    objective, batch = learner.objective, _minibatch(run, reading)
    if objective.needs_reference:
        score_reference(run, learner, reading, store)
        batch.reference = store[stored_as(run, run.reference_key, reading.key)]["sums"][..., [SCORE]]
        if batch.mismatched:
            batch.mismatched_reference = store[_mismatched_key(run, reading)]["sums"][:, 0, SCORE]
    loss = MinibatchLoss(learner.passes, learner.engine.load(run.adapter(TRAINED)), batch, None, 0.0).loss
    answers = loss.answers(store[stored_as(run, run.lineage[TRAINED], reading.key)]["sums"])
    own = {"margins": objective.margins(answers, loss.hyper), "rewards": objective.rewards(answers, loss.hyper)}
    if (accuracies := objective.accuracies(answers, loss.hyper)) is not None:
        own["accuracies"] = accuracies
    store[_own_key(run, reading)] = {name: values.numpy() for name, values in own.items()}


def _score(learner: Learner, adapter: Tensor, examples: list[Example], records: np.ndarray, whose: str) -> Arrays:
    passes, state = learner.passes, learner.engine.load(adapter)
    counts = passes.scored_tokens(examples).astype(int)
    sums, token_logps = np.zeros((*counts.shape, COLUMNS)), []
    with console.progress(f"Scoring under {whose}", len(examples)) as advance:
        for start in range(0, len(examples), passes.window):
            part = slice(start, start + passes.window)
            longest = 0 if learner.objective.is_reward_model else int(counts[part].max())
            found = passes.score(state, passes.prepare(examples[part]), tokens=longest).sums
            found = resized(found, (counts.shape[1], COLUMNS + longest))
            sums[part] = found[..., :COLUMNS]
            token_logps.append(found[..., COLUMNS:][np.arange(longest) < counts[part, :, None]].astype(np.float32))
            advance(len(found))
    if len(broken := np.unique(records[~np.isfinite(sums).all((1, 2))])):
        raise Diverged(
            f"Under {whose}, the scores of records {broken[:RECORDS_NAMED].tolist()} are not finite. "
            "Check the model's and the adapter's weights, or set precision=float32."
        )
    return {"sums": sums, "counts": counts, "token_logps": np.concatenate(token_logps)}


def scores_of(run: EvaluatedRun, reading: Reading, store: Store) -> Scores:
    examples, numbers = reading.examples, reading.numbers
    trained = store[stored_as(run, run.lineage[TRAINED], reading.key)]
    ranks = resized(examples.ranks[numbers], trained["counts"].shape[1:], fill=-1)
    present = ranks >= 0
    owners = numbers[present.nonzero()[0]]
    values = examples.values[owners]
    ranks = (1 - values).astype(int) if examples.job.objective.takes.value == "label" else ranks[present]
    table = AnswerTable(examples.rows[owners], examples.text_hashes[owners], ranks, trained["counts"][present])
    if run.is_reward_model:
        return RewardScores(reading.kind, table, trained["sums"][..., LOGP][present], values)
    keys = {model: stored_as(run, model, reading.key) for model in (*run.lineage, run.reference_key)}
    token_logps = {model: store[key]["token_logps"] for model, key in keys.items() if key in store}
    reference = run.reference_key if run.reference_key in token_logps else run.lineage[START]
    return PolicyScores(reading.kind, table, run.lineage, token_logps, reference)


def margins_of(run: EvaluatedRun, reading: Reading, store: Store) -> np.ndarray:
    """[examples], or none where the set is not of the run's own kind."""
    return store.get(_own_key(run, reading), {}).get("margins", np.zeros(0))


def add_training_figures(figures: Figures, run: EvaluatedRun, reading: Reading, store: Store) -> None:
    """The accuracy and the margin, as training logs them."""
    own, examples, numbers = store.get(_own_key(run, reading), {}), reading.examples, reading.numbers
    if "accuracies" not in own:
        return
    units = examples.rows[numbers], examples.text_hashes[numbers]
    figures.tallies["accuracy"] = Tally.of(*units, own["accuracies"], is_share=True)
    if examples.job.objective.takes.answers == 2:
        figures.tallies["margin"] = Tally.of(*units, own["margins"])
    else:
        rewards, is_desirable = Tally.of(*units, own["rewards"][:, 0]), examples.values[numbers] == 1
        figures.changes["margin"] = rewards.where(is_desirable), rewards.where(~is_desirable)
