"""Which trials a sweep has, and where the worse ones stop. None of this needs data or a model."""

import itertools
import json
import math
from collections.abc import Iterable, Mapping
from typing import Any

from neuron_po.errors import Refused
from neuron_po.job import Job, documents, load_job
from neuron_po.job.keys import job_keys

MOST_TRIALS = 256
# Each round keeps a third of the trials, and trains them twice as far.
KEPT_ONE_IN = 3
_SECTIONS = ("train", "loss", "lora", "rollout")
_CHANGE_TOKENS = ("lora.trainable_tokens", "rollout.max_new_tokens", "rollout.stop")
_CHOOSE_A_STEP = {"load_best_model_at_end": "false", "early_stopping_patience": "null"}

Grid = dict[str, list[Any]]
Settings = dict[str, Any]
Vary = str | Mapping[str, Iterable[Any]] | Iterable[str]
"""`KEY=A,B,C`, several of those, or a dict from dotted keys to their values."""


def grid_of(vary: Vary) -> Grid:
    grid: Grid = {}
    for key, values in (
        vary.items() if isinstance(vary, Mapping) else map(_parse, [vary] if isinstance(vary, str) else vary)
    ):
        if isinstance(values, str | Mapping) or not isinstance(values, Iterable):
            raise Refused(f"--vary {key}: needs a list of values (got {values!r}).")
        if key in grid:
            raise Refused(f"--vary {key}: is given twice. List all of its values in one place.")
        grid[key] = documents.plain({"values": list(values)}, f"--vary {key}")["values"]
        if any(value in grid[key][:place] for place, value in enumerate(grid[key])):
            raise Refused(f"--vary {key}: a value is listed twice.")
        if key in job_keys() and (key.partition(".")[0] not in _SECTIONS or key in _CHANGE_TOKENS):
            raise Refused(
                f"--vary {key}: trials share one model, machine and set of tokens, and this key changes one of them. "
                "Run a sweep for each value, and give the winners to `evaluate`."
            )
    if not 2 <= (count := math.prod(map(len, grid.values()))) <= MOST_TRIALS:
        raise Refused(f"--vary: gives {count} trial(s), and a sweep has 2 to {MOST_TRIALS}. Write KEY=A,B,C.")
    return grid


def _parse(word: str) -> tuple[str, Any]:
    key, equals, values = word.partition("=")
    if not equals or not key.strip():
        raise Refused(f"--vary: {word!r} is not KEY=A,B,C, such as train.learning_rate=5e-5,1e-4,2e-4.")
    return key.strip(), documents.parse(f"[{values}]", f"--vary {key}")


def trial_settings(grid: Grid) -> list[Settings]:
    return [dict(zip(grid, values, strict=True)) for values in itertools.product(*grid.values())]


def trial_name(place: int) -> str:
    return f"trial-{place + 1}"


def trial_jobs(job: Job, grid: Grid) -> list[Job]:
    """Every trial is checked before any trains."""
    jobs = [
        load_job(job, settings | {"output_dir": f"{job.output_dir.rstrip('/')}/{trial_name(place)}"})
        for place, settings in enumerate(trial_settings(grid))
    ]
    for trial in jobs:
        for key, off in _CHOOSE_A_STEP.items():
            if getattr(trial.train, key) and trial.train.eval_steps:
                raise Refused(
                    f"train.{key}: chooses on all held-out prompts, and a sweep keeps half of them for the verdict. "
                    f"Add train.{key}={off}."
                )
        if trial.objective.takes != jobs[0].objective.takes:
            raise Refused("--vary loss.type: these losses read the data differently. Run a sweep for each.")
    return jobs


def overrides_of(settings: Settings) -> list[str]:
    return [f"{key}={spelled(value)}" for key, value in settings.items()]


def spelled(value: Any) -> str:
    return value if isinstance(value, str) else json.dumps(value, separators=(",", ":"))


def keys_at_edge(grid: Grid, best: Settings) -> list[str]:
    """Where the best number is the least or the greatest that was tried, a better one may lie beyond. Not so for 0."""
    return [
        key
        for key, values in grid.items()
        if len(values) > 1 and key != "train.seed" and all(type(value) in (int, float) for value in values)
        if best[key] and best[key] in (min(values), max(values))
    ]


def rounds(trials: int, halving: bool) -> list[tuple[int, float]]:
    """For each round: how many trials take part, and the share of its steps that each has taken by its end."""
    counts = [trials]
    while halving and counts[-1] > 1:
        counts.append(math.ceil(counts[-1] / KEPT_ONE_IN))
    return [(count, 0.5 ** (len(counts) - 1 - place)) for place, count in enumerate(counts)]


def cost_in_runs(trials: int, halving: bool) -> float:
    """In one run's steps, unless a leader turns out damaged and the next must go on in its place."""
    plan = rounds(trials, halving)
    return sum(count * (share - before) for (count, share), (_, before) in zip(plan, [(0, 0.0), *plan], strict=False))
