"""The reference's scores: made once, before the first update, and kept on disk."""

import contextlib
import itertools
from collections.abc import Callable
from dataclasses import asdict, dataclass
from pathlib import Path

import numpy as np
import torch
import xxhash
from safetensors import SafetensorError, safe_open
from safetensors.numpy import save_file
from torch import Tensor

from neuron_po import console
from neuron_po.backends.hardware import installed
from neuron_po.data.examples import Example
from neuron_po.data.pack.packing import Round
from neuron_po.data.schedule import Schedule, Step
from neuron_po.engine.spec import GRAPH_VERSION
from neuron_po.errors import RunFailed
from neuron_po.files import FORMAT_VERSION, check_version, digest_json, home, replacing
from neuron_po.learner.gradients import reference_columns
from neuron_po.learner.learner import Learner
from neuron_po.learner.minibatch import Minibatch, resized
from neuron_po.learner.open import Model
from neuron_po.learner.passes import Work
from neuron_po.model.weights.adapter import unflatten
from neuron_po.runs.record import Identity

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


def scoring_context(model: Model, identity: Identity) -> str:
    """A digest of all but the token ids that moves a score's last bits."""
    setup, model_spec, objective = model.setup, model.model_spec, model.job.objective
    # A new LoRA adds exactly nothing, so its seed, rank and alpha do not count. Token rows do.
    named = unflatten(model_spec.trainable(), model.adapter)
    start = b"".join(
        value.numpy().tobytes() for name, value in named.items() if model_spec.adapter or ".lora_" not in name
    )
    quantization = model_spec.quantization
    return digest_json(
        [
            identity["reference"] or [identity["model"], identity["adapter"]],
            [xxhash.xxh3_128_hexdigest(start), model_spec.tokens, objective.tail_weight, objective.reads_tokens],
            [setup.choice.name, setup.choice.precision, asdict(setup.format), asdict(setup.layout)],
            [setup.job.replays, objective.needs_collision, quantization and quantization.record()],
            [setup.compiler and setup.compiler.identity(), installed("torch"), installed("transformers")],
            [GRAPH_VERSION, torch.get_num_threads(), torch.backends.cpu.get_cpu_capability()],
        ]
    )


