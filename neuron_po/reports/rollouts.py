"""What the report keeps of an on-policy run's sampled answers."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

GROUPS_SHOWN, ANSWERS_SHOWN, CHARACTERS_SHOWN = 3, 4, 1200


def prompt_text(prompt: Any) -> str:
    if isinstance(prompt, str):
        return prompt
    return "\n\n".join(f"{turn.get('role')}: {turn.get('content') or turn.get('tool_calls') or ''}" for turn in prompt)


def note_rollouts(insights: dict[str, Any], step: int, groups: Sequence[Mapping[str, Any]]) -> None:
    """`groups` are a logged step's, as rollouts/step-N.jsonl holds them."""
    shown = {"step": step, "groups": [_shown(group) for group in groups[:GROUPS_SHOWN]]}
    insights["rollouts"] = [*insights.get("rollouts", [])[:1], shown]
    moments = sum(map(_moments, groups), np.array(insights.get("length_and_reward", [0.0] * 4)))
    insights["length_and_reward"] = moments.tolist()


def length_reward_correlation(insights: Mapping[str, Any], least_groups: int) -> float:
    """Within groups, as only a group's differences are trained. 0 where too few groups differ in reward."""
    product, lengths, rewards, groups = insights.get("length_and_reward", [0] * 4)
    return product / (lengths * rewards) ** 0.5 if lengths and groups >= least_groups else 0.0


def _scored(group: Mapping[str, Any]) -> list[int]:
    return [place for place, score in enumerate(group["scores"]) if score is not None]


def _moments(group: Mapping[str, Any]) -> np.ndarray:
    values = np.array([[len(group["token_ids"][place]), group["scores"][place]] for place in _scored(group)], float)
    if len(values) < 2 or not np.ptp(values[:, 1]):
        return np.zeros(4)
    lengths, rewards = (values - values.mean(0)).T
    return np.array([lengths @ rewards, lengths @ lengths, rewards @ rewards, 1])


def _shown(group: Mapping[str, Any]) -> dict[str, Any]:
    """The best answer, the worst, and an even spread between."""
    order = sorted(_scored(group), key=lambda place: -group["scores"][place])
    places = [order[round(at)] for at in np.linspace(0, len(order) - 1, min(len(order), ANSWERS_SHOWN))]
    return {
        "prompt": prompt_text(group["prompt"])[-CHARACTERS_SHOWN:],
        "titles": [
            f"Reward {group['scores'][place]:.3g}" + ", cut off" * (group["finish_reasons"][place] == "length")
            for place in places
        ],
        "answers": [group["responses"][place][:CHARACTERS_SHOWN] for place in places],
    }
