"""`estimate`: the hours and dollars that a job would take on each instance."""

import math
from collections.abc import Mapping
from numbers import Real
from typing import Any

from neuron_po.commands.arguments import held_out_split
from neuron_po.errors import Refused
from neuron_po.job import Job, JobLike, Overrides, load_job
from neuron_po.job.schema import MAX_BATCH_TOKENS
from neuron_po.learner.locations import RunLike, run_path
from neuron_po.learner.process import as_guest
from neuron_po.planning.spent import Spent
from neuron_po.runs.folder import run_folder_of
from neuron_po.runs.s3.fetching import local_inputs
from neuron_po.runs.view import RunView
from neuron_po.sweeping.grid import Vary, cost_in_runs, grid_of, rounds, trial_jobs

MOST_EXAMPLES = 10**9


def estimate(
    job: JobLike,
    train_dataset: Any = None,
    eval_dataset: Any = None,
    *,
    overrides: Overrides = (),
    examples: int | None = None,
    prompt_tokens: int | None = None,
    answer_tokens: int | None = None,
    eval_examples: int | None = None,
    price: Mapping[str, float] | float | None = None,
    calibrate: RunLike | None = None,
    vary: Vary = (),
    halving: bool = True,
) -> dict[str, Any]:
    """The hours and dollars on each instance, as `estimate --json` prints them.

    It reads the data, or else takes its sizes: `examples`, `prompt_tokens` and `answer_tokens`. `price` is in dollars
    an hour, by instance. `calibrate` is a run whose rate takes the place of the published ones. With `vary`
    and `halving`, as for `sweep`, it prices that sweep.
    """
    loaded = load_job(job, overrides)
    if not (vary or halving):
        raise Refused("--no-halving: is for a sweep. Add --vary, or remove it.")
    trials = trial_jobs(loaded, grid_of(vary)) if vary else [loaded]
    loaded = max(trials, key=_length)
    by_sizes = any(size is not None for size in (examples, prompt_tokens, answer_tokens, eval_examples))
    if by_sizes and (train_dataset is not None or eval_dataset is not None):
        raise Refused("Give the data or its sizes, not both.")
    if not by_sizes and loaded.dataset.train is None and train_dataset is None:
        raise Refused("dataset.train: is required, or else --examples, --prompt-tokens and --answer-tokens.")
    sizes = _sizes(examples, prompt_tokens, answer_tokens, eval_examples) if by_sizes else None
    prices = {} if price is None else price
    for dollars in prices.values() if isinstance(prices, Mapping) else [prices]:
        if not isinstance(dollars, int | float) or not 0 <= dollars < math.inf:
            raise Refused(f"--price: {dollars!r} is not a number of dollars an hour.")
    measured = None if calibrate is None else _measured(calibrate)
    keeps_shape = "shape" in loaded.model_fields_set or bool(loaded.context or loaded.scored_tokens)
    local = local_inputs(loaded, weights=False, data=not by_sizes, template=not by_sizes)
    with as_guest():
        from neuron_po.planning import estimate as module

        held_out = held_out_split(loaded, train_dataset, eval_dataset)
        source = module.Sizes(*sizes) if sizes else (train_dataset, held_out)
        sweep = None
        if vary:
            turns = sum(count for count, _ in rounds(len(trials), halving))
            sweep = module.Sweep(len(trials), cost_in_runs(len(trials), halving), turns)
        result = module.estimate(local, source, prices, measured, keeps_shape, sweep)
    if len(set(map(_length, trials))) > 1:
        result["notes"].append("The trials differ in length, and each is counted as the longest.")
    return result


def _length(job: Job) -> tuple[float, ...]:
    """Orders trials by their work."""
    train, answers = job.train, job.sampling.n if job.reward else 1
    return (train.max_steps or 0) * train.batch_size * answers, train.num_train_epochs * answers


def _sizes(examples: Any, prompt: Any, answer: Any, held_out: Any) -> tuple[int, int, int, int | None]:
    for flag, size, least, most in (
        ("--examples", examples, 1, MOST_EXAMPLES),
        ("--prompt-tokens", prompt, 0, MAX_BATCH_TOKENS),
        ("--answer-tokens", answer, 1, MAX_BATCH_TOKENS),
        ("--eval-examples", held_out or 0, 0, MOST_EXAMPLES),
    ):
        if size is None:
            raise Refused(f"{flag}: is missing. Sizes need --examples, --prompt-tokens and --answer-tokens.")
        if not isinstance(size, Real) or not least <= float(size) <= most:
            raise Refused(f"{flag}: must be from {least} to {most:,}, not {size!r}.")
    return round(examples), round(prompt), round(answer), held_out and round(held_out)


def _measured(run: RunLike) -> Spent:
    folder = run_folder_of(run_path(run))
    view = RunView.read(folder)
    if (spent := Spent.of(view.insights, view.state)) is None:
        raise Refused(f"--calibrate: {folder} has taken no step, or did not count its work. Time a new short run.")
    return spent
