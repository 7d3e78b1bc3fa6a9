"""`sample`: greedy answers before and after tuning."""

from pathlib import Path
from typing import Any

from neuron_po import console
from neuron_po.data.cutting import LengthLimits
from neuron_po.data.examples import load_examples
from neuron_po.data.prompts import prompt_ids
from neuron_po.errors import Refused
from neuron_po.generation.sampling import answer
from neuron_po.job import Overrides
from neuron_po.learner.data import asking_as_trained
from neuron_po.learner.trained import Tuned, on_host
from neuron_po.model.weights.adapter import start_values
from neuron_po.runs.s3.fetching import local_inputs
from neuron_po.runs.stored import StoredRun, open_run

DEFAULT_PROMPTS = 3

Prompt = str | list[dict[str, Any]]
"""A text, or a conversation's turns."""


def sample(path: Path, prompts: list[Prompt], overrides: Overrides, max_new_tokens: int) -> list[dict[str, Any]]:
    run = open_run(path, overrides, honoured=["dataset"])
    if run.job.objective.is_reward_model:
        raise Refused("A reward model writes no text. Use `neuron-po score`.")
    tuned = on_host(run)
    if prompts:
        renderer = asking_as_trained(tuned.renderer, run)
        ids = [prompt_ids(tuned.job, renderer, prompt) for prompt in prompts]
    else:
        ids = _own_prompts(run, tuned)
        prompts = [tuned.renderer.tokenizer.decode(one, skip_special_tokens=True) for one in ids]
    if not ids or not all(ids):
        raise Refused("There is no prompt to answer. Give one.")
    console.say(f"Sampling from {run}.")
    start = start_values(tuned.model_spec, tuned.weights, run.job.train.seed)
    before, after = (
        answer(tuned.model_spec, tuned.renderer, tuned.weights, adapter, tuned.precision, ids, max_new_tokens)
        for adapter in (start, tuned.adapter)
    )
    return [
        {"prompt": prompt, "before": old, "after": new} for prompt, old, new in zip(prompts, before, after, strict=True)
    ]


def _own_prompts(run: StoredRun, tuned: Tuned) -> list[list[int]]:
    """Held-out ones first."""
    if tuned.job.dataset.train is None:
        raise Refused("This run's data came from Python, so there are no prompts to take. Give some.")
    job = local_inputs(tuned.job, template=False)
    limits = LengthLimits.of(
        job, run.record.kept.row, tuned.model_spec.longest_sequence, tuned.model_spec.packing_mode.rows
    )
    examples = load_examples(job, tuned.renderer, limits)
    first = (*examples.eval[:DEFAULT_PROMPTS], *examples.train[:DEFAULT_PROMPTS])
    prompts = [examples[number].prompt.tolist() for number in first]
    return [prompt for prompt in prompts if prompt][:DEFAULT_PROMPTS]
