"""A run from start to end: check all that can be known, load, score the reference, loop, and export."""

import os
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path
from typing import Any

from neuron_po import console
from neuron_po.distributed.ranks import Ranks
from neuron_po.distributed.signals import StopRequest, handling
from neuron_po.exporting.shipping import write_into_run
from neuron_po.files import digest_files, digest_json, home, read_json, require_writable
from neuron_po.job import Job
from neuron_po.learner.device import Device, open_device
from neuron_po.learner.graphs import Graphs
from neuron_po.learner.own_loss import PlainLoss, import_loss, on_first_rank
from neuron_po.planning import summary
from neuron_po.reports import terminal
from neuron_po.reports.trackers import tracking
from neuron_po.runs import checkpoints, exports
from neuron_po.runs.folder import RUN, RunFolder
from neuron_po.runs.history import History
from neuron_po.runs.identity import check_own_loss
from neuron_po.runs.inputs import require_inputs_outside
from neuron_po.runs.s3.mirror import writable
from neuron_po.runs.starting import find_start
from neuron_po.runs.stored import open_run
from neuron_po.runs.view import INSIGHTS, JOB, TRAINER_STATE
from neuron_po.training.callbacks import Listener
from neuron_po.training.identity import Run, check_run
from neuron_po.training.loading import load_learner
from neuron_po.training.loop import Loop, OnLog, timing
from neuron_po.training.outputs import Outputs, write_job
from neuron_po.training.reference import MovingReference
from neuron_po.training.steps import Steps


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
    device: Device | None = None,
    until: int | None = None,
) -> dict[str, Any]:
    """`command` is the command line that resumes the run.

    Runs that take turns pass one `device`, which keeps the model loaded, and each stops after step `until`.
    """
    stop, checking = StopRequest(command), History()
    with handling(stop), ExitStack() as stack:
        folder = _claim_folder(job, ranks, stack)
        start = find_start(job, folder, overwrite, ranks)
        job, previous = start.job, start.previous
        if ranks.leads and job.loss.function:
            if own_loss is None:
                own_loss, loss_source = import_loss(job.loss.function), _source_digest(job.loss.function)
            if previous and previous.loss_source:
                check_own_loss(previous, loss_source, job.output_dir)
        with timing(checking, "load"):
            run = check_run(start, folder, ranks, train_dataset, eval_dataset)
        run.record.loss_source = loss_source
        if run.previous and run.previous.finished:
            _complete_packaging(run, ranks)
            return _result(run, ranks)

        graphs = device.graphs if device else Graphs(run.model.setup, ranks, require_cache)
        outputs = _announce(run, graphs)
        checkpoint = checkpoints.restore(folder, run.model.model_spec, ranks) if run.previous else None
        history = checkpoint.history if checkpoint else History()
        history.spend("load", checking.seconds["load"])
        device = device or stack.enter_context(open_device(graphs))
        loggers = []
        if ranks.leads:
            outputs.begin(run.record, fresh=run.previous is None, keeps_examples=run.data.is_kept)
            loggers = [
                stack.enter_context(tracking(run.model.job, history.step, run.record.id)),
                *filter(None, [on_log]),
            ]

        learner, reference = load_learner(run.model, device, run.schedule, run.record, outputs, history, stop)
        if checkpoint:
            moments = checkpoint.exp_avg, checkpoint.exp_avg_sq
            learner.state = learner.engine.load(checkpoint.adapter, moments, history.step)
        moving = MovingReference.of(learner, checkpoint.reference if checkpoint else None)
        shared_loss = on_first_rank(own_loss, ranks) if job.loss.function else None
        steps = Steps(run.schedule, learner, reference, moving, shared_loss)

        loop = Loop(steps, outputs, history, checkpoint.best if checkpoint else None, stop, loggers, listener)
        adapter = loop.run(until)
        if ranks.leads:
            outputs.finish(run.record, history, adapter, loop.done)
        graphs.settle()
        return _result(run, ranks)


def _claim_folder(job: Job, ranks: Ranks, stack: ExitStack) -> RunFolder:
    """The first rank locks the folder."""
    folder = RunFolder(job.output_dir)
    if ranks.leads:
        folder = stack.enter_context(writable(job.output_dir))
        require_inputs_outside(job, folder, job.output_dir)
    if ranks.leads_node:
        require_writable(home(), "NEURON_PO_HOME")
    return folder


def _source_digest(function: str) -> str:
    file, _, name = function.rpartition(":")
    return digest_json([digest_files([Path(file)]), name])


def _announce(run: Run, graphs: Graphs) -> Outputs:
    """Say what will be trained, and meet now whatever could fail at the end."""
    setup, weights, ranks = run.model.setup, run.model.weights, graphs.ranks
    graphs.require_writable()
    data = summary.describe_data(setup, run.schedule) if ranks.leads_node else {}
    outputs = Outputs(setup, run.given, run.folder, run.schedule, weights, data)
    if ranks.leads_node:
        terminal.header(summary.describe_run(setup) | data | {"cache": graphs.state, "will_compile": not graphs.hit})
        summary.warn_before_training(setup, run.schedule, data, weights)
    if ranks.leads:
        outputs.check(fresh=run.previous is None)
    return outputs


def _complete_packaging(run: Run, ranks: Ranks) -> None:
    """A finished run trains no more, but it writes a package that the job asks for and the folder lacks."""
    console.say(f"The run in {run.given.output_dir} is already finished. To start again, add --overwrite.")
    if not ranks.leads:
        return
    if not os.path.lexists(run.folder.path / JOB):
        with run.folder.writing() as scratch:
            write_job(run.given, run.model.setup.choice.precision, scratch)
    if lacking := exports.lacking(run.folder, run.given.packaging):
        stored = open_run(run.folder.path)
        stored = replace(stored, job=stored.job.model_copy(update={"model": run.given.model}))
        write_into_run(stored, run.folder, lacking)


def _result(run: Run, ranks: Ranks) -> dict[str, Any]:
    folder, result = run.folder, None
    if ranks.leads:
        state, insights, record = (read_json(folder.path / name) for name in (TRAINER_STATE, INSIGHTS, RUN))
        result = {"folder": str(folder.path), "state": state, "insights": insights, "finished": record["finished"]}
    return ranks.share(result) | {"job": run.given.given()}
