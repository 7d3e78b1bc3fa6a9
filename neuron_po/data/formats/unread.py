"""The columns that played no role. One that would change the training is refused, with the setting that reads it."""

import re
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from itertools import chain
from typing import Any

from neuron_po.data.formats import marks, meanings, winners
from neuron_po.data.formats.columns import NAMES, Columns
from neuron_po.data.formats.notes import ONLY_TEXT
from neuron_po.data.formats.records import Record
from neuron_po.data.formats.turns import SYSTEM_ROLES, USER, looks_like_turns
from neuron_po.data.formats.values import decoded, flag_of, number_of, word_of
from neuron_po.data.sources.raw import column_key
from neuron_po.objectives.base import Takes

_SWAPS = {"swap", "swapped", "flip", "flipped", "reverse", "reversed", "inverted", "tie", "tied"}
_FIRST = re.compile(r"chosen|first|left|((model|response|answer|option|output)[_ ]?)?a")
_NOT_FIRST = re.compile(r"rejected|(model|response|answer|option|output)[_ ]?[b2]|tie( \(bothbad\))?|both[_ ]bad")
_SHORT_VERDICT = re.compile(r"-?\d(\.0)?|[b-d]|true|false|second|right|draw|equal|neither|both")
_POINTS_TO_A_TEXT = re.compile(r":\s*$|\b(following|below|above|attached|provided)\b|\bthis\W*$")
_RATIONALES = ("rationale", "analysis")
SHORT_QUESTION_WORDS, LONG_TEXT_WORDS, QUOTED_WORDS = 20, 50, 4


