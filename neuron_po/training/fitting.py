"""The part of `train` that runs on the device: load, score the reference, and loop."""

import gc
from dataclasses import dataclass

from torch import Tensor

from neuron_po import console
from neuron_po.backends.eager import Backend
from neuron_po.data.schedule import Schedule
from neuron_po.distributed.ranks import Ranks
from neuron_po.distributed.signals import StopRequest
from neuron_po.errors import Interrupted
from neuron_po.learner.graphs import Graphs
from neuron_po.learner.loading import Model
from neuron_po.learner.own_loss import PlainLoss, on_first_rank
from neuron_po.learner.passes import Passes
from neuron_po.planning.setup import Setup
from neuron_po.runs.checkpoints import Checkpoint
from neuron_po.runs.folder import SCORES
from neuron_po.runs.history import History
from neuron_po.runs.record import RunRecord
from neuron_po.training.callbacks import Listener
from neuron_po.training.loop import Loop, OnLog, timing
from neuron_po.training.outputs import Outputs
from neuron_po.training.reference import MovingReference, ReferenceScores, read_scores
from neuron_po.training.steps import Steps


@dataclass
class Fitting:
    setup: Setup
    ranks: Ranks
    schedule: Schedule
    policy: Model
    separate: Model | None
    outputs: Outputs
    record: RunRecord
    stop: StopRequest
    own_loss: PlainLoss | None = None
    """On the first rank, where the job has a loss of its own."""
    listener: Listener | None = None
    finished: bool = False
    """After `run`: false if a callback stopped it."""

    def run(
        self, backend: Backend, graphs: Graphs, history: History, checkpoint: Checkpoint | None, listeners: list[OnLog]
    ) -> Tensor:
        """Return the adapter to export."""
        passes, reference = self._load_and_score_reference(backend, graphs, history)
        examples, objective = self.schedule.examples, passes.objective
        objective.prepare(examples.values[examples.train], examples.weights[examples.train])
        if checkpoint:
            passes.engine.load(checkpoint.adapter, (checkpoint.exp_avg, checkpoint.exp_avg_sq))
        moving = None
        if objective.reference_sync:
            adapter = self.policy.start if checkpoint is None or checkpoint.reference is None else checkpoint.reference
            moving = MovingReference(passes, adapter, history.step, *objective.reference_sync)
        own_loss = on_first_rank(self.own_loss, self.ranks) if self.setup.job.loss.function else None
        steps = Steps(self.schedule, passes, reference, moving, own_loss, self.setup.router_coefficient)
        best = checkpoint.best if checkpoint else None
        self.stop.deferred = True
        loop = Loop(steps, self.outputs, history, best, self.stop, listeners, self.listener)
        adapter = loop.run()
        self.finished = loop.done
        return adapter

    def _load_and_score_reference(
        self, backend: Backend, graphs: Graphs, history: History
    ) -> tuple[Passes, ReferenceScores | None]:
        reference = ReferenceScores(self.schedule) if self.setup.job.objective.needs_reference else None
        wanted = reference is not None and not self._recall(reference)
        if self.separate and reference and (wanted or not graphs.hit):
            passes = self._load(self.separate, backend, history)
            graphs.check()
            if wanted:
                self._score_reference(reference, self.separate, passes, history)
            del passes
            gc.collect()
        passes = self._load(self.policy, backend, history)
        with timing(history, "compile"):
            graphs.settle()
        if reference and wanted and not self.separate:
            self._score_reference(reference, self.policy, passes, history)
        return passes, reference

    def _load(self, model: Model, backend: Backend, history: History) -> Passes:
        self.stop.deferred = False
        with timing(history, "load"):
            passes = model.load(self.setup, backend, self.ranks, trains=model is self.policy)
        if self.setup.choice.compiles:
            with timing(history, "compile"):
                passes.engine.warm_up()
        return passes

    def _recall(self, reference: ReferenceScores) -> bool:
        stored = self.ranks.share_array(read_scores(self.outputs.folder.path / SCORES) if self.ranks.leads else None)
        if stored.size == reference.values.size:
            reference.values = stored.reshape(reference.values.shape)
        return stored.size == reference.values.size

    def _score_reference(self, reference: ReferenceScores, model: Model, passes: Passes, history: History) -> None:
        def may_stop() -> None:
            if self.ranks.sum([self.stop.asked])[0]:
                raise Interrupted(f"Stopped in the reference pass; the scores so far are kept. {self.stop.resume}")

        self.stop.deferred = True
        with timing(history, "reference"):
            reused = reference.compute(passes, model.scoring_context(self.setup, self.record.identity), may_stop)
        if reused:
            console.say(f"Reference scores: {reused} of {len(reference.values)} were stored already.")
        if self.ranks.leads:
            self.outputs.keep_reference(reference.values)
