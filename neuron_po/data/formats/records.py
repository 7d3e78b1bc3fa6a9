"""From what a row's columns offer to one prompt and its answers, all strings or all turns."""

from dataclasses import dataclass, field
from typing import Any

from neuron_po.data.formats.notes import Notes
from neuron_po.data.formats.turns import ASSISTANT, SYSTEM_ROLES, TOOL, USER, Content, Turn
from neuron_po.data.sources.raw import BadRecord


@dataclass(slots=True)
class Answer:
    content: Any
    """A string or a list of turns, as the prompt is."""
    column: str
    place: int = 0
    """Its position among the row's answers."""
    rank: int = 0
    """0 for the best; equal for ties."""
    score: float | None = None
    finished: bool = True
    """False for one that generation cut off, which gets no stop token."""


@dataclass(slots=True)
class Record:
    """One example as text."""

    prompt: Any
    answers: list[Answer]
    value: float = 0.0
    """The label, margin or score."""
    weight: float = 1.0
    group: str = ""
    """Its value in the column `dataset.split_by`."""
    template_options: dict[str, Any] = field(default_factory=dict)

    @property
    def is_plain(self) -> bool:
        return isinstance(self.prompt, str)


def whole_chats(
    system: Turn | None, history: list[Turn], asked: list[Turn], answers: list[Answer], notes: Notes
) -> list[list[Turn]]:
    """For each answer, the conversation that it ends."""
    chats = []
    for answer in answers:
        turns = as_chat(answer.content, ASSISTANT, answer.column)
        if not turns:
            raise BadRecord("an answer has no turns", answer.column)
        if _repeats(turns, asked):
            note_dropped_copies(asked, turns, notes)
        else:
            turns = asked + turns
        opening = turns[:1] if turns[0].role in SYSTEM_ROLES else []
        if system and opening and system.text != opening[0].text:
            raise BadRecord("differs from the conversation's own system turn", system.column)
        own_system = opening or ([system] if system else [])
        chats.append(own_system + history + turns[len(opening) :])
    return chats


def as_chat(content: Content | None, role: str, column: str) -> list[Turn]:
    return [Turn(role, content, column)] if isinstance(content, str) else content or []


def _repeats(renderer: list[Turn], asked: list[Turn]) -> bool:
    """An answer that opens with another speaker is a whole chat, which may hold the prompt already."""
    if renderer[0].role in (ASSISTANT, TOOL) or not asked:
        return False
    said = {(turn.role, turn.text.strip()) for turn in renderer}
    if all((turn.role, turn.text.strip()) in said for turn in asked):
        return True
    if asked[-1].role == USER:
        raise BadRecord(
            "the answer is a whole chat that does not hold the row's prompt; remove one of them", asked[-1].column
        )
    return False


def note_dropped_copies(copies: list[Turn], kept: list[Turn], notes: Notes) -> None:
    """Turns that a row gives twice are used once. Name whatever only the dropped copy has."""
    if not any(turn.keys or turn.reasoning or turn.calls for turn in copies):
        return
    known = {repr(item) for turn in kept for item in _details(turn)}
    for turn in copies:
        for key, value in _details(turn):
            if repr((key, value)) not in known:
                notes.leave_value(f"{turn.column}.{key}", value, "The row has this turn twice; make both the same")


def _details(turn: Turn) -> list[tuple[str, Any]]:
    calls = [("tool_calls", [call.name, call.arguments]) for call in turn.calls]
    ids = [("tool_calls.id", call.id) for call in turn.calls]
    return [*turn.keys.items(), (turn.reasoning_key, turn.reasoning), *calls, *ids]


def through_last_trained(renderer: list[Turn], notes: Notes) -> list[Turn]:
    """What follows the last trained turn changes no score."""
    answers = [place for place, turn in enumerate(renderer) if turn.role == ASSISTANT]
    end = 1 + max([place for place in answers if renderer[place].trained] or answers, default=0)
    for turn in renderer[end:]:
        notes.leave_out(f"{turn.column} (turns after the last trained answer)")
    return renderer[:end]


def prompt_length(chats: list[list[Turn]], given: int, every_turn: bool) -> int:
    """How many turns are the prompt: those before an assistant turn that every chat reaches by the same turns.

    `given` is how many the row's own prompt has, or 0.
    """
    if not all(renderer[-1].role == ASSISTANT for renderer in chats):
        raise BadRecord("the last turn must be the assistant's")
    first, shared = chats[0], 0
    while shared < min(map(len, chats)) - 1 and all(renderer[shared] == first[shared] for renderer in chats[1:]):
        shared += 1
    starts = [place for place in range(1, shared + 1) if all(renderer[place].role == ASSISTANT for renderer in chats)]
    if every_turn:
        starts = [start for start in starts if start >= given]
        length = next((start for start in starts if first[start].trained), max(starts, default=0))
    else:
        length = given if given in starts and len(chats) == 1 else max(starts, default=0)
    if length == 0:
        raise BadRecord("no prompt comes before the answer" if len(chats) == 1 else "the chats share no prompt")
    return length