@dataclass
class _Review:
    """Each check gives the problem with a place, or None."""

    columns: Columns
    record: Record
    takes: Takes
    has_prompt: bool

    @cached_property
    def texts(self) -> list[str]:
        """All that is trained on, or read before it."""
        record = self.record
        if record.is_plain:
            return [record.prompt + answer.content for answer in record.answers]
        return [text for turn in record.turns for text in (turn.text, turn.reasoning) if text]

    def is_copy(self, value: Any) -> bool:
        found = [text.strip() for text in meanings.texts_in(decoded(value))]
        return bool(found) and all(any(text in known for known in self.texts) for text in found)

    def to_read(self, role: str, name: str) -> str:
        if taken := self.columns.used.get(role) or self.columns.mapping.get(role):
            return f"merge it into {taken!r}, which has that role"
        return f"set {self.columns.setting({role: name})}"

    def is_off(self, role: str) -> bool:
        return self.columns.mapping.get(role, "") is None

    def mask(self, name: str, value: Any) -> str | None:
        value = decoded(value)
        turns = [] if self.record.is_plain else self.record.prompt + self.record.answers[0].content
        are_flags = isinstance(value, list) and all(isinstance(item, int) and item in (0, 1) for item in value)
        fits = are_flags and len(self.record.answers) == 1 and bool(marks.masked_turns(turns, len(value)))
        if not meanings.is_mask(name, value) and not (fits and not all(value) and not meanings.is_remark(name)):
            return None
        if not fits and (flag_of(value) is None or meanings.says(name, meanings.SOME_TURNS)):
            return "looks like a mask, and only whole turns can be left untrained. Give those `weight: 0`"
        if role := meanings.flag_role(name):
            problem = None if self.is_off(role) else f"To follow it, {self.to_read(role, name)}"
        else:
            problem = f"If 1 means trained, {self.to_read('train', name)}\nIf it means untrained, "
            problem += self.to_read("skip", name)
        return problem and f"seems to mark what is not to be trained. {problem}"

    def weight(self, name: str, value: Any) -> str | None:
        if not meanings.is_weight(name, value) or "weight" in self.columns.mapping:
            return None
        if number_of(value) is None:
            return "looks like weights. An example has one weight, and each turn is trained in full or not at all"
        return f"looks like the example's weight in the loss. If it is, {self.to_read('weight', name)}"

    def bad_answer(self, name: str, value: Any) -> str | None:
        is_vote = meanings.ends_in(name, {*meanings.VOTES, "reward"}) and flag_of(value) is False
        if not self.takes.every_turn or not is_vote or "train" in self.columns.mapping:
            return None
        return f"marks the answer as bad, and sft imitates it. To leave such records out, {self.to_read('train', name)}"

    def winner(self, name: str, value: Any) -> str | None:
        columns, answers, word = self.columns, self.record.answers, word_of(value)
        if len(answers) < 2 or columns.mapping.keys() & {"winner", "scores", "ranks"} or isinstance(value, list | dict):
            return None
        if meanings.ends_in(name, _SWAPS):
            disagrees = flag_of(value) is True
        elif "rejected" in columns.used and meanings.says(name, {"chosen", "rejected"}):
            is_verdict = meanings.says(name, meanings.DECIDES) and meanings.is_verdict(name)
            disagrees = is_verdict and flag_of(value) is meanings.says(name, {"rejected"})
        elif meanings.is_verdict(name):
            disagrees = self._names_another(name, value)
        else:
            is_verdict = bool(_NOT_FIRST.fullmatch(word)) and not meanings.says(name, meanings.ANSWERS)
            disagrees = is_verdict and "rejected" in columns.used and not meanings.is_remark(name)
        if not disagrees:
            return None
        names = [column_key(answer.column) for answer in answers]
        if "responses" in columns.used:
            names = [f"{columns.used['responses']}.{answer.place}" for answer in answers]
        problem = "seems to say which answer is better, and may disagree with the order that was read. If it decides"
        return f"{problem}, set\n{winners.settings(columns, name, names)}"

    def _names_another(self, name: str, value: Any) -> bool:
        """Whether a verdict may be for another answer than the best."""
        columns, word = self.columns, word_of(value)
        best = min(self.record.answers, key=lambda answer: answer.rank)
        if "responses" in columns.used:
            places = [answer.place for answer in self.record.answers if answer.rank == best.rank]
            return number_of(value) not in (None, *places)
        if "rejected" not in columns.used:
            meant = winners.meaning(value, columns, winners.answer_columns(columns))
            is_tied = len({answer.rank for answer in self.record.answers}) == 1
            return meant not in (None, column_key(best.column)) and not is_tied
        # The rejected answer's text, or the name of the model that wrote it.
        sides = [key for key, item in columns.values.items() if item == value and isinstance(value, str)]
        if any("rejected" in key for key in sides) and not any("chosen" in key for key in sides):
            return True
        is_first = _FIRST.fullmatch(word) or column_key(word) == columns.used.get("chosen")
        if is_first or (meanings.ends_in(name, {"label"}) and flag_of(value)):
            return False
        is_rejected = column_key(word) == columns.used["rejected"]
        return bool(is_rejected or _NOT_FIRST.fullmatch(word) or _SHORT_VERDICT.fullmatch(word))

    def reasoning(self, name: str, value: Any) -> str | None:
        is_one = len(self.record.answers) == 1
        is_rationale = self.takes.every_turn and column_key(name) in _RATIONALES and meanings.holds_prose(value)
        if not (meanings.is_reasoning(name, value) or is_rationale) or self.is_copy(value):
            return None
        role = "rejected_reasoning" if meanings.says(name, {"rejected"}) and not is_one else "reasoning"
        if role in self.columns.mapping:
            return None
        whose = "the answer" if is_one or role != "reasoning" or isinstance(value, list) else "the first answer"
        return f"looks like reasoning. If the model should write it before {whose}, {self.to_read(role, name)}"

    def tools(self, name: str, value: Any) -> str | None:
        items = decoded(value)
        first = items[0] if isinstance(items, list) and items else items
        function = (first.get("function") or first) if isinstance(first, dict) else None
        if not isinstance(function, dict) or "name" not in function or self.is_copy(function["name"]):
            return None
        if "arguments" in function:
            return "looks like a tool call. Give the answer as a turn, with this under its `tool_calls`"
        is_free = "tools" not in self.columns.used and not self.is_off("tools")
        if is_free and function.keys() & {"parameters", "input_schema"}:
            return f"looks like the tools that the model may call. If it is, {self.to_read('tools', name)}"
        return None

    def history(self, name: str, value: Any) -> str | None:
        turns, mapping = decoded(value), self.columns.mapping
        if not isinstance(turns, list) or not looks_like_turns(turns) or self.is_off("history"):
            return None
        if column_key(name) in chain(*NAMES["messages"]) and mapping.keys() & {"messages", "response"}:
            return None  # The job chose another reading.
        said = [text for turn in turns for text in meanings.texts_in(turn) if meanings.holds_prose(text)]
        is_version = any(map(self.is_copy, said)) or meanings.says(name, meanings.ANSWERS) or meanings.is_remark(name)
        if is_version and (self.has_prompt or not said):
            return None
        role = "history" if self.has_prompt else "prompt"
        return f"holds turns. If they come before the answer, {self.to_read(role, name)}"

    def prompt(self, name: str, value: Any) -> str | None:
        columns, is_text = self.columns, "text" in self.columns.used
        if not isinstance(value, str | list) or looks_like_turns(decoded(value)):
            return None
        is_named = meanings.is_passage(name, value)
        if not self.has_prompt:
            is_free = "prompt" not in columns.mapping and not is_text and not meanings.says(name, meanings.ANSWERS)
            is_question = meanings.holds_prose(value) or word_of(value).endswith("?")
            is_likely = is_named or (is_free and is_question and not meanings.is_note(name))
            if not is_likely or self.is_copy(value):
                return None
            roles = {"prompt": name} | ({"response": columns.used["text"]} if is_text else {})
            return f"looks like the prompt. If it is, set {columns.setting(roles, without=('text',))}"
        if meanings.is_prefill(name) and isinstance(value, str) and not self.is_copy(value):
            return "looks like the answer's opening. Give the prompt as turns, and end it in an assistant's turn"
        return self._part_of_the_prompt(name, value) if is_named else None

    def unnamed_passage(self, name: str, value: Any) -> str | None:
        return self._part_of_the_prompt(name, value) if self.has_prompt and self._is_asked_about(name, value) else None

    def _part_of_the_prompt(self, name: str, value: Any) -> str | None:
        if self.is_copy(value):
            return None
        columns = self.columns
        has_system = not self.record.is_plain and self.record.prompt[0].role in SYSTEM_ROLES
        is_system = meanings.is_system_prompt(name, value)
        role = "system" if is_system and not has_system else "context"
        is_replaced = column_key(name) in chain(*NAMES["prompt"][:2]) and "prompt" in columns.mapping
        if is_replaced or self.is_off("system" if is_system else role):
            return None
        return f"looks like a part of the prompt. If the model should read it, {self.to_read(role, name)}"

    def _is_asked_about(self, name: str, value: Any) -> bool:
        """Whether the question points to a text, as in "Summarize the report", or the answer draws on it."""
        if not isinstance(value, str) or meanings.is_note(name) or meanings.says(name, meanings.ANSWERS):
            return False
        question, words = self.question, value.lower().split()
        if not meanings.holds_prose(value) or len(question.split()) > SHORT_QUESTION_WORDS:
            return False
        if any(re.search(rf"\b(the|this|these) {word}\b", question) for word in meanings.name_words(name)[-1:]):
            return True
        holds_the_example = len(question.split()) > 1 and question in value.lower()
        if meanings.is_version(name) or holds_the_example or len(value) <= len(question):
            return False
        if "\n" not in question and _POINTS_TO_A_TEXT.search(question):
            return True
        first = self.record.answers[0].content
        answer = (first if isinstance(first, str) else first[-1].text).lower().split()
        is_source = len(words) >= LONG_TEXT_WORDS or not _runs(words).isdisjoint(_runs(answer))
        return is_source and len(words) > len(answer)

    @cached_property
    def question(self) -> str:
        prompt = self.record.prompt
        texts = [prompt] if self.record.is_plain else [turn.text for turn in prompt if turn.role == USER]
        return "".join(texts[-1:]).strip().lower()

    def advice(self, name: str, value: Any) -> str:
        """For what only its user can tell the meaning of."""
        is_known = meanings.is_remark(name) or meanings.says(name, meanings.ANSWERS | meanings.VOTES)
        if is_known or self.columns.notes.ignores(name):
            return ""
        if not isinstance(value, str) or not meanings.holds_prose(value) or not self.has_prompt:
            return ""
        if meanings.name_words(name) == ("text",) or meanings.is_reasoning(name, value) or self.is_copy(value):
            return ""
        return f"If the model should read it, {self.to_read('context', name)}"


