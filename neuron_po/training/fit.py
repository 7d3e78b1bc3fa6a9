"""`train`: check all that can be known at the start, load, score the reference, loop, and export."""

import os
from contextlib import ExitStack
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

from neuron_po import console
from neuron_po.data.schedule import Schedule
from neuron_po.distributed.ranks import Ranks
from neuron_po.distributed.signals import StopRequest, handling
from neuron_po.errors import Refused
from neuron_po.exporting.shipping import write_into_run
from neuron_po.files import digest_files, digest_json, home, read_json, require_writable
from neuron_po.job import Job
from neuron_po.learner.graphs import Graphs
from neuron_po.learner.loading import Model
from neuron_po.learner.own_loss import PlainLoss, import_loss
from neuron_po.planning import summary
from neuron_po.planning.setup import prepare
from neuron_po.reports import terminal
from neuron_po.reports.trackers import tracking
from neuron_po.runs import checkpoints, exports, starting
from neuron_po.runs.folder import RUN, RunFolder
from neuron_po.runs.history import History
from neuron_po.runs.identity import changes_since, check_own_loss, require_same, warn_if_rope_was_misread
from neuron_po.runs.inputs import require_inputs_outside
from neuron_po.runs.record import RunRecord
from neuron_po.runs.s3.fetching import local_inputs
from neuron_po.runs.s3.mirror import writable
from neuron_po.runs.stored import open_run
from neuron_po.runs.view import INSIGHTS, JOB, TRAINER_STATE
from neuron_po.training.callbacks import Listener
from neuron_po.training.fitting import Fitting
from neuron_po.training.identity import identify
from neuron_po.training.loop import OnLog, timing
from neuron_po.training.outputs import Outputs, write_job


def fit(
    job: Job,
    ranks: Ranks,
    train_dataset: Any = None,
    eval_dataset: Any = None,
    on_log: OnLog | None = None,
    require_cache: bool = False,
    overwrite: bool = False,
    command: str | None = None,
    own_loss: PlainLoss | None = None,
    loss_source: str | None = None,
    listener: Listener | None = None,
) -> dict[str, Any]:
    """`loss_source` is a digest of the code of `own_loss`, and `command` the command line that resumes the run."""
    stop = StopRequest(command)
    with handling(stop), ExitStack() as stack:
        folder, previous = RunFolder(job.output_dir), None
        if ranks.leads:
            folder = stack.enter_context(writable(job.output_dir))
            require_inputs_outside(job, folder, job.output_dir)
            previous = None if overwrite else starting.run_to_resume(job, folder)
            if job.loss.function and own_loss is None:
                own_loss = import_loss(job.loss.function)
                loss_source = _source_digest(job.loss.function)
            if previous and job.loss.function and previous.loss_source:
                check_own_loss(previous, loss_source, job.output_dir)
        if ranks.leads_node:
            require_writable(home(), "NEURON_PO_HOME")
        path, shared = ranks.share([str(folder.path), previous and asdict(previous)])
        folder.path = Path(path)
        run = _Run(job, ranks, folder, shared and RunRecord.from_dict(shared), stop)
        run.check(train_dataset, eval_dataset, loss_source)
        if run.previous and run.previous.finished:
            run.complete_packaging()
        else:
            run.go(stack, require_cache, on_log, own_loss, listener)
        result = _result(folder.path) if ranks.leads else None
    return ranks.share(result)


def _source_digest(function: str) -> str:
    file, _, name = function.rpartition(":")
    return digest_json([digest_files([Path(file)]), name])


def _result(folder: Path) -> dict[str, Any]:
    state, insights, record = (read_json(folder / name) for name in (TRAINER_STATE, INSIGHTS, RUN))
    return {"folder": str(folder), "state": state, "insights": insights, "finished": record["finished"]}


