"""A prompt and its answers, all strings or all turns, and how whole conversations are split into them."""

from dataclasses import dataclass, field, replace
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
    """Its position among the record's answers."""
    rank: int = 0
    """0 for the best; equal for ties."""
    score: float | None = None
    finished: bool = True
    """False for one that generation cut off, which gets no stop token."""
    token_ids: list[int] | None = None
    """As they were sampled, stop token included."""


@dataclass(slots=True)
class RawExample:
    """A prompt and answers as a record gives them: any may be a string or turns, and an answer a whole chat."""

    prompt: Content | None
    answers: list[Answer]
    is_ranking: bool = False
    is_sampled: bool = False
    """A model wrote the answers after this prompt, so each is only text, whatever it looks like."""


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
    prefill: str = ""
    """The words that every answer opens with because the prompt gave them. They are not scored."""

    @property
    def is_plain(self) -> bool:
        return isinstance(self.prompt, str)

    @property
    def turns(self) -> list[Turn]:
        return [] if self.is_plain else [*self.prompt, *(turn for answer in self.answers for turn in answer.content)]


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


def is_whole_chat(answer: Answer) -> bool:
    return isinstance(answer.content, list) and bool(answer.content) and answer.content[0].role not in (ASSISTANT, TOOL)


def as_chat(content: Content | None, role: str, column: str) -> list[Turn]:
    return [Turn(role, content, column)] if isinstance(content, str) else content or []


def _repeats(chat: list[Turn], asked: list[Turn]) -> bool:
    """An answer that opens with another speaker is a whole chat, which may hold the prompt already."""
    if chat[0].role in (ASSISTANT, TOOL) or not asked:
        return False
    said = {(turn.role, turn.text.strip()) for turn in chat}
    if all((turn.role, turn.text.strip()) in said for turn in asked):
        return True
    if asked[-1].role == USER:
        raise BadRecord(
            "the answer is a whole chat that does not hold the record's prompt; remove one of them", asked[-1].column
        )
    return False


def note_dropped_copies(copies: list[Turn], kept: list[Turn], notes: Notes) -> None:
    """Turns that a record gives twice are used once. Name whatever only the dropped copy has."""
    if not any(turn.keys or turn.reasoning or turn.calls for turn in copies):
        return
    known = {repr(item) for turn in kept for item in _details(turn)}
    for turn in copies:
        for key, value in _details(turn):
            if repr((key, value)) not in known:
                notes.leave_key(f"{turn.column}.{key}", value, "The record has this turn twice; make both the same")


def _details(turn: Turn) -> list[tuple[str, Any]]:
    calls = [("tool_calls", [call.name, call.arguments]) for call in turn.calls]
    ids = [("tool_calls.id", call.id) for call in turn.calls]
    return [*turn.keys.items(), (turn.reasoning_key, turn.reasoning), *calls, *ids]


def through_last_trained(chat: list[Turn], notes: Notes) -> list[Turn]:
    """What follows the last trained turn changes no score."""
    answers = [place for place, turn in enumerate(chat) if turn.role == ASSISTANT]
    end = 1 + max([place for place in answers if chat[place].trained] or answers, default=0)
    for turn in chat[end:]:
        notes.leave_out(f"{turn.column} (turns after the last trained answer)")
    return chat[:end]


def prompt_length(chats: list[list[Turn]], given: int, every_turn: bool, is_vote: bool) -> int:
    """How many turns are the prompt: those before an assistant turn that every chat reaches by the same turns.

    `given` is how many the record's own prompt has, or 0. A vote covers all that followed the last user turn.
    """
    if not all(chat[-1].role == ASSISTANT for chat in chats):
        raise BadRecord("the last turn must be the assistant's")
    first, shared = chats[0], 0
    while shared < min(map(len, chats)) - 1 and all(chat[shared] == first[shared] for chat in chats[1:]):
        shared += 1
    starts = [place for place in range(1, shared + 1) if all(chat[place].role == ASSISTANT for chat in chats)]
    if every_turn:
        starts = [start for start in starts if start >= given]
        length = next((start for start in starts if first[start].trained), max(starts, default=0))
    elif given in starts and len(chats) == 1:
        length = given
    elif is_vote and (asked := [place for place, turn in enumerate(first) if turn.role == USER]):
        length = min(start for start in starts if start > asked[-1])
    else:
        length = max(starts, default=0)
    if length == 0:
        raise BadRecord("no prompt comes before the answer" if len(chats) == 1 else "the chats share no prompt")
    return length


def continue_prefill(record: Record, notes: Notes, is_sampled: bool) -> None:
    """Where the prompt ends in an assistant's words, make them the opening of each answer."""
    prefill = record.prompt[-1]
    if prefill.role != ASSISTANT or prefill.calls or len(record.prompt) == 1:
        return
    record.prompt.pop()
    firsts = [answer.content[0] for answer in record.answers]
    if not is_sampled and any(turn.text == prefill.text for turn in firsts):  # That answer again, and no opening.
        return
    if prefill.text and any(turn.reasoning for turn in firsts):
        raise BadRecord("has reasoning, which cannot follow the words that the prompt gives it", firsts[0].column)
    note_dropped_copies([replace(prefill, reasoning="")], firsts, notes)
    is_repeated = not is_sampled and all(turn.text.startswith(prefill.text) for turn in firsts)
    opening = "" if is_repeated else prefill.text
    record.prefill = prefill.text
    for answer, turn in zip(record.answers, firsts, strict=True):
        answer.content[0] = replace(turn, text=opening + turn.text, reasoning=prefill.reasoning + turn.reasoning)
