"""The reference's scores: made once, before the first update, and kept on disk."""

import contextlib
import itertools
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import xxhash
from safetensors import SafetensorError, safe_open
from safetensors.numpy import save_file
from torch import Tensor

from neuron_po import console
from neuron_po.data.examples import Example, Examples
from neuron_po.data.pack.packing import Round
from neuron_po.data.schedule import Schedule
from neuron_po.errors import RunFailed
from neuron_po.files import FORMAT_VERSION, check_version, home, replacing
from neuron_po.learner.passes import SCORE, Passes

ROUNDS_A_FILE = 4


def write_scores(path: Path, scores: np.ndarray) -> None:
    about = {"format_version": str(FORMAT_VERSION), "xxh3": xxhash.xxh3_128_hexdigest(scores.tobytes())}
    save_file({"scores": scores}, path, about)


def read_scores(path: Path) -> np.ndarray | None:
    """None if the file is absent or damaged."""
    with contextlib.suppress(OSError, SafetensorError, KeyError), safe_open(path, "np") as file:
        about = file.metadata() or {}
        check_version(about, path)
        scores = file.get_tensor("scores")
        return scores if xxhash.xxh3_128_hexdigest(scores.tobytes()) == about["xxh3"] else None
    return None


@dataclass
class ReferenceScores:
    """What the run will need, in order: its examples by number, then each step's and evaluation's mismatched ones."""

    schedule: Schedule

    def __post_init__(self) -> None:
        schedule, examples = self.schedule, self.schedule.examples
        first_epoch = [schedule[number].examples for number in range(min(schedule.steps, schedule.steps_per_epoch))]
        self.numbers = np.sort(np.concatenate([*first_epoch, examples.eval]))
        self.pairs = np.zeros((0, 2), np.int64)
        if schedule.mismatches:
            steps = itertools.chain((schedule[number] for number in range(schedule.steps)), schedule.evaluation())
            pairs = [np.stack([step.examples, step.partners], 1) for step in steps if step.partners is not None]
            self.starts = len(self.numbers) + np.cumsum([0, *map(len, pairs)])
            self.pairs = np.concatenate(pairs)
        self.values = np.zeros((len(self.numbers) + len(self.pairs), examples.job.answers), np.float32)

    def of(self, numbers: np.ndarray) -> np.ndarray:
        return self.values[np.searchsorted(self.numbers, numbers)]

    def of_mismatched(self, step: int) -> np.ndarray:
        """Evaluation's steps are numbered on from training's."""
        return self.values[self.starts[step] : self.starts[step + 1]]

    def _example(self, place: int) -> Example:
        if place < len(self.numbers):
            return self.schedule.examples[self.numbers[place]]
        return self.schedule.examples.mismatched(*self.pairs[place - len(self.numbers)])

    def compute(self, passes: Passes, context: str, may_stop: Callable[[], None]) -> int:
        """Pack across steps, whatever is stored already, and skip whole batches. Return how many were stored."""
        folder, total, reused = home() / "scores" / context, len(self.values), 0
        if passes.ranks.leads:
            folder.parent.mkdir(parents=True, exist_ok=True, mode=0o700)
        # Examples and mismatched ones are packed apart, so that another seed finds the first kind stored.
        edges = [*range(0, len(self.numbers), passes.window), *range(len(self.numbers), total, passes.window), total]
        with console.progress("Scoring the reference", total) as advance:
            for start, end in itertools.pairwise(edges):
                examples = [self._example(place) for place in range(start, end)]
                rounds = passes.packer.rounds(examples)
                for first in range(0, len(rounds), ROUNDS_A_FILE):
                    may_stop()
                    part = rounds[first : first + ROUNDS_A_FILE]
                    members = [member for one in part for member in one.members]
                    path = folder / f"{_digest(examples, part)}.safetensors"
                    stored = passes.ranks.share_array(read_scores(path) if passes.ranks.leads else None)
                    if stored.size:
                        scores = stored.reshape(len(members), -1)
                        reused += len(members)
                    else:
                        scores = passes.score(passes.prepare(examples, part)).sums[members, :, SCORE].astype(np.float32)
                        self._keep(path if passes.ranks.leads else None, scores, start + np.array(members))
                    self.values[start + np.array(members)] = scores
                    advance(len(members))
        return reused

    def _keep(self, path: Path | None, scores: np.ndarray, places: np.ndarray) -> None:
        if len(broken := places[~np.isfinite(scores).all(1)]):
            rows = self.schedule.examples.rows[np.concatenate([self.numbers, self.pairs[:, 0]])[broken]]
            raise RunFailed(
                f"Before step 1, the reference's scores are not finite for rows {sorted(set(rows.tolist()))[:20]}. "
                "Check the model's and the adapter's weights, or set precision=float32."
            )
        if path:
            with replacing(path) as scratch:
                write_scores(scratch, scores)


def _digest(examples: list[Example], rounds: list[Round]) -> str:
    digest = xxhash.xxh3_128()
    for one in rounds:
        rows = [[(examples[member].prompt, *examples[member].answers) for member in row.members] for row in one.bins]
        digest.update(str([[[len(ids) for ids in example] for example in row] for row in rows]).encode())
        for ids in (ids for row in rows for example in row for ids in example):
            digest.update(ids.tobytes())
    return digest.hexdigest()


class MovingReference:
    """TR-DPO: the reference's adapter follows the policy's. Once it has moved, it is scored anew for each step."""

    def __init__(self, passes: Passes, adapter: Tensor, step: int, interval: int, share: float) -> None:
        self.passes, self.interval, self.share = passes, interval, share
        self.adapter, self.has_moved = adapter, step >= interval

    def after_step(self, step: int) -> None:
        if step % self.interval == 0:
            self.adapter = self.adapter.lerp(self.passes.engine.state.adapter.cpu(), self.share)
            self.has_moved = True

    def scores(self, examples: Examples, numbers: np.ndarray) -> np.ndarray:
        work = self.passes.prepare([examples[number] for number in numbers])
        return self.passes.score(work, adapter=self.passes.engine.put_adapter(self.adapter)).sums[..., SCORE]
