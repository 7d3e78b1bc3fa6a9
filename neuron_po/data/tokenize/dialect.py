"""How a template wants a turn spelled. Found by trying each spelling, so no template is known by name."""

import json
import re
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, Literal

from neuron_po.data.formats.parts import Call
from neuron_po.data.formats.turns import ASSISTANT, REASONING_KEYS, Turn

Message = dict[str, Any]
PROBE_WORD = "PROBED"
_ARGUMENTS = {"key": PROBE_WORD}
_REASONING_TAG = re.compile(r"</?([\w:]*think\w*)>")


@dataclass(frozen=True)
class Dialect:
    takes_parts: bool = False
    """A text goes in a list of parts, as templates of vision models want it."""
    no_text: str | None = ""
    """The content of a turn that has only calls."""
    arguments: Literal["object", "string", "either"] = "object"
    writes_calls: bool = True
    reasoning_key: str | None = None
    reasoning_tag: str | None = None
    """What the template knows reasoning by inside a text, such as `think`."""

    def message(self, turn: Turn) -> Message:
        text = turn.text if self.reasoning_key else self.own_text(turn)
        content = [{"type": "text", "text": text}] if self.takes_parts else text
        message = {**turn.keys, "role": turn.role, "content": content}
        if turn.reasoning and (self.reasoning_key or not self.reasoning_tag):
            message[self.reasoning_key or turn.reasoning_key] = turn.reasoning
        if turn.calls:
            message["tool_calls"] = [self._call(call) for call in turn.calls]
            if not text and self.no_text is None:
                message["content"] = None
        return message

    def own_text(self, turn: Turn) -> str:
        """With its reasoning written into it, where the template has a tag for that."""
        tag = self.reasoning_tag
        return f"<{tag}>\n{turn.reasoning}\n</{tag}>\n\n{turn.text}" if turn.reasoning and tag else turn.text

    def with_reasoning(self, turn: Turn) -> Turn:
        """Where the template has no place for a scored turn's reasoning, it opens the text, in the usual tags."""
        if not (turn.reasoning and turn.trained) or self.reasoning_key or self.reasoning_tag:
            return turn
        return replace(turn, text=replace(self, reasoning_tag="think").own_text(turn), reasoning="")

    def _call(self, call: Call) -> Message:
        arguments = call.arguments
        if call.written is not None and self.arguments != "object":
            arguments = call.written
        elif self.arguments == "string":
            arguments = json.dumps(arguments, ensure_ascii=False, default=str)
        identity = {} if call.id is None else {"id": call.id}
        return {**identity, "type": "function", "function": {"name": call.name, "arguments": arguments}}


def find_dialect(answered: Callable[[Dialect, Turn], str], template: str) -> Dialect:
    """`answered` renders a question with that answer, and gives "" where the template refuses it."""
    tag = _REASONING_TAG.search(template)
    dialect, answer = Dialect(reasoning_tag=tag and tag[1]), Turn(ASSISTANT, PROBE_WORD)
    from_parts = answered(replace(dialect, takes_parts=True), answer)
    if PROBE_WORD not in answered(dialect, answer) and PROBE_WORD in from_parts and repr(PROBE_WORD) not in from_parts:
        dialect = replace(dialect, takes_parts=True)
    dialect = _for_calls(answered, dialect)
    # Some templates show reasoning only before a call.
    for calls in ([], [probe_call()]):
        thought = Turn(ASSISTANT, "" if calls else "A", reasoning=PROBE_WORD.lower(), calls=calls)
        for key in REASONING_KEYS:
            if thought.reasoning in answered(keyed := replace(dialect, reasoning_key=key), thought):
                return keyed
    return dialect


def probe_call() -> Call:
    # Some templates insist on an id of nine characters.
    return Call("name", _ARGUMENTS, json.dumps(_ARGUMENTS), "abcdefghi")


def _for_calls(answered: Callable[[Dialect, Turn], str], dialect: Dialect) -> Dialect:
    turn = Turn(ASSISTANT, "", calls=[probe_call()])
    for no_text in ("", None):
        by_object = replace(dialect, no_text=no_text)
        by_string = replace(by_object, arguments="string")
        from_object, from_string = answered(by_object, turn), answered(by_string, turn)
        if PROBE_WORD in from_object and from_object == from_string:
            return replace(by_object, arguments="either")
        if PROBE_WORD in from_string and (PROBE_WORD not in from_object or repr(_ARGUMENTS) in from_object):
            return by_string
        if PROBE_WORD in from_object:
            return by_object
    return replace(dialect, writes_calls=False)
