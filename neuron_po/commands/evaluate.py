"""`evaluate`: whether a run made the model better."""

import math
import os
from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

from neuron_po import console
from neuron_po.commands.arguments import local_output, require_counts, session
from neuron_po.errors import Refused
from neuron_po.files import output_file
from neuron_po.job import Job, Overrides, overridden_keys
from neuron_po.job.on_policy import PYTHON_PREFIX, RewardSource, Rollout
from neuron_po.learner.locations import PathLike, RunLike, is_run, location
from neuron_po.reports.differences import differing_settings, distinct_names
from neuron_po.rewards import reward_sources
from neuron_po.rewards.consent import was_asked_for
from neuron_po.runs.folder import RUN
from neuron_po.runs.inputs import require_safe_output
from neuron_po.sweeping.grid import trial_name

if TYPE_CHECKING:
    from neuron_po.evaluation.runs import EvaluatedRun

JUDGE_PROMPTS = 200
# In nats per token, which is 5% more perplexity.
RETAIN_TOLERANCE = 0.05
GATES = ("better", "not-worse")


def evaluate(
    run: RunLike,
    *others: RunLike,
    data: Any = None,
    against: RunLike | None = None,
    retain: Any = None,
    retain_tolerance: float = RETAIN_TOLERANCE,
    fail_unless: str | None = None,
    by: str | None = None,
    judge: Any = None,
    judge_prompts: int = JUDGE_PROMPTS,
    temperature: float = 0.0,
    max_new_tokens: int | None = None,
    seed: int = 0,
    batch_size: int | None = None,
    output: PathLike | None = None,
    overrides: Overrides = (),
) -> dict[str, Any]:
    """Measure runs, checkpoints or adapters, and compare them. Returns what `evaluate --json` prints.

    `data` and `retain` are each one set, or a dict from names to sources or to data in memory. `judge` is any reward;
    it scores answers that are drawn with the next five arguments. The result's `gate` answers `fail_unless`.
    """
    require_counts(judge_prompts=judge_prompts)
    require_counts(0, seed=seed)
    require_tolerance(retain_tolerance)
    if fail_unless not in (None, *GATES):
        raise Refused(f"--fail-unless: needs {' or '.join(GATES)} (got {fail_unless!r}).")
    if keys := [key for key in overridden_keys(overrides) if key in ("dataset.train", "dataset.eval")]:
        raise Refused(f"{keys[0]}: `evaluate` takes its data as --data NAME=SOURCE.")
    places = [location(one) for one in ([*run, *others] if isinstance(run, list | tuple) else [run, *others])]
    baseline = None if against is None else _add_baseline(places, location(against, "--against"))
    with session("evaluate") as scratch:
        from neuron_po.evaluation.entries import entries_for, parts_of, retained_entries, tasks_for
        from neuron_po.evaluation.gate import gate
        from neuron_po.evaluation.judge import Judging
        from neuron_po.evaluation.results import SetResult, results
        from neuron_po.evaluation.sets import DataSet, default_set
        from neuron_po.evaluation.tasks import run_tasks
        from neuron_po.learner.data import DataSource
        from neuron_po.reports.evaluation_page import render

        runs = [_open(name, place, overrides) for name, place in zip(distinct_names(places), places, strict=True)]
        jobs = [one.model.job for one in runs]
        sets, retained = (
            [DataSet(name, DataSource.of(one, f"{flag} {name}", scratch)) for name, one in named_sets(given).items()]
            for flag, given in (("--data", data), ("--retain", retain))
        )
        sets = sets or [default_set(runs, scratch)]
        sources, judging = _own_reward(jobs) if judge is None else reward_sources(judge), None
        if sources:
            drawn = {"temperature": temperature, "max_new_tokens": max_new_tokens, "slots": batch_size}
            judging = Judging(rollout_for(jobs, drawn), seed, judge_prompts)
        elif temperature or max_new_tokens or seed or batch_size or judge_prompts != JUDGE_PROMPTS:
            console.warn("there is no --judge, so nothing is sampled, and the options for that are not used.")
        if output is not None:
            read = [one.source.as_data_of(jobs[0]) for one in sets + retained if one.source]
            require_safe_output(local_output(output), jobs + read, function_files(sources))

        # All that can be refused is read before a model is loaded.
        by_set = [entries_for(runs, one, judging) for one in sets]
        by_retained = [retained_entries(runs, one) for one in retained]
        parts = [parts_of(entries, by) for entries in by_set]
        if by and (lacking := [one.name for one, found in zip(sets, parts, strict=True) if not found["by"]]):
            if len(lacking) == len(sets):
                raise Refused(f"--by: no record has a column {by!r}.")
            console.warn(f"--by: {', '.join(lacking)} has no column {by!r}.")
        store = run_tasks(tasks_for([entry for entries in by_set + by_retained for entry in entries]), sources, scratch)

        measured = [SetResult(entries, store, own) for entries, own in zip(by_set, parts, strict=True)]
        result = results(measured, [SetResult(one, store) for one in by_retained], retain_tolerance, baseline)
        known_jobs = [one.model.job if one.model.run else None for one in runs]
        result |= {"settings": differing_settings(known_jobs), "by": by, "judge": judge_name(sources)}
        result["gate"] = fail_unless and gate(result, fail_unless)
        for warning in result["warnings"]:
            console.warn(warning)
        if output is not None:
            with output_file(local_output(output)) as file:
                file.write(render(result))
    return result | {"page": output and str(local_output(output))}


