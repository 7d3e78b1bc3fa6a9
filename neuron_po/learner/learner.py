"""A model on its device, with one adapter: score, take gradients, step, sample and save."""

import math
import tempfile
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from functools import cached_property
from pathlib import Path
from typing import Any, Self

import numpy as np

from neuron_po import console
from neuron_po.backends.check import require_same_adapter
from neuron_po.data.examples import Example
from neuron_po.data.prompts import Prompt
from neuron_po.distributed.mesh import is_a_rank
from neuron_po.distributed.ranks import Ranks
from neuron_po.engine.loss import Outcome, OwnLoss
from neuron_po.engine.optimizer import AdamStep
from neuron_po.engine.state import AdapterState
from neuron_po.errors import Refused, RunFailed
from neuron_po.job import JobLike, Overrides
from neuron_po.job.on_policy import Rollout
from neuron_po.learner import scoring
from neuron_po.learner.data import DataSource
from neuron_po.learner.device import Device, open_device
from neuron_po.learner.gradients import MinibatchLoss, NotFinite, reference_columns
from neuron_po.learner.graphs import Graphs
from neuron_po.learner.locations import PathLike, RunLike
from neuron_po.learner.minibatch import Minibatch
from neuron_po.learner.open import READING_KEYS, Model, open_model
from neuron_po.learner.own_loss import import_loss, on_first_rank, plain_loss
from neuron_po.learner.passes import Passes
from neuron_po.learner.process import as_guest
from neuron_po.learner.sampling import Completer, Completion, answered, as_prompt_records, rollout_of, seed_of
from neuron_po.learner.scoring import Line
from neuron_po.model.weights.adapter_files import save_adapter
from neuron_po.objectives.answers import Answers
from neuron_po.runs.history import averages

# A learner trains a run's adapter on, as the caller sees fit.
_TRAINING_KEYS = (*READING_KEYS, "loss", "train")