def _runs(words: list[str]) -> set[tuple[str, ...]]:
    bare = [word.strip(".,;:!?") for word in words]
    return {tuple(bare[start : start + QUOTED_WORDS]) for start in range(len(bare) - QUOTED_WORDS + 1)}


Check = Callable[[_Review, str, Any], str | None]
_PROMPT_CHECKS: tuple[Check, ...] = (_Review.tools, _Review.history, _Review.prompt)
_ANSWER_CHECKS: tuple[Check, ...] = (
    *(_Review.mask, _Review.weight, _Review.bad_answer, _Review.winner, _Review.reasoning),
    _Review.unnamed_passage,
)


def review(columns: Columns, record: Record, takes: Takes, has_prompt: bool) -> None:
    """`record` has all of its answers. `has_prompt`: more than the words that they open with."""
    if unread := list(columns.unread()):
        one = _Review(columns, record, takes, has_prompt)
        _refuse_reversed_scores(columns)
        _refuse(one, (*_PROMPT_CHECKS, *_ANSWER_CHECKS))
        for name, value in unread:
            columns.notes.leave_out(name, one.advice(name, value))


def review_prompt(columns: Columns, record: Record, has_prompt: bool) -> None:
    """Any column that is no part of the prompt may be a reward's ground truth."""
    _refuse(_Review(columns, record, Takes(), has_prompt), _PROMPT_CHECKS)


def _refuse(one: _Review, checks: tuple[Check, ...]) -> None:
    columns = one.columns
    for name, value in () if columns.data.literal else columns.spare_values():
        if meanings.is_media(name, value):
            columns.notes.refuse(name, ONLY_TEXT, can_skip=True)
        elif problem := next(filter(None, (check(one, name, value) for check in checks)), None):
            columns.notes.refuse(name, problem)


def _refuse_reversed_scores(columns: Columns) -> None:
    """Numbers beside a pair by which the rejected answer is the better."""
    for key, given in columns.values.items() if "rejected" in columns.used else ():
        if key in columns.consumed:
            continue
        value = decoded(given)
        if key == "margin":
            chosen, rejected = number_of(value), number_of(0)
        elif key == "scores" and isinstance(value, list) and len(value) == 2:
            chosen, rejected = map(number_of, value)
        elif "rejected" in key and meanings.says(key, {"score", "rating", "reward", "rank"}):
            chosen, rejected = number_of(columns.get(key.replace("rejected", "chosen"))), number_of(value)
        else:
            continue
        sign = -1 if meanings.says(key, {"rank"}) else 1
        if chosen is not None and rejected is not None and sign * rejected > sign * chosen:
            problem = "says that the rejected answer is the better. If it is, swap the answers"
            columns.notes.refuse(columns.origin(key).column, problem, can_skip=True)
