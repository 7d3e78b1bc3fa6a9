"""What the report keeps of an on-policy run's sampled answers."""

from collections.abc import Mapping, Sequence
from statistics import fmean
from typing import Any

GROUPS_SHOWN, ANSWERS_SHOWN, CHARACTERS_SHOWN = 3, 4, 1200
_NO_MOMENTS = (0.0, 0.0, 0.0, 0.0)


def prompt_text(prompt: Any) -> str:
    if isinstance(prompt, str):
        return prompt
    return "\n\n".join(f"{turn.get('role')}: {turn.get('content') or turn.get('tool_calls') or ''}" for turn in prompt)


def note_rollouts(insights: dict[str, Any], step: int, groups: Sequence[Mapping[str, Any]]) -> None:
    """`groups` are a logged step's, as rollouts/step-N.jsonl holds them."""
    shown = {"step": step, "groups": [_shown(group) for group in groups[:GROUPS_SHOWN]]}
    insights["rollouts"] = [*insights.get("rollouts", [])[:1], shown]
    moments = [insights.get("length_and_reward", _NO_MOMENTS), *map(_moments, groups)]
    insights["length_and_reward"] = [sum(column) for column in zip(*moments, strict=True)]


def length_reward_correlation(insights: Mapping[str, Any], least_groups: int) -> float:
    """Within groups, as only a group's differences are trained. 0 where too few groups differ in reward."""
    product, lengths, rewards, groups = insights.get("length_and_reward", _NO_MOMENTS)
    return product / (lengths * rewards) ** 0.5 if lengths and groups >= least_groups else 0.0


def _scored(group: Mapping[str, Any]) -> list[int]:
    return [place for place, score in enumerate(group["scores"]) if score is not None]


def _moments(group: Mapping[str, Any]) -> Sequence[float]:
    """About the group's means: the sums of length x reward, of length^2 and of reward^2. And 1, to count it."""
    answers = [(len(group["token_ids"][place]), group["scores"][place]) for place in _scored(group)]
    if len({reward for _, reward in answers}) < 2:
        return _NO_MOMENTS
    mean_length, mean_reward = map(fmean, zip(*answers, strict=True))
    centred = [(length - mean_length, reward - mean_reward) for length, reward in answers]
    return [sum(x * y for x, y in centred), sum(x * x for x, _ in centred), sum(y * y for _, y in centred), 1.0]


def _shown(group: Mapping[str, Any]) -> dict[str, Any]:
    """The best answer, the worst, and an even spread between."""
    order = sorted(_scored(group), key=lambda place: -group["scores"][place])
    count = min(len(order), ANSWERS_SHOWN)
    places = [order[at * (len(order) - 1) // max(count - 1, 1)] for at in range(count)]
    return {
        "prompt": prompt_text(group["prompt"])[-CHARACTERS_SHOWN:],
        "titles": [
            f"Reward {group['scores'][place]:.3g}" + ", cut off" * (group["finish_reasons"][place] == "length")
            for place in places
        ],
        "answers": [group["responses"][place][:CHARACTERS_SHOWN] for place in places],
    }
