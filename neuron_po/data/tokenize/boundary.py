"""The text after a prompt: what the model should write, and what others say between its turns.

Usually a conversation's rendering starts with its prompt's, and the rest is the answer. Where it does not, a mark
put into a neighbouring turn shows where the answer lies.
"""

from bisect import bisect
from dataclasses import dataclass, replace
from typing import Any

from neuron_po.data.formats.turns import ASSISTANT, USER, Turn
from neuron_po.data.sources.raw import BadRecord
from neuron_po.data.tokenize import tags
from neuron_po.data.tokenize.coverage import Coverage
from neuron_po.data.tokenize.renderer import Renderer
from neuron_po.data.tokenize.tags import TAG, holds, without_opened_tags

_MARK, _STAND_IN = "zqMARKqz", "zqANSWERqz"
EXCERPT_TURNS = 4


@dataclass(slots=True)
class Segment:
    text: str
    scored: bool


@dataclass(slots=True)
class AnswerWriter:
    """For one record."""

    renderer: Renderer
    options: dict[str, Any]
    coverage: Coverage

    def continuation(self, prompt: list[Turn], asked: str, answer: list[Turn]) -> list[Segment]:
        """`asked` is the prompt as generation sees it."""
        if len(answer) == 1:
            return [Segment(self._written(prompt, asked, answer[0]), answer[0].trained)]
        turns = prompt + answer
        whole = self._render(turns)
        places = [place for place, turn in enumerate(turns) if turn.role == ASSISTANT]
        first, last = places.index(len(prompt)), len(places) - 1
        segments, cursor = self._walk(turns, [len(prompt)], whole, 0, asked)
        # Finding a turn renders all that precede it, so a long conversation is taken in excerpts.
        for start in range(first + 1, last, EXCERPT_TURNS):
            block = range(start, min(start + EXCERPT_TURNS, last))
            found = self._from_excerpt(turns, places, block) if last > 3 * EXCERPT_TURNS else []
            text = "".join(segment.text for segment in found)
            if found and whole.startswith(text, cursor):
                cursor += len(text)
            else:
                found, cursor = self._walk(turns, places[block.start : block.stop], whole, cursor)
            segments += found
        return segments + (self._walk(turns, places[-1:], whole, cursor)[0] if first < last else [])

    def opening(self, prompt: list[Turn], asked: str, prefill: Turn) -> str:
        """What follows `asked` up to the end of `prefill`, in an answer that opens with it."""
        if self.renderer.opens_reasoning(prefill.text):
            # A template cannot know that it is unfinished.
            return without_opened_tags(prefill.text, asked)
        return self._written(prompt, asked, replace(prefill, text=prefill.text + _STAND_IN)).partition(_STAND_IN)[0]

    def _walk(
        self, turns: list[Turn], places: list[int], whole: str, cursor: int, asked: str | None = None
    ) -> tuple[list[Segment], int]:
        """Two segments for each of some consecutive assistant turns, and where the last ends in `whole`."""
        segments = []
        for place in places:
            between, text, cursor = self._in_history(turns, place, whole, cursor, asked)
            other = place - 1
            while asked is None and turns[other].role != ASSISTANT:
                self.coverage.check_text(turns[other], between)
                self.coverage.check_details(turns[other], between)
                other -= 1
            segments += [Segment(between, False), Segment(text, turns[place].trained)]
            asked = None
        return segments, cursor

    def _from_excerpt(self, turns: list[Turn], places: list[int], block: range) -> list[Segment]:
        """`places` are the assistant's turns, and `block` indexes them. Empty if the template refuses the excerpt.

        It keeps what templates go by: the opening, the block's neighbours, the last question and the last answer.
        """
        question = next((place for place in reversed(range(len(turns))) if turns[place].role == USER), 0)
        kept = {0, *range(block.start - 1, block.stop + 1), max(bisect(places, question) - 1, 0), len(places) - 1}
        excerpt, moved, ends = turns[: places[0]], {}, [*places[1:], len(turns)]
        for index in sorted(kept):
            moved[index] = len(excerpt)
            excerpt += turns[places[index] : ends[index]]
        own = [moved[index] for index in range(block.start - 1, block.stop)]
        try:
            asked = self._render(excerpt[: own[0]], ask=True)
            return self._walk(excerpt, own, self._render(excerpt), 0, asked)[0][2:]
        except BadRecord:
            return []

    def _in_history(
        self, turns: list[Turn], place: int, whole: str, cursor: int, asked: str | None
    ) -> tuple[str, str, int]:
        """The text from `cursor` up to an assistant turn, the turn's text, and where that ends in `whole`.

        `asked` is given for the first turn. The first and the last follow what generation would see.
        """
        before, turn, is_first, is_last = turns[:place], turns[place], asked is not None, place == len(turns) - 1
        seen = self._render(before, ask=True) if asked is None else asked
        written = self._written(before, seen, turn)
        if whole.startswith(seen + written) and (is_first or cursor <= len(seen)):
            return "" if is_first else whole[cursor : len(seen)], written, len(seen) + len(written)
        marked = _marked_at_end(before)
        mark, start, end = self._locate(marked, turns[place:], whole, written)
        if not is_first and mark < cursor:
            raise self._unclear(place)
        if is_last:
            return whole[cursor:mark] + self._after_mark(marked, ask=True), written, end
        if is_first and whole[:start] != seen:
            return "", written, end
        # A turn that has become history may be written differently.
        text = whole[start:end]
        self.coverage.check_text(replace(turn, text=without_opened_tags(turn.text, seen)), text, turn.trained)
        self.coverage.check_details(turn, text, turn.trained)
        return "" if is_first else whole[cursor:start], text, end

    def _written(self, before: list[Turn], asked: str, turn: Turn) -> str:
        """What the model should write after `asked`, for `turn` as the last one."""
        try:
            whole = self._render([*before, turn])
        except BadRecord:
            # Some templates refuse a text that holds their own markers, as a sampled answer does.
            if turn.reasoning or turn.calls or not self.renderer.opens_with_marker(turn.text):
                raise
            return turn.text + self.renderer.closing
        text = whole[len(asked) :]
        if not whole.startswith(asked) or not self._is_whole(text, turn, asked):
            text = self._written_apart(_marked_at_end(before), asked, turn)
        if turn.reasoning or turn.calls or turn.keys:
            self.coverage.check_details(turn, asked[-tags.NEAR :] + text if turn.keys else text, turn.trained)
        return text

    def _is_whole(self, text: str, turn: Turn, asked: str) -> bool:
        if turn.reasoning and self.renderer.dialect.reasoning_tag and not holds(text, turn.reasoning):
            return False
        return turn.text in text or holds(text, without_opened_tags(turn.text, asked))

    def _written_apart(self, marked: list[Turn], asked: str, turn: Turn) -> str:
        header, own = self._header(marked), self.renderer.dialect.own_text(turn)
        text = self._after_mark([*marked, turn])
        start = tags.shared_opening(header, text)
        if not own or (start == len(header) and self._is_whole(text[start:], turn, asked)):
            return without_opened_tags(text[start:], asked)
        # The template changes this text, so it goes in as it is, where a harmless one would stand.
        text = self._after_mark([*marked, replace(turn, text=_STAND_IN, reasoning="")])
        lead, found, rest = text[tags.shared_opening(header, text) :].partition(_STAND_IN)
        if not found:
            raise self.coverage.loss(f"answer {turn.text!r:.40} in {turn.column!r}")
        if any(tag in own for tag in TAG.findall(lead)):
            lead = ""
        return without_opened_tags(lead + own, asked) + rest

    def _header(self, marked: list[Turn]) -> str:
        """What lies between the mark and an answer, as far as the generation prompt stands for it."""
        answered = self._after_mark([*marked, Turn(ASSISTANT, _STAND_IN)]).partition(_STAND_IN)[0]
        return answered[: tags.last_agreement(answered, self._after_mark(marked, ask=True))]

    def _locate(self, marked: list[Turn], rest: list[Turn], whole: str, written: str) -> tuple[int, int, int]:
        """Where in `whole` the mark lies, and where the first turn of `rest` starts and ends."""
        following = [_marked_at_start(turn) for turn in rest[1:2]]
        front, *pieces = self._render([*marked, rest[0], *following, *rest[2:]]).split(_MARK)
        if len(pieces) != 1 + len(following) or not whole.startswith(front + pieces[0]):
            raise self._unclear(len(marked))
        start = tags.shared_opening(self._header(marked), pieces[0])
        return len(front), len(front) + start, len(front) + start + self._turn_length(pieces[0][start:], written)

    def _turn_length(self, text: str, written: str) -> int:
        """`text` opens with the turn that is `written` when it is the last, but may lack its start or end otherwise."""
        closing = self.renderer.closing
        if not written.endswith(closing):
            last_tag = [*TAG.finditer(written, tags.words_end(written))][-1:]
            closing = written[last_tag[0].start() :] if last_tag else ""
        end = _end_of_longest_suffix(written.removesuffix(closing), text)
        shared = tags.shared_opening(closing, text[end:])
        if closing.strip() and not text[end : end + shared].strip():
            tag = TAG.search(text, end, end + tags.words_start(text[end:]))
            return len(text) - len(text[tag.end() :].lstrip()) if tag else end + shared
        return end + shared

    def _after_mark(self, turns: list[Turn], ask: bool = False) -> str:
        _, found, rest = self._render(turns, ask).rpartition(_MARK)
        if not found:
            raise self._unclear(len(turns) - (not ask))
        return rest

    def _render(self, turns: list[Turn], ask: bool = False) -> str:
        return self.renderer.write(turns, self.options, ask)

    def _unclear(self, place: int) -> BadRecord:
        return BadRecord(f"the chat template ({self.renderer.name}) does not show where assistant turn {place} lies")


def _marked_at_end(turns: list[Turn]) -> list[Turn]:
    """The mark goes inside any spaces and tags, which a template may trim or go by."""
    return [*turns[:-1], _marked(turns[-1], tags.words_end(turns[-1].text))]


def _marked_at_start(turn: Turn) -> Turn:
    # An assistant's turn may lose its start, which is reasoning.
    return _marked(turn, tags.words_end(turn.text) if turn.role == ASSISTANT else tags.words_start(turn.text))


def _marked(turn: Turn, place: int) -> Turn:
    place = place if tags.words_end(turn.text) else len(turn.text.rstrip())
    return replace(turn, text=turn.text[:place] + _MARK + turn.text[place:])


def _end_of_longest_suffix(words: str, text: str) -> int:
    """Where in `text` the longest ending of `words` that it holds ends."""
    words = words.rstrip()
    shortest, longest = 0, len(words)
    while shortest < longest:
        middle = (shortest + longest + 1) // 2
        shortest, longest = (middle, longest) if words[-middle:] in text else (shortest, middle - 1)
    return text.find(words[len(words) - shortest :]) + shortest
