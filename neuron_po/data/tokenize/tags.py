"""Comparing texts that a template has written, knowing only that its markers look like `<this>` or `[THIS]`."""

import json
import re
from difflib import SequenceMatcher
from functools import lru_cache

TAG = re.compile(r"<[^<>\s]{1,60}>|\[/?[A-Z_]{1,40}\]")
_PIECE = re.compile(rf"{TAG.pattern}|\w+|.", re.DOTALL)
_OPENING_TAGS = re.compile(rf"(?:\s|{TAG.pattern})*")
_CLOSING_TAGS = re.compile(rf"(?:\s|{TAG.pattern})*\Z")
NEAR = 400
"""So many characters hold any run of markers."""


def holds(rendering: str, text: str) -> bool:
    """Whether a text is there. A template may space it in its own way, or write it as a quoted string."""
    text = text.strip()
    if text in rendering:
        return True
    spellings = (text, json.dumps(text, ensure_ascii=False)[1:-1], json.dumps(text)[1:-1], repr(text)[1:-1])
    squeezed = _squeezed(rendering)
    return any(_squeezed(spelling) in squeezed for spelling in spellings)


@lru_cache(8)  # each turn of a long conversation may be looked for in the same rendering
def _squeezed(text: str) -> str:
    return "".join(text.split())


def words_start(text: str) -> int:
    """Where a text begins, after any tags and spaces."""
    match = _OPENING_TAGS.match(text, 0, NEAR)
    return match.end() if match else 0


def words_end(text: str) -> int:
    """Where a text ends, before any tags and spaces."""
    match = _CLOSING_TAGS.search(text, max(len(text) - NEAR, 0))
    return match.start() if match else len(text)


def shared_opening(first: str, second: str) -> int:
    """How many characters both open with, in whole tags and words."""
    length = 0
    for ours, theirs in zip(_PIECE.finditer(first), _PIECE.finditer(second), strict=False):
        if ours[0] != theirs[0]:
            break
        length = ours.end()
    return length


def last_agreement(text: str, other: str) -> int:
    """Where in `text` the last segment ends that `other` has too, in the same order. Spaces alone are no segment."""
    if other.startswith(text):
        return len(text)
    skipped = max(shared_opening(text, other) - NEAR, 0)
    ours, theirs = _PIECE.findall(text, skipped), _PIECE.findall(other, skipped)
    blocks = SequenceMatcher(None, ours, theirs, autojunk=False).get_matching_blocks()
    end = max((start + size for start, _, size in blocks if "".join(ours[start : start + size]).strip()), default=0)
    return skipped + len("".join(ours[:end]))


def without_opened_tags(text: str, prompt: str) -> str:
    """A prompt may end in the tags that its answer opens with, as in `<think>`. They stand once."""
    ends = [tag.end() for tag in TAG.finditer(text, 0, words_start(text))]
    for end in reversed(ends):
        if _squeezed(prompt[-NEAR:]).endswith(_squeezed(text[:end])):
            return text[end:].removeprefix(prompt[len(prompt.rstrip()) :])
    return text


def after_reasoning(text: str) -> str | None:
    """What follows the last closing tag, or None where there is none."""
    ends = [tag.end() for tag in TAG.finditer(text) if "/" in tag[0] or tag[0].endswith("|>")]
    return text[ends[-1] :] if ends else None
