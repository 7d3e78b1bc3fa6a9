"""What to tell a user of a column that has no role. Only a role that suits it is named, as a hint gets followed."""

from collections.abc import Collection
from typing import Any

from neuron_po.data.formats.notes import DECIDES, MARKS_TRAINING, name_words
from neuron_po.data.formats.turns import looks_like_turns
from neuron_po.data.formats.values import decoded

_ANSWERS = {
    *("reasoning", "thinking", "thought", "thoughts", "cot", "rationale", "explanation", "solution", "critique"),
    *("answer", "response", "output", "completion", "chosen", "rejected", "feedback"),
}
_MEDIA = {"image", "images", "audio", "audios", "video", "videos"}


def column_remedy(name: str, value: Any, roles: Collection[str], has_prompt: bool) -> str:
    """`roles` are those that the row's other columns played."""
    words = set(name_words(name))
    if words & _MEDIA:
        return "Only text is trained"
    if words & DECIDES and "winner" in roles:
        return f"Another column decides. If this one should, set dataset.columns: {{winner: {name}}}"
    if words & {*DECIDES, "preference", "swapped"}:
        return "If it says which answer is better, put the answers in that order, or see dataset.winners"
    if words & {"weight", "weights"} and not isinstance(value, list):
        return f"If it is the example's weight in the loss, set dataset.columns: {{weight: {name}}}"
    if words & MARKS_TRAINING:
        return "If it marks what is not to be trained, remove those rows, or give those turns `weight: 0`"
    if words & {"label", "labels", "margin"}:
        return "This objective reads no such value: kto reads a label, and a reward model a margin"
    if words == {"rejected"}:
        return "If it is the worse answer, an objective that takes pairs, such as dpo, can learn from it"
    if words & _ANSWERS:
        return "If the model should write it, put it in the answer's text, or in its turn as `reasoning_content`"
    if words & {"tools", "functions"}:
        return f"If it lists the tools, set dataset.columns: {{tools: {name}}}"
    if "system" in words:
        return f"If it is the system prompt, set dataset.columns: {{system: {name}}}"
    if words == {"text"}:  # Often the prompt and the answer, written out.
        return "Other columns hold the answer. If the model should read this too, put it in the prompt"
    return _as_part_of_the_prompt(name, value, roles, has_prompt)


def _as_part_of_the_prompt(name: str, value: Any, roles: Collection[str], has_prompt: bool) -> str:
    if "text" in roles:
        return f"If it is the question that the text answers, set dataset.columns: {{prompt: {name}, response: text}}"
    if not has_prompt:
        return f"If it is the prompt, set dataset.columns: {{prompt: {name}}}"
    if looks_like_turns(decoded(value)):
        return f"If these turns come before the prompt, set dataset.columns: {{history: {name}}}"
    path = f"{name}.KEY" if isinstance(value, dict) else name
    return f"If the model should read it, set dataset.columns: {{context: {path}}} or {{system: {path}}}"
