"""`score`: each record's log-probabilities or rewards."""

import json
import os
from pathlib import Path
from typing import Any, overload

from neuron_po import console
from neuron_po.commands.arguments import PathLike, RunLike, is_run, location, require_data, run_path
from neuron_po.distributed.mesh import is_a_rank
from neuron_po.errors import Refused, RunFailed
from neuron_po.files import output_file
from neuron_po.job import Job, JobLike, Overrides, load_job, overridden_keys
from neuron_po.learner.launch import launch
from neuron_po.learner.process import as_guest
from neuron_po.runs.inputs import require_safe_output

Row = dict[str, Any]

_SCORING_KEYS = ("dataset", "shape", "packing", "context")
_TRAINING_ONLY = ("train.", "loss.", "reference.", "packaging")
_ROWS_NAMED = 20


@overload
def score(
    job: JobLike | RunLike, train_dataset: Any = None, *, output: PathLike, overrides: Overrides = ()
) -> dict[str, Any]: ...
@overload
def score(
    job: JobLike | RunLike, train_dataset: Any = None, *, output: None = None, overrides: Overrides = ()
) -> list[Row]: ...
def score(
    job: Any, train_dataset: Any = None, *, output: PathLike | None = None, overrides: Overrides = ()
) -> dict[str, Any] | list[Row]:
    """Score each row under a run's or a checkpoint's adapter or, given a job, under the model that it starts from.

    Returns the rows or, if they are written to `output`, a summary that names what was scored.
    """
    if output is not None and "://" in str(output):
        raise Refused(f"--output: {output} is a URL. Name a file, and copy it there.")
    target = None if output is None else Path(location(output, "--output"))
    run = run_path(job) if is_run(job) else None
    loaded, stored = _job_to_score(job, run, overrides)
    require_data(loaded, train_dataset)
    with as_guest():
        if target:
            given = [Path(train_dataset)] if isinstance(train_dataset, str | os.PathLike) else []
            require_safe_output(target, [loaded, stored], given)
        from neuron_po.learner import scoring

        result = launch(scoring.score, loaded, run=run and str(run), train_dataset=train_dataset)
    rows = result.pop("lines")
    if target and (not is_a_rank() or os.environ["RANK"] == "0"):
        with output_file(target) as file:
            file.writelines(json.dumps(row) + "\n" for row in rows)
    if broken := [row["row"] for row in rows if None in row.get("logps", row.get("rewards", ()))]:
        raise RunFailed(
            f"The scores of {len(broken)} row(s) are not finite: {', '.join(map(str, broken[:_ROWS_NAMED]))}. "
            + f"They are null in {target}. " * bool(target)
            + "Check the model's and the adapter's weights, or set precision=float32."
        )
    if target is None:
        return rows
    counts = {key: sum(key in row for row in rows) for key in ("dropped", "truncated")}
    adapter = {"adapter": location(job)} if run else {}
    return {"output": str(target), "rows": len(rows)} | counts | result | adapter


def _job_to_score(job: JobLike, run: Path | None, overrides: Overrides) -> tuple[Job, Job]:
    """With the overrides, and without."""
    if run:
        with as_guest():
            from neuron_po.runs.stored import open_run

            loaded = open_run(run, overrides, _SCORING_KEYS).job
            stored = open_run(run).job if overrides else loaded
    else:
        loaded = load_job(job, overrides)
        stored = (_without_overrides(job) if overrides else None) or loaded
        unused = [key for key in overridden_keys(overrides) if key.startswith(_TRAINING_ONLY) and key != "train.seed"]
        if unused:
            console.warn(f"score trains nothing, so it does not use {', '.join(unused)}.")
    if any(key.startswith("dataset.eval") for key in overridden_keys(overrides)) and loaded.dataset.eval is not None:
        raise Refused("dataset.eval: score reads only dataset.train. To score other data, write dataset.train=FILE.")
    return loaded, stored


def _without_overrides(job: JobLike) -> Job | None:
    try:
        return load_job(job)
    except Refused:
        return None
