"""`train`: train, or resume."""

import functools
import inspect
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import Any

from neuron_po.commands.arguments import TrainResult, held_out_split
from neuron_po.errors import Refused
from neuron_po.files import digest_json
from neuron_po.job import Job, JobLike, Overrides, load_job
from neuron_po.job.loss import FROM_PYTHON
from neuron_po.learner.launch import command_line, launch
from neuron_po.learner.process import as_guest
from neuron_po.objectives.answers import Answers
from neuron_po.reports.findings import findings
from neuron_po.reports.trackers import require_clients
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
) -> TrainResult:
    """Train, or resume. Data is a Dataset, a DatasetDict, a DataFrame or a list of dicts.

    `on_log` is called with each log entry, and each of `callbacks` with each `Event`. `loss` is a loss of your own.
    """
    loaded = load_job(job, overrides) if loss is None else _with_own_loss(job, overrides)
    require_clients(loaded)
    arguments: dict[str, Any] = {"require_cache": require_cache, "overwrite": overwrite, "on_log": on_log}
    arguments["command"] = command_line()
    if callbacks:
        arguments["listener"] = listener_for(callbacks)
    with as_guest():
        from neuron_po.training.fit import fit

        if loss is not None:
            from neuron_po.learner.own_loss import plain_loss

            arguments |= {"own_loss": plain_loss(loss), "loss_source": _source_digest(loss)}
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


def _source_digest(loss: Callable[..., Any]) -> str:
    """Of the function's own code, and the floats and strings that it is given or reads from outside."""
    if isinstance(loss, functools.partial):
        given = {str(place): value for place, value in enumerate(loss.args)} | loss.keywords
        return digest_json([_source_digest(loss.func), _constants(given, int, float, str)])
    owner = loss.__self__ if inspect.ismethod(loss) else loss
    function = loss if inspect.isroutine(loss) else getattr(loss, "forward", type(loss).__call__)
    try:
        closed = inspect.getclosurevars(function)
    except TypeError:
        return digest_json(getattr(loss, "__qualname__", type(loss).__qualname__))
    # A whole number out there is as likely to be a counter as a setting.
    values = {**closed.globals, **closed.nonlocals, **getattr(owner, "__dict__", {})}
    return digest_json([_code_of(function), _constants(values, float, str)])


def _code_of(function: Any) -> Any:
    try:
        return inspect.getsource(function)
    except OSError:
        # It was typed at a prompt, or piped in.
        code = function.__code__
        return [code.co_code.hex(), code.co_names, [one for one in code.co_consts if not inspect.iscode(one)]]


def _constants(values: Mapping[str, Any], *kinds: type) -> dict[str, Any]:
    return {name: value for name, value in values.items() if isinstance(value, kinds)}
