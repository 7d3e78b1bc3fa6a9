"""The one loop: when to step, log, evaluate, save and stop. Every rank holds the same numbers, so all decide alike."""

import math
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, Protocol

from torch import Tensor

from neuron_po import console
from neuron_po.backends.check import require_same_adapter
from neuron_po.distributed.signals import StopRequest
from neuron_po.engine.loss import Outcome
from neuron_po.errors import Diverged, Interrupted, RunFailed
from neuron_po.learner.own_loss import LossFailed
from neuron_po.reports import terminal
from neuron_po.rewards import RewardFailed
from neuron_po.runs.checkpoints import Checkpoint
from neuron_po.runs.folder import RunFolder
from neuron_po.runs.history import History, averages
from neuron_po.runs.view import without_tied_accuracy
from neuron_po.training.callbacks import Kind, Listener
from neuron_po.training.insights import note_samples
from neuron_po.training.steps import Steps
from neuron_po.training.user_functions import RecordedLoss

OnLog = Callable[[dict[str, Any]], None]


class Outputs(Protocol):
    """Where the first rank writes."""

    folder: RunFolder

    def save_checkpoint(self, checkpoint: Checkpoint, with_report: bool) -> None: ...


@contextmanager
def timing(history: History, phase: str) -> Iterator[None]:
    started = time.monotonic()
    yield
    history.spend(phase, time.monotonic() - started)


