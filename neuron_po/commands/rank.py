"""`rank`: a reward's score for each of a record's answers."""

from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING, Any

from neuron_po import console
from neuron_po.commands.arguments import (
    FOR_TRAINING,
    READING_KEYS,
    launch_alone,
    overrides_columns,
    read_rows,
    rows_file,
    session,
)
from neuron_po.errors import Refused
from neuron_po.job import Overrides
from neuron_po.learner.locations import PathLike, RunLike, run_path

if TYPE_CHECKING:
    from neuron_po.learner.data import DataSource
    from neuron_po.runs.stored import StoredRun


def rank(
    reward_run: RunLike,
    source: Any,
    *,
    output: PathLike | None = None,
    overwrite: bool = False,
    overrides: Overrides = (),
) -> Any:
    """Add a reward model's `scores` to rows of `prompt` and `responses`. The result trains as it is.

    Returns the rows or, if they are written to `output`, a summary.
    """
    with session("rank") as scratch:
        from neuron_po.generation.resumable import is_unfinished
        from neuron_po.learner.data import DataSource

        stored = open_reward_run(reward_run, overrides)
        given = DataSource.of(source, f"SOURCE, {FOR_TRAINING}", scratch)
        columns = stored.job.dataset.columns if overrides_columns(overrides) else given.fitting_columns(stored.job)
        target = rows_file(output, scratch, [stored.job, given.as_data_of(stored.job)])
        if isinstance(given.sources, str) and is_unfinished(Path(given.sources)):
            console.warn(f"{given.sources} is not finished. Once it is, the same command ranks the rest.")
        summary = rank_into(stored, given, columns, target, overwrite)
        return read_rows(target) if output is None else summary


def open_reward_run(run: RunLike, overrides: Overrides) -> "StoredRun":
    from neuron_po.runs.stored import open_run

    stored = open_run(run_path(run), overrides, READING_KEYS)
    if not stored.job.objective.is_reward_model:
        raise Refused(f"{stored.path} is a {stored.job.type} run, and this needs a reward model: a job of type reward.")
    return stored


def rank_into(run: "StoredRun", given: "DataSource", columns: Any, target: Path, overwrite: bool) -> dict[str, Any]:
    arguments = {"source": asdict(given), "columns": columns, "output": str(target), "overwrite": overwrite}
    from neuron_po.learner import ranking

    return launch_alone(ranking.rank, run.job, run=str(run.path), **arguments)
