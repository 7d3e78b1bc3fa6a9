"""`evaluate`: whether a run made the model better."""

import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from neuron_po.commands.arguments import (
    READING_KEYS,
    Row,
    checked_sampling,
    launch_alone,
    local_output,
    overrides_columns,
    read_rows,
    require_counts,
    session,
)
from neuron_po.commands.rank import open_reward_run, rank_into
from neuron_po.errors import Refused
from neuron_po.files import output_file
from neuron_po.job import Overrides, overridden_keys
from neuron_po.job.overrides import assignments, flatten
from neuron_po.learner.locations import PathLike, RunLike, location, run_path
from neuron_po.reports.differences import distinct_names
from neuron_po.runs.inputs import require_safe_output


def evaluate(
    run: RunLike,
    *others: RunLike,
    data: Any = None,
    by: str | None = None,
    judge: RunLike | None = None,
    judge_prompts: int = 200,
    temperature: float = 0.0,
    max_new_tokens: int = 256,
    seed: int = 0,
    batch_size: int = 32,
    output: PathLike | None = None,
    overrides: Overrides = (),
) -> dict[str, Any]:
    """Measure runs or checkpoints, and compare them in pairs. Returns what `evaluate --json` prints.

    `data` is a dict from names to sources or to data in memory, or one set. Default: the first run's held-out data.
    `judge` is a reward run; it scores answers that are drawn with the next five arguments. `output` is a page to write.
    """
    require_counts(judge_prompts=judge_prompts, batch_size=batch_size)
    given_runs = [*run, *others] if isinstance(run, list | tuple) else [run, *others]
    paths = [run_path(one) for one in given_runs]
    if keys := [key for key in overridden_keys(overrides) if key in ("dataset.train", "dataset.eval")]:
        raise Refused(f"{keys[0]}: `evaluate` takes its data as --data NAME=SOURCE.")
    with session("evaluate") as scratch:
        from neuron_po.evaluation.judge import Judging
        from neuron_po.evaluation.results import evaluate as measure
        from neuron_po.evaluation.sets import DataSet, EvaluatedRun, default_set
        from neuron_po.learner.data import DataSource
        from neuron_po.reports.evaluation import render
        from neuron_po.runs.stored import open_run

        sampling = checked_sampling(max_new_tokens, temperature, 1.0, seed)
        reward_run = None if judge is None else open_reward_run(judge, _for_the_judge(overrides))
        entrants = [
            EvaluatedRun(name, open_run(path, overrides, READING_KEYS), overrides_columns(overrides))
            for name, path in zip(distinct_names(paths), paths, strict=True)
        ]
        sets = [DataSet(name, DataSource.of(one, f"--data {name}", scratch)) for name, one in _named_sets(data).items()]
        sets = sets or [default_set(entrants, scratch)]
        if output is not None:
            jobs = [entrant.job for entrant in entrants] + ([reward_run.job] if reward_run else [])
            require_safe_output(local_output(output), [*jobs, *(one.given.as_data_of(jobs[0]) for one in sets)])

        def rewards(rows: list[Row]) -> list[list[float | None]]:
            assert reward_run is not None
            ranked = rank_into(
                reward_run, DataSource.of(rows, "--judge", scratch), {}, scratch / "judged.jsonl", overwrite=True
            )
            return [row["scores"] for row in read_rows(Path(ranked["output"]))]

        judging = Judging(rewards, sampling, judge_prompts, batch_size) if reward_run else None
        result = measure(entrants, sets, by, judging, launch_alone) | {"by": by, "judge": judge and location(judge)}
        if output is not None:
            with output_file(local_output(output)) as file:
                file.write(render(result))
    return result | {"page": output and str(local_output(output))}


def _named_sets(data: Any) -> Mapping[str, Any]:
    if data is None or (isinstance(data, Mapping) and "path" not in data):
        return data or {}
    return {set_name(data) if isinstance(data, str | os.PathLike) else "data": data}


def set_name(source: PathLike) -> str:
    return Path(source).name.partition(".")[0] or "data"


def _for_the_judge(overrides: Overrides) -> dict[str, Any]:
    """Where it runs and how much room it has. The rest describes the evaluated runs and their data."""
    own = ("model", "dataset.")
    shared = {key: value for key, value in flatten(dict(assignments(overrides))) if not key.startswith(own)}
    # Rewards are matched to prompts by their order, so no row may be skipped.
    return shared | {"dataset.on_error": "refuse"}
