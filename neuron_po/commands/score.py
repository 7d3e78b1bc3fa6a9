"""`score`: each record's log-probabilities or rewards."""

import json
import os
from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING, Any, overload

from neuron_po import console
from neuron_po.commands.arguments import Row, local_output, session
from neuron_po.errors import Refused
from neuron_po.files import output_file
from neuron_po.job import Job, JobLike, Overrides, load_job, overridden_keys
from neuron_po.learner.launch import launch_on
from neuron_po.learner.locations import PathLike, RunLike
from neuron_po.runs.folder import RUN
from neuron_po.runs.inputs import require_safe_output
from neuron_po.runs.view import JOB

if TYPE_CHECKING:
    from neuron_po.distributed.ranks import Ranks
    from neuron_po.learner.open import Model

Sort = str | None

_TRAINING_ONLY = ("train.", "loss.", "reference.", "packaging")


@overload
def score(
    job: JobLike | RunLike, train_dataset: Any = None, *, output: PathLike, sort: Sort = None, overrides: Overrides = ()
) -> dict[str, Any]: ...
@overload
def score(
    job: JobLike | RunLike,
    train_dataset: Any = None,
    *,
    output: None = None,
    sort: Sort = None,
    overrides: Overrides = (),
) -> list[Row]: ...
def score(
    job: Any, train_dataset: Any = None, *, output: PathLike | None = None, sort: Sort = None, overrides: Overrides = ()
) -> dict[str, Any] | list[Row]:
    """Score each record under a run's or a checkpoint's adapter or, given a job, under the model that it starts from.

    Returns the records' scores or, if they are written to `output`, a summary that names what was scored.
    `sort="margin"` adds each record's margin and puts the lowest first: those are the likeliest to be mislabelled.
    """
    if sort not in (None, "margin"):
        raise Refused(f"--sort: the only order besides the data's own is `margin` (got {sort!r}).")
    target = None if output is None else local_output(output)
    with session() as scratch:
        from neuron_po.learner.data import DataSource
        from neuron_po.learner.open import open_model
        from neuron_po.learner.scoring import require_finite

        model = open_model(job, overrides)
        _check(model, overrides)
        if (
            data := model.job.dataset.model_dump(mode="json")["train"] if train_dataset is None else train_dataset
        ) is None:
            raise Refused("dataset.train: is required")
        source = DataSource.of(data, "dataset.train", scratch)
        if target:
            jobs = [model.job, source.as_data_of(model.job), *_without_overrides(model, job)]
            require_safe_output(target, jobs)
        names = "the data given from Python" if source.snapshot else _names(source.given)
        console.say(f"Scoring {names} under {model}{'' if model.run else ', before any training by this job'}.")
        rows = launch_on(model, _score_on_ranks, source=asdict(source), by_margin=bool(sort))["rows"]
    if target and os.environ.get("RANK", "0") == "0":
        with output_file(target) as file:
            file.writelines(json.dumps(row) + "\n" for row in rows)
    require_finite(rows, target)
    if target is None:
        return rows
    counts = {key: sum(key in row for row in rows) for key in ("dropped", "truncated")}
    scored = {"model": model.job.model, "adapter": model.place or model.job.adapter, "data": names}
    return {"output": str(target), "rows": len(rows), "step": model.run.step if model.run else 0} | counts | scored


def _score_on_ranks(model: "Model", ranks: "Ranks", source: dict[str, Any], by_margin: bool) -> dict[str, Any]:
    from neuron_po.learner.data import DataSource
    from neuron_po.learner.device import open_device
    from neuron_po.learner.graphs import Graphs
    from neuron_po.learner.learner import Learner
    from neuron_po.learner.minibatch import Minibatch
    from neuron_po.learner.scoring import score_records, sorted_by_margin

    examples = model.read(DataSource(**source))
    model.require_trained_head()
    if by_margin and (model.run is None or model.job.loss.function or model.job.objective.needs_reward):
        raise Refused("--sort: margins are those of a run's own loss, so give a run of dpo, kto, sft or reward.")
    with open_device(Graphs(model.setup, ranks)) as device:
        learner = Learner.on(model, device)
        lines = score_records(learner.passes, learner.state, examples)
        if by_margin:
            # The reference of training, where a learner's own is the adapter that it opened with.
            if not model.reference:
                learner.reference = learner.passes, learner.engine.load(model.start)
            learner.has_moved = True
            margins = learner.evaluate(Minibatch.of_all(examples)).margins
            lines = sorted_by_margin(lines, examples.rows[examples.train], margins)
        return {"rows": lines}


def _check(model: "Model", overrides: Overrides) -> None:
    job, keys = model.job, overridden_keys(overrides)
    if any(key.startswith("dataset.eval") for key in keys) and job.dataset.eval is not None:
        raise Refused("dataset.eval: score reads only dataset.train. To score other data, write dataset.train=FILE.")
    if model.place:
        return
    if unused := [key for key in keys if key.startswith(_TRAINING_ONLY) and key != "train.seed"]:
        console.warn(f"score trains nothing, so it does not use {', '.join(unused)}.")
    if not job.adapter and (Path(job.output_dir) / RUN).is_file():
        console.say(f"This is the untrained model. To score what the job trained, give its folder: {job.output_dir}")


def _names(sources: Any) -> str:
    listed = sources if isinstance(sources, list) else [sources]
    return ", ".join(source if isinstance(source, str) else source["path"] for source in listed)


def _without_overrides(model: "Model", given: Any) -> list[Job]:
    """What that job reads must not be replaced either."""
    try:
        return [load_job(model.run.folder.path / JOB if model.run else given)]
    except Refused:
        return []
