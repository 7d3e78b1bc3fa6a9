"""Where each turn's own text lies in a prompt. A cut takes only those, and leaves the markers between them."""

import re
from dataclasses import replace
from typing import Any, NamedTuple

from neuron_po.data.formats.transcripts import turn_texts
from neuron_po.data.formats.turns import SYSTEM_ROLES, USER, Turn
from neuron_po.data.sources.raw import BadRecord
from neuron_po.data.tokenize.coverage import Coverage
from neuron_po.data.tokenize.renderer import Renderer
from neuron_po.data.tokenize.tags import words_end, words_start

LEAD_CHARACTERS, OUTLINES_KEPT = 12, 1000
_NUMBERED = re.compile(r"zqTURN(\d+)qz")
Outline = dict[int, str]
"""Each turn that a template writes, by its place and in the order written, with the characters just before it."""


class Span(NamedTuple):
    start: int
    end: int
    opens_exchange: bool
    """From one such start to the next lie whole turns, which a cut may take together."""


class SpanFinder:
    def __init__(self, renderer: Renderer) -> None:
        self.renderer = renderer
        self._outlines: dict[tuple[Any, ...], Outline | None] = {}

    def find(self, turns: list[Turn], options: dict[str, Any], prompt: str, coverage: Coverage) -> list[Span]:
        """Also checks that every turn is there: in the outline too, as a short text may be found by chance."""
        outline = self._outline(turns, options) or dict.fromkeys(range(len(turns)), "")
        for place, turn in enumerate(turns):
            if place not in outline:
                coverage.check_text(turn, "")
            if turn.reasoning or turn.calls or turn.keys:
                coverage.check_details(turn, prompt)
        spans, cursor, follows_moved_system = list[Span](), 0, False
        for place, lead in outline.items():
            turn = turns[place]
            text = turn.text.strip()
            start = prompt.find(lead + text, cursor)
            start = start + len(lead) if start >= 0 else prompt.find(text, cursor)
            if start < 0:
                coverage.check_text(turn, prompt)
            elif text:
                is_moved_system = place == 0 and turn.role in SYSTEM_ROLES and bool(spans)
                opens = is_moved_system or (turn.role == USER and not follows_moved_system)
                cursor, follows_moved_system = start + len(text), is_moved_system
                spans.append(Span(start, cursor, opens))
        return spans

    def _outline(self, turns: list[Turn], options: dict[str, Any]) -> Outline | None:
        kind = (*options, *((turn.role, bool(turn.text), bool(turn.reasoning), len(turn.calls)) for turn in turns))
        if kind not in self._outlines:
            if len(self._outlines) == OUTLINES_KEPT:
                self._outlines.clear()
            self._outlines[kind] = self._probe(turns, options)
        return self._outlines[kind]

    def _probe(self, turns: list[Turn], options: dict[str, Any]) -> Outline | None:
        numbered = [replace(turn, text=turn.text and f"zqTURN{place}qz") for place, turn in enumerate(turns)]
        try:
            pieces = _NUMBERED.split(self.renderer.write(numbered, options, ask=True))
        except BadRecord:
            return None
        return {int(place): lead[-LEAD_CHARACTERS:] for lead, place in zip(pieces[::2], pieces[1::2], strict=False)}


def transcript_spans(prompt: str) -> list[Span]:
    spans = []
    for role, start, end in turn_texts(prompt):
        text = prompt[start:end]
        first, last = start + words_start(text), start + words_end(text)
        if first < last:
            spans.append(Span(first, last, role == USER))
    return spans
