"""A run from start to end: check all that can be known, load, score the reference, loop, and export."""

import os
from contextlib import AbstractContextManager, ExitStack
from typing import Any

from neuron_po import console
from neuron_po.distributed.ranks import Ranks
from neuron_po.distributed.signals import StopRequest, handling
from neuron_po.exporting.shipping import complete_packaging
from neuron_po.files import home, read_json, require_writable
from neuron_po.job import Job
from neuron_po.learner.device import Device, open_device
from neuron_po.learner.graphs import Graphs
from neuron_po.learner.learner import Learner
from neuron_po.learner.own_loss import PlainLoss, import_loss, on_first_rank
from neuron_po.planning import summary
from neuron_po.reports import terminal
from neuron_po.reports.trackers import tracking
from neuron_po.rewards import Reward, open_reward
from neuron_po.rewards.functions import Bridge
from neuron_po.runs import checkpoints
from neuron_po.runs.folder import RUN, RunFolder
from neuron_po.runs.history import History
from neuron_po.runs.inputs import require_inputs_outside
from neuron_po.runs.s3.mirror import writable
from neuron_po.runs.starting import find_start
from neuron_po.runs.view import INSIGHTS, JOB, TRAINER_STATE
from neuron_po.training.callbacks import Listener
from neuron_po.training.identity import Run, check_run
from neuron_po.training.loading import load_learner
from neuron_po.training.loop import Loop, OnLog, timing
from neuron_po.training.on_policy import OnPolicySteps
from neuron_po.training.outputs import Outputs, write_job
from neuron_po.training.reference import MovingReference
from neuron_po.training.steps import Steps
from neuron_po.training.user_functions import RecordedLoss, require_same_loss, require_same_reward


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
    reward_bridge: Bridge | None = None,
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
        job = start.job
        if ranks.is_main and job.loss.function and own_loss is None:
            own_loss = import_loss(job.loss.function)
        shared_loss = on_first_rank(own_loss, ranks) if job.loss.function else None
        with timing(checking, "load"):
            run = check_run(start, folder, ranks, train_dataset, eval_dataset)
        if run.previous and shared_loss:
            require_same_loss(run, shared_loss, ranks)
        if run.previous and run.previous.finished:
            if job.reward:
                require_same_reward(run, stack.enter_context(_reward_of(run, ranks, reward_bridge)), ranks)
            _complete_packaging(run, ranks)
            return _result(run, ranks)
        # With only functions, a mistake in one is met before any model loads.
        has_only_functions = job.reward and all(source.is_function for source in job.reward)
        reward = stack.enter_context(_reward_of(run, ranks, reward_bridge)) if has_only_functions else None

        graphs = device.graphs if device else Graphs(run.model.setup, ranks, require_cache)
        outputs = _announce(run, graphs)
        checkpoint = checkpoints.restore(folder, run.model.model_spec, ranks) if run.previous else None
        history = checkpoint.history if checkpoint else History()
        history.spend("load", checking.seconds["load"])
        device = device or stack.enter_context(open_device(graphs))
        loggers = []
        if ranks.is_main:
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
        loss = RecordedLoss(shared_loss, folder.path) if shared_loss else None
        if job.reward:
            reward = reward or stack.enter_context(_reward_of(run, ranks, reward_bridge, learner))
            if run.previous:
                require_same_reward(run, reward, ranks)
            steps: Steps = OnPolicySteps(run.schedule, learner, reward, outputs, moving, loss)
        else:
            steps = Steps(run.schedule, learner, reference, moving, loss)

        loop = Loop(steps, outputs, history, checkpoint.best if checkpoint else None, stop, loggers, listener)
        adapter = loop.run(until)
        if ranks.is_main:
            outputs.finish(run.record, history, adapter, loop.done)
        graphs.settle()
        return _result(run, ranks)


def _claim_folder(job: Job, ranks: Ranks, stack: ExitStack) -> RunFolder:
    """The first rank locks the folder."""
    folder = RunFolder(job.output_dir)
    if ranks.is_main:
        folder = stack.enter_context(writable(job.output_dir))
        require_inputs_outside(job, folder, job.output_dir)
    if ranks.is_local_main:
        require_writable(home(), "NEURON_PO_HOME")
    return folder


def _reward_of(
    run: Run, ranks: Ranks, bridge: Bridge | None, policy: Learner | None = None
) -> AbstractContextManager[Reward]:
    prompts = run.schedule.examples
    columns = {name for number in range(len(prompts.rows)) for name in prompts.record(number)}
    return open_reward(run.given.reward or [], ranks, bridge=bridge, columns=columns, policy=policy)


def _announce(run: Run, graphs: Graphs) -> Outputs:
    """Say what will be trained, and meet now whatever could fail at the end."""
    setup, weights, ranks = run.model.setup, run.model.weights, graphs.ranks
    graphs.require_writable()
    data = summary.describe_data(setup, run.schedule) if ranks.is_local_main else {}
    outputs = Outputs(setup, run.given, run.folder, run.schedule, weights, data)
    if ranks.is_local_main:
        terminal.header(summary.describe_run(setup) | data | {"cache": graphs.state, "will_compile": not graphs.hit})
        summary.warn_before_training(setup, run.schedule, data, weights)
    if ranks.is_main:
        outputs.check(fresh=run.previous is None)
    return outputs


def _complete_packaging(run: Run, ranks: Ranks) -> None:
    """A finished run trains no more, but it writes a package that the job asks for and the folder lacks."""
    console.say(f"The run in {run.given.output_dir} is already finished. To start again, add --overwrite.")
    if not ranks.is_main:
        return
    if not os.path.lexists(run.folder.path / JOB):
        with run.folder.writing() as scratch:
            write_job(run.given, run.model.setup.choice.precision, scratch)
    complete_packaging(run.given, run.folder)


def _result(run: Run, ranks: Ranks) -> dict[str, Any]:
    folder, result = run.folder, None
    if ranks.is_main:
        state, insights, record = (read_json(folder.path / name) for name in (TRAINER_STATE, INSIGHTS, RUN))
        result = {"folder": str(folder.path), "state": state, "insights": insights, "finished": record["finished"]}
    return ranks.share(result) | {"job": run.given.given()}
