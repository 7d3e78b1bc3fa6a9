"""`sweep`: train a job under several settings, and name the best."""

from dataclasses import asdict
from pathlib import Path
from typing import Any

from neuron_po.commands.arguments import held_out_split, require_counts, session
from neuron_po.commands.evaluate import (
    JUDGE_PROMPTS,
    RETAIN_TOLERANCE,
    function_files,
    judge_name,
    named_sets,
    require_tolerance,
    rollout_for,
)
from neuron_po.errors import Refused
from neuron_po.files import digest_files, digest_json
from neuron_po.job import JobLike, Overrides, load_job, overridden_keys
from neuron_po.learner.launch import command_line, launch
from neuron_po.reports.trackers import require_clients
from neuron_po.rewards import python_bridge, reward_sources
from neuron_po.sweeping.grid import Vary, grid_of, trial_jobs


def sweep(
    job: JobLike,
    train_dataset: Any = None,
    eval_dataset: Any = None,
    *,
    vary: Vary,
    halving: bool = True,
    judge: Any = None,
    judge_prompts: int = JUDGE_PROMPTS,
    retain: Any = None,
    retain_tolerance: float = RETAIN_TOLERANCE,
    overrides: Overrides = (),
    require_cache: bool = False,
    overwrite: bool = False,
) -> dict[str, Any]:
    """Train a trial for each combination of the values in `vary`, or resume. Returns what `sweep --json` prints.

    With `halving`, worse trials stop early. `judge` and `retain` are as for `evaluate`, and the rest as for `train`.
    """
    require_counts(judge_prompts=judge_prompts)
    require_tolerance(retain_tolerance)
    loaded, grid = load_job(job, overrides), grid_of(vary)
    if both := sorted(grid.keys() & set(overridden_keys(overrides))):
        raise Refused(f"{both[0]}: is both varied and overridden. Remove one.")
    for trial in trial_jobs(loaded, grid):
        require_clients(trial)
    sources = (loaded.reward or []) if judge is None else reward_sources(judge)
    with session() as scratch:
        from neuron_po.data.saved import source_digest
        from neuron_po.learner.data import DataSource
        from neuron_po.sweeping.search import search

        retained = {name: DataSource.of(one, f"--retain {name}", scratch) for name, one in named_sets(retain).items()}
        choosing: dict[str, Any] = {
            "rollout": rollout_for([loaded], {"temperature": 0.0}).model_dump(mode="json") if sources else None,
            "prompts": judge_prompts,
            "tolerance": retain_tolerance,
        }
        # An on-policy job's own reward is checked by `train`, which lets it be moved or mended.
        judged_by = judge and [judge_name(sources), digest_files(filter(Path.is_file, function_files(sources)))]
        choosing["identity"] = digest_json(
            [choosing, judged_by, [source_digest(one.reader) for one in retained.values()]]
        )
        choosing["retain"] = {name: asdict(source) for name, source in retained.items()}
        choosing |= {"sources": [one.model_dump(mode="json") for one in sources], "bridge": python_bridge(sources)}
        return launch(
            search,
            loaded,
            grid=grid,
            stops_early=halving,
            choosing=choosing,
            fitting={
                "command": command_line(),
                "reward_bridge": python_bridge(loaded.reward),
                "require_cache": require_cache,
            },
            overwrite=overwrite,
            train_dataset=train_dataset,
            eval_dataset=held_out_split(loaded, train_dataset, eval_dataset),
        )
