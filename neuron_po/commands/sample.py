"""`sample`: greedy answers before and after tuning."""

from collections.abc import Iterable, Mapping
from typing import Any

from neuron_po.commands.score import Row
from neuron_po.errors import Refused
from neuron_po.job import Overrides
from neuron_po.learner.locations import RunLike, run_path
from neuron_po.learner.process import as_guest

Prompt = str | list[dict[str, Any]]


def sample(
    run: RunLike, prompts: Prompt | Iterable[Prompt] = (), *, overrides: Overrides = (), max_new_tokens: int = 64
) -> list[Row]:
    """Each prompt's greedy answer `before` and `after` tuning. Default: a few of the run's own prompts.

    A prompt is a text, or a list of chat turns.
    """
    if not isinstance(max_new_tokens, int) or max_new_tokens < 1:
        raise Refused(f"max_new_tokens: needs a whole number of at least 1 (got {max_new_tokens!r}).")
    path, listed = run_path(run), _listed(prompts)
    with as_guest():
        from neuron_po.generation.before_after import sample as answer

        return answer(path, listed, overrides, max_new_tokens)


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
