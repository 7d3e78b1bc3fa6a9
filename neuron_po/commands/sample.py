"""`sample`: greedy answers before and after tuning."""

from collections.abc import Iterable, Mapping
from typing import TYPE_CHECKING, Any

from neuron_po import console
from neuron_po.commands.arguments import Row, session
from neuron_po.errors import Refused
from neuron_po.job import Overrides
from neuron_po.learner.launch import launch_on
from neuron_po.learner.locations import RunLike, is_run

if TYPE_CHECKING:
    from neuron_po.distributed.ranks import Ranks
    from neuron_po.learner.open import Model

Prompt = str | list[dict[str, Any]]
OWN_PROMPTS = 3


def sample(
    run: RunLike, prompts: Prompt | Iterable[Prompt] = (), *, overrides: Overrides = (), max_new_tokens: int = 64
) -> list[Row]:
    """Each prompt's greedy answer `before` and `after` tuning. Default: a few of the run's own prompts.

    A prompt is a text, or a list of chat turns.
    """
    listed = _listed(prompts)
    with session():
        from neuron_po.data.prompts import prompt_ids
        from neuron_po.learner.open import open_model
        from neuron_po.learner.sampling import require_writer, rollout_of

        if not is_run(run):
            raise Refused(f"{run} is not a run's folder, nor a checkpoint inside one.")
        model = open_model(run, overrides)
        require_writer(model.job)
        rollout = rollout_of(model.job, {"n": 1, "temperature": 0, "max_new_tokens": max_new_tokens})
        ids = [prompt_ids(model.job, model.renderer, prompt) for prompt in listed] or _own_prompts(model)
        if not ids or not all(ids):
            raise Refused("There is no prompt to answer. Give one.")
        shown = listed or [model.renderer.tokenizer.decode(one, skip_special_tokens=True) for one in ids]
        console.say(f"Sampling from {model}.")
        texts = launch_on(model, _sample_on_ranks, prompts=ids, rollout=rollout.model_dump())
    return [
        {"prompt": prompt, "before": before, "after": after}
        for prompt, before, after in zip(shown, texts["before"], texts["after"], strict=True)
    ]


def _sample_on_ranks(model: "Model", ranks: "Ranks", prompts: list[list[int]], rollout: Row) -> dict[str, Any]:
    from neuron_po.job.on_policy import Rollout
    from neuron_po.learner.device import open_device
    from neuron_po.learner.graphs import Graphs
    from neuron_po.learner.learner import Learner

    with open_device(Graphs(model.setup, ranks)) as device:
        learner, seeds = Learner.on(model, device), [0] * len(prompts)
        states = {"before": learner.engine.load(model.start), "after": learner.state}
        return {
            when: [one.text for one in learner.complete(prompts, seeds, Rollout(**rollout), state)]
            for when, state in states.items()
        }


def _own_prompts(model: "Model") -> list[list[int]]:
    """Held-out ones first."""
    from neuron_po.runs.examples import examples_of

    if model.run is None:
        raise Refused(f"{model.place} holds no prompts of its own. Give some.")
    examples = examples_of(model.run)
    prompts = [
        examples[number].prompt.tolist() for number in (*examples.eval[:OWN_PROMPTS], *examples.train[:OWN_PROMPTS])
    ]
    return [prompt for prompt in prompts if prompt][:OWN_PROMPTS]


def _listed(prompts: Any) -> list[Prompt]:
    if isinstance(prompts, str | Mapping) or not isinstance(prompts, Iterable | None):
        prompts = [prompts]
    listed = [] if prompts is None else list(prompts)
    if listed and all(isinstance(turn, Mapping) for turn in listed):
        listed = [listed]
    for prompt in listed:
        is_chat = isinstance(prompt, Iterable) and all(isinstance(turn, Mapping) for turn in prompt)
        if not (isinstance(prompt, str) or is_chat):
            raise Refused(f"prompts: each is a text or a list of chat turns, not {prompt!r:.60}.")
    return [prompt if isinstance(prompt, str) else [dict(turn) for turn in prompt] for prompt in listed]