class Learner:
    """Opens a job, a run or a checkpoint, in this process or on each of torchrun's ranks.

    Under torchrun, every rank makes the same calls with the same records, and gets the same results.
    """

    def __init__(self, job: JobLike | RunLike, *, overrides: Overrides = ()) -> None:
        with ExitStack() as stack, as_guest():
            model = _on_this_process(open_model(job, overrides, _TRAINING_KEYS))
            ranks = Ranks()
            stack.enter_context(ranks.together())
            self._load(model, stack.enter_context(open_device(Graphs(model.setup, ranks))), trains=True)
            self._stack = stack.pop_all()

    @classmethod
    def on(cls, model: Model, device: Device, trains: bool = False) -> Self:
        """For a command, which has opened the device itself. Learners of one base model share its weights there."""
        learner = cls.__new__(cls)
        learner._load(model, device, trains)
        return learner

    def _load(self, model: Model, device: Device, trains: bool) -> None:
        self.model, self.job, self.device, self.ranks = model, model.job, device, device.ranks
        self.objective, self.engine = model.job.objective, device.engine(model, trains)
        self.passes = Passes(self.engine, self.objective, model.job.packing, device.ranks)
        self.state = self.engine.load(model.adapter)
        self._minibatches = 0
        """Since the last update. Each has dropout masks of its own."""
        self.has_moved = False
        """Whether the adapter is no longer the one that it opened with."""
        self._samplings = 0
        self._observed: list[tuple[np.ndarray, np.ndarray]] = []
        self._is_closed = False

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: Any) -> None:
        self._is_closed = True
        for name in ("engine", "passes", "state", "reference", "_completer"):
            vars(self).pop(name, None)
        self.device.unload()
        self._stack.__exit__(*error)

    def forward_backward(self, rows: Any, loss: Callable[[Answers], Any] | None = None) -> dict[str, float]:
        """Add the gradient of the records' mean loss, or of `loss`. Returns the metrics of a log entry."""
        if self.objective.needs_reward:
            raise Refused(
                f"forward_backward: {self.job.type} samples its own examples. Use `train`, or type: dpo with `loss=`."
            )
        with self._call() as scratch:
            examples = self.model.read(DataSource.of(rows, "rows", scratch), cache=False)
            examples.require_some()
            if dropped := examples.dropped_counts():
                why = ", ".join(f"{count} {reason}" for reason, count in dropped.items())
                console.warn(f"forward_backward left records out: {why}.")
            batch = Minibatch.of_all(examples)
            self.observe(batch)
            own_loss = self._own_loss if loss is None else on_first_rank(plain_loss(loss), self.ranks)
            gradient = self.state.gradient
            try:
                started = self.backward(batch, own_loss)
                return averages(started.outcome().metrics)
            except NotFinite:
                self.state.gradient = gradient
                raise RunFailed("The loss is not finite, so its gradient was not added.") from None

    def optim_step(self, learning_rate: float | None = None) -> dict[str, float]:
        """Clip the gradient, take one AdamW step and clear the gradient. Default rate: `train.learning_rate`."""
        rate = self.job.train.learning_rate if learning_rate is None else learning_rate
        if not 0 <= rate < math.inf:
            raise Refused(f"learning_rate: needs a number of at least 0 (got {rate!r}).")
        with self._call():
            if not self._minibatches:
                raise Refused("optim_step: there is no gradient. Call forward_backward first.")
            if not math.isfinite(grad_norm := self.update(rate)):
                raise RunFailed("The gradient is not finite, so it was cleared and no step was taken.")
        return {"grad_norm": grad_norm, "learning_rate": rate}

    def score(self, rows: Any) -> list[dict[str, Any]]:
        """As `neuron_po.score`, under the adapter as it is now."""
        with self._call() as scratch:
            examples = self.model.read(DataSource.of(rows, "rows", scratch), cache=False)
            if not self.state.step:
                self.model.require_trained_head()
            lines = scoring.score_records(self.passes, self.state, examples)
        scoring.require_finite(lines)
        return lines

    def sample(self, prompts: Any, *, seed: int | None = None, logprobs: bool = False, **rollout: Any) -> list[Line]:
        """As `neuron_po.generate`, under the adapter as it is now. The keywords are those of the job's `rollout`.

        Without a `seed`, each call draws other answers.
        """
        settings = rollout_of(self.job, rollout)
        seed = seed_of(self.job.train.seed, self._samplings) if seed is None else seed
        self._samplings += 1
        with self._call() as scratch:
            source = DataSource.of(as_prompt_records(prompts), "prompts", scratch)
            listed = list(self.model.prompts(source))
            groups = self.answer(listed, settings, seed)
        return [answered(prompt, group, logprobs) for prompt, group in zip(listed, groups, strict=True)]

    def save(self, folder: PathLike) -> Path:
        """Write the adapter as PEFT does."""
        with self._call():
            adapter = self.state.weights.cpu()
            require_same_adapter(self.ranks, adapter, self.model.adapter)
            if self.ranks.is_main:
                save_adapter(self.model.model_spec, adapter, Path(folder))
            self.ranks.barrier()
        return Path(folder)

    @contextmanager
    def _call(self) -> Iterator[Path]:
        """Yields a scratch folder."""
        if self._is_closed:
            raise Refused("This learner is closed: its `with` block has ended.")
        with as_guest(), tempfile.TemporaryDirectory(prefix="neuron-po-") as scratch:
            yield Path(scratch)

    @cached_property
    def _own_loss(self) -> OwnLoss | None:
        function = self.job.loss.function
        return on_first_rank(import_loss(function), self.ranks) if function else None

    # The same verbs over token ids, which the shipped loop calls.

    def complete(
        self,
        prompts: Sequence[Sequence[int]],
        seeds: Sequence[int],
        rollout: Rollout,
        state: AdapterState | None = None,
        continues_text: Sequence[bool] | None = None,
    ) -> list[Completion]:
        """One answer to each prompt, from `state` or else from the adapter as it is now."""
        return self._completer.complete(state or self.state, prompts, seeds, rollout, continues_text)

    def answer(
        self, prompts: Sequence[Prompt], rollout: Rollout, seed: int, state: AdapterState | None = None
    ) -> list[list[Completion]]:
        """`rollout.n` answers to each prompt, or none to one that fills the model's positions."""
        asked = [(prompt, place) for prompt in prompts for place in range(rollout.n)]
        seeds = [seed_of(seed, prompt.row, place) for prompt, place in asked]
        is_plain = [prompt.messages is None for prompt, _ in asked]
        found = self.complete([prompt.ids for prompt, _ in asked], seeds, rollout, state, is_plain)
        groups = (found[start : start + rollout.n] for start in range(0, len(found), rollout.n))
        return [[one for one in group if one.token_ids] for group in groups]

    @cached_property
    def _completer(self) -> Completer:
        return Completer(self.model, self.engine, self.ranks)

    def observe(self, batch: Minibatch) -> None:
        """Where the data is not known beforehand, classes are balanced by the examples so far."""
        self._observed.append((batch.labels, batch.weights))
        self.objective.prepare(*map(np.concatenate, zip(*self._observed, strict=True)))

    def backward(self, batch: Minibatch, own_loss: OwnLoss | None = None) -> MinibatchLoss:
        """Start adding the minibatch's gradient. The result's `outcome` waits for the device."""
        seed = [self.job.train.seed, self.state.step] + [self._minibatches] * bool(self._minibatches)
        loss = self._loss_of(batch, own_loss, self.engine.spec.has_dropout)
        loss.start(seed if self.engine.spec.has_dropout else None)
        self._minibatches += 1
        return loss

    def update(self, learning_rate: float) -> float:
        """Returns the gradient's norm. If that is not finite, nothing has changed."""
        settings = self.job.train
        step = AdamStep.of(
            step=self.state.step + 1,
            learning_rate=learning_rate,
            betas=(settings.adam_beta1, settings.adam_beta2),
            epsilon=settings.adam_epsilon,
            weight_decay=settings.weight_decay,
            max_norm=settings.max_grad_norm,
        )
        grad_norm = float(self.engine.update(self.state, step).cpu())
        self.state.step += math.isfinite(grad_norm)
        self.has_moved |= learning_rate > 0
        self._minibatches = 0
        return grad_norm

    def evaluate(
        self, batch: Minibatch, own_loss: OwnLoss | None = None, parts: Mapping[str, np.ndarray] | None = None
    ) -> Outcome:
        return self._loss_of(batch, own_loss, has_dropout=False).evaluate(parts or {})

    @cached_property
    def reference(self) -> tuple[Passes, AdapterState]:
        """The adapter that the learner opened with, or the job's `reference`, which is then loaded beside it."""
        if (separate := self.model.reference) is None:
            return self.passes, self.engine.load(self.model.adapter)
        learner = Learner.on(separate, Device(self.device.backend, self.ranks, self.device.graphs))
        return learner.passes, learner.state

    def _loss_of(self, batch: Minibatch, own_loss: OwnLoss | None, has_dropout: bool) -> MinibatchLoss:
        needs_reference = self.objective.needs_reference or (own_loss and not self.objective.is_reward_model)
        if needs_reference and batch.reference is None:
            batch.reference = self._score_reference(batch.examples, bool(own_loss) or self.objective.reads_tokens)
        if batch.mismatched and batch.mismatched_reference is None:
            mismatched = [example for step in batch.mismatched for example in step]
            batch.mismatched_reference = self._score_reference(mismatched, per_token=False)[:, 0, 0]
        is_reference = bool(needs_reference and not (self.has_moved or self.job.reference or has_dropout))
        coefficient = self.model.setup.router_coefficient
        return MinibatchLoss(self.passes, self.state, batch, own_loss, coefficient, self._temperature, is_reference)

    @property
    def _temperature(self) -> float:
        return self.job.sampling.temperature if self.objective.scores_at_sampling_temperature else 1.0

    def _score_reference(self, examples: Sequence[Example], per_token: bool) -> np.ndarray:
        passes, state = self.reference
        tokens = int(passes.scored_tokens(examples).max()) if per_token else 0
        return reference_columns(
            passes.score_all(state, examples, "Scoring the reference", tokens, self._temperature).sums
        )


def _on_this_process(model: Model) -> Model:
    if not is_a_rank():
        if model.job.world_size not in ("auto", 1):
            raise Refused(f"world_size: a Learner is one rank. Start {model.job.world_size} of them with torchrun.")
        model.job = model.job.model_copy(update={"world_size": 1})
    return model
