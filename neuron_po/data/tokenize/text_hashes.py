"""Hashes of what a record says, whatever its layout, the template, the tokenizer and `dataset.system`.

Runs store them, and the held-out split follows from them, so they must not change between releases.
"""

import json
from collections.abc import Iterator

from xxhash import xxh3_64_intdigest

from neuron_po.data.formats.records import Answer, Record
from neuron_po.data.formats.transcripts import turn_texts
from neuron_po.data.formats.turns import ASSISTANT, SYSTEM, Content, Turn
from neuron_po.data.tokenize.tags import words_end, words_start

# The alpaca template joins an instruction and its input with this.
_INPUT_HEADING = "\n\n### Input:\n"


def text_hash(content: Content) -> int:
    """Letter case and spacing do not count."""
    words = " ".join(_texts(content)).replace(_INPUT_HEADING, " ").casefold().split()
    return xxh3_64_intdigest(" ".join(words).encode(errors="replace"))


def prompt_text_hash(record: Record, system: str | None) -> int:
    """`system` is `dataset.system`. A bare text has no prompt, and stands for itself."""
    if record.is_plain:
        return text_hash(record.prompt or (record.answers[0].content if record.answers else ""))
    return text_hash([turn for turn in record.prompt if not _is_the_jobs(turn, system)])


def answer_text_hash(answer: Answer) -> int:
    """Two answers with the same words still differ if they score other turns."""
    turns = [] if isinstance(answer.content, str) else answer.content
    masked = [place for place, turn in enumerate(turns) if turn.role == ASSISTANT and not turn.trained]
    return text_hash(answer.content) ^ (xxh3_64_intdigest(repr(masked).encode()) if masked else 0)


def options_hash(record: Record, system: str | None) -> int:
    """Of what tells apart two records with the same prompt."""
    added = [turn.text for turn in record.turns if _is_the_jobs(turn, system)]
    if not added and not record.template_options:
        return 0
    return xxh3_64_intdigest(json.dumps([added, record.template_options], sort_keys=True, default=str).encode())


def _is_the_jobs(turn: Turn, system: str | None) -> bool:
    """By its text, since `generate` writes that turn into its records."""
    return turn.role == SYSTEM and turn.text == system


def _texts(content: Content) -> Iterator[str]:
    if isinstance(content, str):
        turns = [content[start:end] for _, start, end in turn_texts(content)]
        yield from [text[words_start(text) : words_end(text)] for text in turns] or [content]
        return
    for turn in content:
        yield from (turn.reasoning, turn.text)
        yield from (json.dumps([call.name, call.arguments], sort_keys=True, default=str) for call in turn.calls)
