"""Checks that what a record gave a template is in the text that came out. What is not is noted, or refuses it."""

from collections import Counter
from collections.abc import Iterator
from typing import Any

from neuron_po.data.formats.notes import Notes
from neuron_po.data.formats.turns import ASSISTANT, Turn
from neuron_po.data.sources.raw import BadRecord
from neuron_po.data.tokenize.renderer import Renderer
from neuron_po.data.tokenize.tags import after_reasoning, holds
from neuron_po.errors import Refused


class Coverage:
    """One record's."""

    def __init__(self, renderer: Renderer, notes: Notes) -> None:
        self.renderer, self.notes = renderer, notes

    def loss(self, what: str) -> BadRecord:
        return BadRecord(
            f"the chat template ({self.renderer.name}) would lose this data's {what}. "
            "Set dataset.chat_template to chatml, or to a Jinja file that writes it all"
        )

    def check_text(self, turn: Turn, rendering: str, is_scored: bool = False) -> None:
        """An earlier turn may lose its start, which is reasoning, or its words beside a call, as in generation."""
        if holds(rendering, turn.text):
            return
        rest = after_reasoning(turn.text)
        if turn.role == ASSISTANT and holds(rendering, turn.text.split()[-1] if rest is None else rest):
            self._leave_reasoning(turn, "content", is_scored or rest is None)
        elif turn.role == ASSISTANT and turn.calls:
            remedy = f"The chat template ({self.renderer.name}) leaves it out, in generation too"
            self.notes.leave_out(f"{turn.column}.content (text beside earlier tool calls)", remedy)
        else:
            raise self.loss(f"{turn.role} turn {turn.text!r:.40} in {turn.column!r}")

    def check_details(self, turn: Turn, rendering: str, is_scored: bool = False) -> None:
        """All but the turn's text."""
        if turn.reasoning and not holds(rendering, turn.reasoning):
            self._leave_reasoning(turn, turn.reasoning_key, is_scored)
        if turn.calls:
            self._check_calls(turn, rendering)
        for key, value in turn.keys.items():
            if not self._is_written(key, value, rendering):
                remedy = f"The chat template ({self.renderer.name}) does not write it; put it in the turn's text"
                self.notes.leave_key(f"{turn.column}.{key}", value, remedy)

    def check_options(self, options: dict[str, Any], rendering: str) -> None:
        """`options` are the record's own."""
        for name, value in (self.renderer.variables | options).items():
            if name == "tools" and isinstance(value, list):
                self._check_tools(value, rendering)
            elif not self.renderer.reads(name):
                place = "chat_template_kwargs" if name in options else "dataset.chat_template_kwargs"
                remedy = f"The chat template ({self.renderer.name}) has no such variable; remove it, or mend its name"
                if name not in options and not self.notes.data.literal:
                    raise Refused(f"{place}.{name}: {remedy}.")
                self.notes.leave_out(f"{place}.{name}", remedy)

    def _leave_reasoning(self, turn: Turn, key: str, is_scored: bool) -> None:
        dialect, place = self.renderer.dialect, f"{turn.column}.{key}"
        if key == "content" or dialect.reasoning_key or dialect.reasoning_tag:
            # Generation drops it from earlier turns too.
            advice = "The chat template drops it here; to train on it, give the turn a record that ends in it"
            self.notes.leave_out(f"{place} (reasoning that the template drops)", advice * is_scored)
        else:
            advice = f"The chat template ({self.renderer.name}) has no place for reasoning; put it in the turn's text"
            self.notes.leave_out(place, advice * is_scored)

    def _check_calls(self, turn: Turn, rendering: str) -> None:
        names = Counter(call.name for call in turn.calls)
        if not self.renderer.dialect.writes_calls or any(rendering.count(name) < names[name] for name in names):
            raise self.loss("tool calls")
        for call in turn.calls:
            if call.written is None or not holds(rendering, call.written):
                for key, value in _leaves(call.arguments):
                    if not holds(rendering, value):
                        raise self.loss(f"argument {key!r} of the tool call {call.name!r}")
            if call.id is not None and not self._is_written("id", call.id, rendering):
                self.notes.leave_out(f"{turn.column}.tool_calls.id")

    def _check_tools(self, tools: list[Any], rendering: str) -> None:
        missing = {key for key, value in _leaves(tools) if key != "type" and not holds(rendering, value)}
        if tools and ("name" in missing or not self.renderer.reads("tools")):
            raise self.loss("tools")
        for key in missing:
            self.notes.leave_out(f"tools.{key}", f"The chat template ({self.renderer.name}) does not write it")

    def _is_written(self, key: str, value: Any, rendering: str) -> bool:
        return self.renderer.reads(key) and all(holds(rendering, text) for _, text in _leaves(value))


def _leaves(value: Any, key: str = "") -> Iterator[tuple[str, str]]:
    """Each text and whole number, with the key that it lies under. Templates spell other values in their own ways."""
    if isinstance(value, dict):
        for name, item in value.items():
            yield from _leaves(item, name)
    elif isinstance(value, list):
        for item in value:
            yield from _leaves(item, key)
    elif isinstance(value, str) or type(value) is int:
        yield key, str(value)