class ReferenceScores:
    """What the run will need, in order: its examples by number, then each step's and evaluation's mismatched ones.

    Each answer slot has a score and then, for a loss that reads tokens, its tokens' log-probabilities.
    """

    def __init__(self, schedule: Schedule, has_encoder: bool = False) -> None:
        self.examples = examples = schedule.examples
        self.numbers, self.pairs = np.union1d(schedule.used_examples(), examples.eval), np.zeros((0, 2), np.int64)
        if schedule.mismatches:
            steps = itertools.chain((schedule[number] for number in range(schedule.steps)), schedule.evaluation())
            pairs = [np.stack([step.examples, step.partners], 1) for step in steps if step.partners is not None]
            self.step_starts = len(self.numbers) + np.cumsum([0, *map(len, pairs)])
            self.pairs = np.concatenate(pairs)
        self.count, self.answers = len(self.numbers) + len(self.pairs), examples.ranks.shape[1]
        self.tokens = np.zeros((self.count, self.answers), np.int64)
        """[count, answers]: how many log-probabilities each answer keeps."""
        for place in range(self.count if examples.job.objective.reads_tokens else 0):
            counts = self._example(place).scored_tokens(needs_context=not has_encoder)
            self.tokens[place, : len(counts)] = counts
        self.starts = np.cumsum([0, *(self.answers + self.tokens.sum(1))])
        self.stored = np.zeros(self.starts[-1], np.float32)

    def recall(self, stored: np.ndarray) -> bool:
        if stored.size == self.stored.size:
            self.stored = stored
        return stored.size == self.stored.size

    def fill(self, batch: Minibatch, steps: list[Step], first: int) -> None:
        """`steps` are numbered from `first`, and evaluation's on from training's."""
        places = np.searchsorted(self.numbers, np.concatenate([step.examples for step in steps]))
        kept = self._kept(places)
        batch.reference = np.zeros(kept.shape, np.float32)
        batch.reference[kept] = self.stored[self._indices(places)]
        if batch.mismatched:
            batch.mismatched_reference = self.stored[
                self.starts[self.step_starts[first] : self.step_starts[first + len(steps)]]
            ]

    def _kept(self, places: np.ndarray) -> np.ndarray:
        """[places, answers, 1 + tokens]: which of `Minibatch.reference` are stored."""
        tokens = self.tokens[places]
        return np.arange(1 + tokens.max()) <= tokens[..., None]

    def _indices(self, places: np.ndarray) -> np.ndarray:
        return np.concatenate([np.arange(self.starts[place], self.starts[place + 1]) for place in places])

    def _example(self, place: int) -> Example:
        if place < len(self.numbers):
            return self.examples[self.numbers[place]]
        return self.examples.mismatched(*self.pairs[place - len(self.numbers)])

    def compute(self, learner: Learner, context: str, may_stop: Callable[[], None]) -> int:
        """Pack across steps, whatever is stored already, and skip whole batches. Return how many were stored."""
        passes, ranks, folder, reused = learner.passes, learner.ranks, home() / "scores" / context, 0
        if ranks.is_main:
            folder.parent.mkdir(parents=True, exist_ok=True, mode=0o700)
        # Examples and mismatched ones are packed apart, so that another seed finds the first kind stored.
        own, window = len(self.numbers), passes.window
        edges = [*range(0, own, window), *range(own, self.count, window), self.count]
        with console.progress("Scoring the reference", self.count) as advance:
            for start, end in itertools.pairwise(edges):
                examples = [self._example(place) for place in range(start, end)]
                rounds = passes.packer(examples).rounds(examples)
                for first in range(0, len(rounds), ROUNDS_A_FILE):
                    may_stop()
                    part = rounds[first : first + ROUNDS_A_FILE]
                    members = np.array([member for one in part for member in one.members])
                    path, indices = folder / f"{_digest(examples, part)}.safetensors", self._indices(start + members)
                    scores = ranks.share_array(read_scores(path) if ranks.is_main else None)
                    if scores.size == len(indices):
                        reused += len(members)
                    else:
                        scores = self._score(learner, passes.prepare(examples, part), members, start + members)
                        if ranks.is_main:
                            with replacing(path) as scratch:
                                write_scores(scratch, scores)
                    self.stored[indices] = scores
                    advance(len(members))
        return reused

    def _score(self, learner: Learner, work: Work, members: np.ndarray, places: np.ndarray) -> np.ndarray:
        kept = self._kept(places)
        sums = learner.passes.score(learner.state, work, tokens=kept.shape[-1] - 1).sums[members]
        scores = resized(reference_columns(sums), kept.shape[1:])
        if len(broken := places[~np.isfinite(scores).all((1, 2))]):
            records = self.examples.rows[np.concatenate([self.numbers, self.pairs[:, 0]])[broken]]
            raise RunFailed(
                f"Before step 1, the reference's scores are not finite for records {sorted(set(records.tolist()))[:20]}"
                ". Check the model's and the adapter's weights, or set precision=float32."
            )
        return scores[kept].astype(np.float32)


def _digest(examples: list[Example], rounds: list[Round]) -> str:
    digest = xxhash.xxh3_128()
    for one in rounds:
        rows = [[(examples[member].prompt, *examples[member].answers) for member in row.members] for row in one.bins]
        digest.update(str([[[len(ids) for ids in example] for example in row] for row in rows]).encode())
        for ids in (ids for row in rows for example in row for ids in example):
            digest.update(ids.tobytes())
    return digest.hexdigest()


@dataclass
class MovingReference:
    """TR-DPO: the reference's adapter follows the policy's. Once it has moved, it is scored anew for each step."""

    learner: Learner
    adapter: Tensor
    interval: int
    share: float

    @classmethod
    def of(cls, learner: Learner, stored: Tensor | None) -> "MovingReference | None":
        if (sync := learner.objective.reference_sync) is None:
            return None
        moving = cls(learner, learner.model.adapter if stored is None else stored, *sync)
        moving._hand_over()
        return moving

    @property
    def has_moved(self) -> bool:
        return self.learner.state.step >= self.interval

    def after_step(self) -> None:
        if self.learner.state.step % self.interval == 0:
            self.adapter = self.adapter.lerp(self.learner.state.weights.cpu(), self.share)
            self._hand_over()

    def _hand_over(self) -> None:
        self.learner.reference = self.learner.passes, self.learner.engine.load(self.adapter)