class _Run:
    def __init__(
        self, given: Job, ranks: Ranks, folder: RunFolder, previous: RunRecord | None, stop: StopRequest
    ) -> None:
        self.given, self.ranks, self.folder, self.previous, self.stop = given, ranks, folder, previous, stop
        job = starting.with_kept_inputs(given, folder) if previous else given
        self.job = local_inputs(job).model_copy(update={"output_dir": str(folder.path)})
        """With local files in place of URLs."""
        self.spent = History()

    def check(self, train_dataset: Any, eval_dataset: Any, loss_source: str | None) -> None:
        """Nothing in the folder is touched until this has passed."""
        job, ranks, previous = self.job, self.ranks, self.previous
        with timing(self.spent, "load"):
            self.setup = setup = prepare(job, previous.kept if previous else None)
            # Nodes may disagree on the date, at midnight or by time zone.
            setup.renderer.date = setup.kept.date = ranks.share(setup.kept.date)
            examples = setup.load_examples(train_dataset, eval_dataset)
            summary.require_trainable(setup, examples)
            if job.objective.needs_baseline and len(examples.train) == 1:
                raise Refused("dataset.train: KTO's baseline needs at least two examples.")
            self.schedule = Schedule(examples)
            self.policy = Model.open(setup, setup.model_spec, ranks)
            self.separate = Model.open(setup, setup.reference, ranks) if setup.reference else None
            identity = identify(setup, examples, self.policy, self.separate, ranks)
        self.record = RunRecord(setup.kept, identity, added_tokens=setup.renderer.added, loss_source=loss_source)
        if previous and changes_since(previous, identity):
            if ranks.share(ranks.leads and (previous.finished or starting.has_results(self.folder))):
                require_same(previous, identity, self.given.output_dir)
            self.previous = None
        if self.previous:
            warn_if_rope_was_misread(self.previous, self.policy.weights)

    def complete_packaging(self) -> None:
        """A finished run trains no more, but it writes a package that the job asks for and the folder lacks."""
        console.say(f"The run in {self.given.output_dir} is already finished. To start again, add --overwrite.")
        if not self.ranks.leads:
            return
        if not os.path.lexists(self.folder.path / JOB):
            with self.folder.writing() as scratch:
                write_job(self.given, self.setup.choice.precision, scratch)
        if lacking := exports.lacking(self.folder, self.job.packaging):
            run = open_run(self.folder.path)
            run = replace(run, job=run.job.model_copy(update={"model": self.given.model}))
            write_into_run(run, self.folder, lacking)

    def go(
        self,
        stack: ExitStack,
        require_cache: bool,
        on_log: OnLog | None,
        own_loss: PlainLoss | None,
        listener: Listener | None,
    ) -> None:
        job, setup, ranks = self.job, self.setup, self.ranks
        graphs = Graphs(setup, ranks, require_cache)
        graphs.require_writable()
        data = summary.describe_data(setup, self.schedule) if ranks.leads_node else {}
        outputs = Outputs(setup, self.given, self.folder, self.schedule, self.policy.weights, data)
        if ranks.leads_node:
            terminal.header(
                summary.describe_run(setup) | data | {"cache": graphs.state, "will_compile": not graphs.hit}
            )
            summary.warn_before_training(setup, self.schedule, data, self.policy.weights)
        if ranks.leads:
            outputs.check(fresh=self.previous is None)
        checkpoint = checkpoints.restore(self.folder, setup.model_spec, ranks) if self.previous else None
        history = checkpoint.history if checkpoint else History()
        history.spend("load", self.spent.seconds["load"])
        backend = stack.enter_context(graphs.device())
        if ranks.leads:
            outputs.begin(self.record, fresh=self.previous is None)
        loggers = [stack.enter_context(tracking(job, history.step)), *filter(None, [on_log])] if ranks.leads else []
        fitting = Fitting(
            setup, ranks, self.schedule, self.policy, self.separate, outputs, self.record, self.stop, own_loss, listener
        )
        adapter = fitting.run(backend, graphs, history, checkpoint, loggers)
        if ranks.leads:
            outputs.finish(self.record, history, adapter, fitting.finished)
        graphs.settle()
        ranks.barrier()
