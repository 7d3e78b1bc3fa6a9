"""`train`: train, or resume."""

from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

from neuron_po.commands.arguments import TrainResult, held_out_split
from neuron_po.errors import Refused
from neuron_po.job import Job, JobLike, Overrides, load_job
from neuron_po.job.loading import in_the_configs_words
from neuron_po.job.loss import FROM_PYTHON
from neuron_po.learner.launch import command_line, launch
from neuron_po.learner.process import as_guest
from neuron_po.objectives.answers import Answers
from neuron_po.reports.findings import findings
from neuron_po.reports.trackers import require_clients
from neuron_po.rewards import python_bridge, require_sources, reward_sources
from neuron_po.runs.folder import ADAPTER, MERGED, REPORT
from neuron_po.runs.view import RunView
from neuron_po.storage.bucket import is_url
from neuron_po.training.callbacks import Event, listener_for


def train(
    job: JobLike,
    train_dataset: Any = None,
    eval_dataset: Any = None,
    *,
    overrides: Overrides = (),
    require_cache: bool = False,
    overwrite: bool = False,
    on_log: Callable[[dict[str, float]], None] | None = None,
    loss: Callable[[Answers], Any] | None = None,
    callbacks: Iterable[Callable[[Event], object]] = (),
    reward: Any = None,
) -> TrainResult:
    """Train, or resume. Data is a Dataset, a DatasetDict, a DataFrame or a list of dicts.

    `on_log` is called with each log entry, and each of `callbacks` with each `Event`. `loss` is a loss of your own,
    and `reward` whatever the job's key of that name takes, Python functions included.
    """
    overrides = overrides if reward is None else [overrides, {"reward": [dict(one) for one in reward_sources(reward)]}]
    loaded = load_job(job, overrides) if loss is None else _with_own_loss(job, overrides)
    require_clients(loaded)
    arguments: dict[str, Any] = {"require_cache": require_cache, "overwrite": overwrite, "on_log": on_log}
    arguments |= {"command": command_line(), "reward_bridge": python_bridge(loaded.reward)}
    if callbacks:
        arguments["listener"] = listener_for(callbacks)
    with as_guest(), in_the_configs_words(job, overrides):
        require_sources(loaded.reward)
        from neuron_po.training.fit import fit

        if loss is not None:
            from neuron_po.learner.own_loss import plain_loss

            arguments["own_loss"] = plain_loss(loss)
        held_out = held_out_split(loaded, train_dataset, eval_dataset)
        result = launch(fit, loaded, train_dataset=train_dataset, eval_dataset=held_out, **arguments)
    folder = Path(result["folder"])
    run = RunView(folder.name, load_job(result["job"]), result["state"], result["insights"])
    return TrainResult(
        output_dir=folder,
        steps=run.state["global_step"],
        metrics=run.latest(),
        log_history=run.state["log_history"],
        findings=findings(run),
        adapter=folder / ADAPTER if (folder / ADAPTER).is_dir() else None,
        merged=folder / MERGED if (folder / MERGED).is_dir() else None,
        report=folder / REPORT,
        finished=result["finished"],
        url=loaded.output_dir if is_url(loaded.output_dir) else None,
    )


def _with_own_loss(job: JobLike, overrides: Overrides) -> Job:
    own = {"loss.function": FROM_PYTHON}
    try:
        loaded = load_job(job, overrides)
    except Refused:
        # Some keys, such as a reference for `sft`, have an effect only with a loss of one's own.
        return load_job(job, [overrides, own])
    if loaded.loss.function not in (None, FROM_PYTHON):
        raise Refused(f"loss.function: the job names {loaded.loss.function}, and `loss=` gives another. Remove one.")
    return load_job(loaded, own)