class Loop:
    def __init__(
        self,
        steps: Steps,
        outputs: Outputs,
        history: History,
        best: Tensor | None,
        stop: StopRequest,
        loggers: list[OnLog],
        listener: Listener | None = None,
    ) -> None:
        self.steps, self.outputs, self.history, self.best = steps, outputs, history, best
        self.stop, self.loggers, self.listener = stop, loggers, listener
        self.schedule, self.settings = steps.schedule, steps.schedule.settings
        self.learner, self.ranks, self.examples = steps.learner, steps.learner.ranks, steps.schedule.examples
        self.every = self.settings.intervals(self.schedule.steps, self.schedule.steps_per_epoch)
        self.evaluates = len(self.examples.eval) > 0
        self.stopped = False
        """Whether a callback has asked for a stop."""
        self._saved_step, self._saved_at = history.step, time.monotonic()
        self._logged_examples, self._logged_seconds = history.examples, history.seconds.get("steps", 0.0)

    @property
    def done(self) -> bool:
        patience = self.settings.early_stopping_patience or math.inf
        return self.history.step == self.schedule.steps or self.history.evaluations_since_best >= patience

    def run(self, until: int | None = None) -> Tensor:
        """Stop after step `until` at the latest, as for a callback. Return the adapter to export."""
        history, last_step = self.history, until or math.inf
        self.stopped = history.step >= last_step
        if self.evaluates and history.step == 0:
            with timing(history, "closing"):
                self._evaluate_start()
        elif self._evaluation_is_due():
            # The user's loss or reward failed on the held-out data, after this step was taken.
            self._evaluate()
            self._save()
        with console.progress("Training", self.schedule.steps, history.step) as advance:
            while not self.done and not (self.stopped and self.steps.can_save):
                self._step()
                advance(1)
                self.stopped |= history.step >= last_step
                if self._evaluation_is_due():
                    with timing(history, "closing" if self.done else "evaluation"):
                        self._evaluate()
                if not (self.done or self.steps.can_save):
                    continue
                overdue = time.monotonic() - self._saved_at > 60 * (self.settings.save_minutes or math.inf)
                signalled, overdue, stopped = self.ranks.sum([self.stop.asked, overdue, self.stopped])
                if self.done or signalled or overdue or stopped or self._save_is_due():
                    with timing(history, "closing" if self.done else "saving"):
                        self._save()
                if signalled and not self.done:
                    raise Interrupted(f"Stopped and saved at step {history.step}. {self.stop.resume}")
        return self.learner.state.weights.cpu() if self.best is None else self.best

    @contextmanager
    def _saving_if_a_function_fails(self, when: str) -> Iterator[None]:
        try:
            yield
        except (LossFailed, RewardFailed) as error:
            if self._saved_step < self.history.step and self.steps.can_save:
                self._save()
            raise RunFailed(f"{when}: {error}") from None

    def _step(self) -> None:
        history, number = self.history, self.history.step
        with self._saving_if_a_function_fails(f"Step {number + 1}"), timing(history, "steps"):
            outcome, grad_norm, examples, tokens = self.steps.train(number)
        history.step += 1
        history.add(outcome.metrics)
        history.total_loss += outcome.loss
        history.examples += examples
        history.tokens += tokens
        # As in transformers the last few steps get no entry, unless the run would then have none.
        would_have_none = self.done and not any("grad_norm" in entry for entry in history.log)
        if _every(history.step, self.every.logging) or would_have_none:
            latest = {"grad_norm": grad_norm, "learning_rate": self.steps.learning_rate(number)}
            self._log("log", averages(history.pending) | latest | {"num_tokens": float(history.tokens)})
            history.pending = {}
            self._note_throughput()
            self.steps.note_logged(history)

    def _note_throughput(self) -> None:
        history = self.history
        rate = (history.examples - self._logged_examples) / (history.seconds["steps"] - self._logged_seconds)
        history.insights.setdefault("throughput", []).append([history.step, rate])
        self._logged_examples, self._logged_seconds = history.examples, history.seconds["steps"]

    def _save_is_due(self) -> bool:
        every = self.every.save
        return every is not None and self.history.step // every > self._saved_step // every

    def _evaluation_is_due(self) -> bool:
        step = self.history.step
        if not self.evaluates or not (self.done or _every(step, self.every.eval)):
            return False
        return not any(entry["step"] == step and "eval_loss" in entry for entry in self.history.log)

    def _held_out_outcome(self) -> Outcome:
        with self._saving_if_a_function_fails(f"On the held-out data at step {self.history.step}"):
            return self.steps.evaluate()

    def _evaluate_start(self) -> None:
        """Beside the log, whose first entry is the first step's, as programs that read it expect."""
        entry = _held_out(self._held_out_outcome()) | {"epoch": 0.0, "step": 0}
        if all(map(math.isfinite, entry.values())):
            self.history.insights["start"] = entry
            terminal.log_line(without_tied_accuracy(entry, self.examples.job), self.schedule.steps)

    def _evaluate(self) -> None:
        history, outcome = self.history, self._held_out_outcome()
        if not math.isfinite(outcome.loss):
            raise Diverged(f"The evaluation loss after step {history.step} is not finite. Lower train.learning_rate.")
        self._log("evaluation", _held_out(outcome))
        history.evaluations_since_best += 1
        cost = self.steps.held_out_cost(outcome)
        if history.best_loss is None or cost < history.best_loss:
            history.best_step, history.best_loss, history.evaluations_since_best = history.step, cost, 0
            self.best = self.learner.state.weights.cpu() if self.settings.load_best_model_at_end else None
        self.steps.note_evaluation(history, outcome)
        if self.settings.generate_during_eval:
            note_samples(history, self.learner, self.examples)

    def _log(self, kind: Kind, values: dict[str, float]) -> None:
        entry = values | {"epoch": self.schedule.epoch(self.history.step), "step": self.history.step}
        self.history.log.append(entry)
        terminal.log_line(entry, self.schedule.steps)
        for logger in self.loggers:
            logger(dict(entry))
        self._tell(kind, dict(entry))

    def _save(self) -> None:
        step = self.history.step
        require_same_adapter(self.ranks, self.learner.state.weights, self.learner.model.adapter)
        if self.ranks.is_main:
            state = self.learner.state
            assert state.exp_avg is not None and state.exp_avg_sq is not None
            checkpoint = Checkpoint(
                self.history, state.weights.cpu(), state.exp_avg.cpu(), state.exp_avg_sq.cpu(), self.best
            )
            checkpoint.reference = self.steps.moving.adapter if self.steps.moving else None
            if isinstance(self.steps.own_loss, RecordedLoss):
                with self.outputs.folder.writing() as scratch:
                    self.steps.own_loss.write(scratch)
            self.outputs.save_checkpoint(checkpoint, with_report=not self.done)
            self._tell("save", {}, str(self.outputs.folder.path / f"checkpoint-{step}"))
        self.stopped = bool(self.ranks.sum([self.stopped])[0])
        self._saved_step, self._saved_at = step, time.monotonic()

    def _tell(self, kind: Kind, metrics: dict[str, float], checkpoint: str | None = None) -> None:
        if self.listener and self.ranks.is_main:
            self.stopped |= self.listener(kind, self.history.step, metrics, checkpoint)


def _held_out(outcome: Outcome) -> dict[str, float]:
    return {f"eval_{name}": value for name, value in averages(outcome.metrics).items()}


def _every(step: int, interval: int | None) -> bool:
    return interval is not None and step % interval == 0