def _add_baseline(places: list[str], baseline: str) -> int:
    """Returns its place among the runs. It may be one of them, as where they come from a glob."""
    if baseline not in places or len(places) == 1:
        places.append(baseline)
        return len(places) - 1
    return places.index(baseline)


def _open(name: str, place: str, overrides: Overrides) -> "EvaluatedRun":
    from neuron_po.evaluation.runs import EvaluatedRun
    from neuron_po.learner.open import open_model
    from neuron_po.sweeping.state import FOLDER, STATE

    if not is_run(place):
        raise Refused(f"{place} is not a folder. Name a run, a checkpoint or an adapter.")
    if Path(place, FOLDER, STATE).is_file() and not Path(place, RUN).is_file():
        raise Refused(f"{place} holds a sweep. Name its trials, such as {Path(place, trial_name(0))}.")
    model = open_model(place, overrides)
    model.require_trained_head()
    return EvaluatedRun(name, model)


def _own_reward(jobs: list[Job]) -> list[RewardSource]:
    """An on-policy run is judged by the reward that it was trained on."""
    rewards = [job.reward for job in jobs if job.reward]
    if any(reward != rewards[0] for reward in rewards):
        raise Refused("The runs were trained on different rewards. Name the one to compare them by: --judge REWARD.")
    if rewards and any(str(one.source).startswith(PYTHON_PREFIX) for one in rewards[0]):
        raise Refused("The run's reward was a Python function, which a run does not store. Pass it as `judge`.")
    for one in rewards[0] if rewards else ():
        if one.is_function and not was_asked_for(str(one.source)):
            raise Refused(
                f"The run's reward is code that you have not run here as it is now: {one.source}. To run it, name the "
                "reward with --judge."
            )
    if rewards:
        console.say(f"Judging by the reward that the run's job names: {judge_name(rewards[0])}")
    return rewards[0] if rewards else []


def rollout_for(jobs: list[Job], given: Mapping[str, Any]) -> Rollout:
    """The same for all runs: one answer, within the limits of the first run that has its own."""
    from neuron_po.learner.sampling import rollout_of

    return rollout_of(next((job for job in jobs if job.rollout), jobs[0]), {**given, "n": 1})


def judge_name(sources: list[RewardSource]) -> str | None:
    return " + ".join(getattr(one.source, "__name__", str(one.source)) for one in sources) or None


def function_files(sources: list[RewardSource]) -> list[Path]:
    return [Path(one.source.rpartition(":")[0]) for one in sources if one.is_function and isinstance(one.source, str)]


def require_tolerance(tolerance: Any) -> None:
    if not isinstance(tolerance, int | float) or not 0 <= tolerance < math.inf:
        raise Refused(f"--retain-tolerance: needs a number of at least 0 (got {tolerance!r}).")


def named_sets(data: Any) -> Mapping[str, Any]:
    if data is None or (isinstance(data, Mapping) and "path" not in data):
        return data or {}
    return {set_name(data) if isinstance(data, str | os.PathLike) else "data": data}


def set_name(source: PathLike) -> str:
    return Path(source).name.partition(".")[0] or "data"
