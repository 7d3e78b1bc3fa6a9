"""What a column or a key that has no role seems to be, by the words in its name and the shape of its value.

A name may be a dotted path, of which the last step counts.
"""

import re
from collections import Counter
from functools import lru_cache
from typing import Any

from neuron_po.data.formats.values import decoded, flag_of, number_of, word_of
from neuron_po.data.sources.arrow import BINARY
from neuron_po.data.sources.raw import is_blank

DECIDES = {"winner", "won", "wins", "better", "safer", "preferred"}
PICKS = {*DECIDES, "best", "chosen", "selected", "picked", "pick", "choice", "preference", "pref", "verdict", "vote"}
VOTES = {
    *("label", "rating", "vote", "feedback", "thumb", "thumbs", "like", "liked", "reaction", "annotation", "verdict"),
    *("desirable", "helpful", "good", "correct", "accepted", "passed", "success", "kto"),
}
QUESTIONS = {"prompt", "instruction", "instructions", "question", "query", "input", "inputs", "problem", "request"}
SYSTEM_PROMPTS = {"system", "sys", "persona", "preamble", "developer"}
PASSAGES = {
    *("context", "contexts", "passage", "passages", "document", "documents", "doc", "docs", "article", "paragraph"),
    *("paragraphs", "background", "evidence", "schema", "table", "options", "choices", "story", "knowledge", "history"),
    *("chunks", "snippets", "premise", "scenario", "attachment", "attachments", "retrieved", "excerpt", "body"),
}
_SOURCE_TEXTS = (("source", "text"), ("reference", "text"))
ANSWERS = {
    *("answer", "answers", "response", "responses", "output", "outputs", "completion", "chosen", "rejected", "reply"),
    *("solution", "target", "reference", "truth", "gold", "generation"),
}
_REASONING = {"reasoning", "thinking", "think", "thought", "thoughts", "cot", "scratchpad"}
_EFFORTS = ("none", "minimal", "low", "medium", "high", "auto", "on", "off", "enabled", "disabled")
# What people and programs say about a record.
_NOTES = {
    *("note", "notes", "comment", "comments", "explanation", "critique", "feedback", "reason", "rationale", "rubric"),
    *("judge", "judgment", "annotator", "rater", "reviewer", "grader", "eval", "evaluation"),
    *("remark", "remarks", "memo", "justification", "why"),
}
# Another version of one of its texts.
_VERSIONS = {"original", "orig", "raw", "old", "translated", "rewritten", "seed", "template", "title", "description"}
# As the last word of a name.
_DESCRIBES = {
    *("id", "ids", "uuid", "guid", "idx", "index", "hash", "time", "timestamp", "tstamp", "date", "datetime", "at"),
    *("url", "source", "dataset", "split", "model", "models", "author", "annotator", "name", "license", "licence"),
    *("category", "topic", "domain", "language", "lang", "tags", "type", "meta", "metadata", "version", "length"),
    *("created", "updated", "count", "tokens"),
}

_MEDIA = {
    *("image", "images", "img", "imgs", "picture", "pictures", "photo", "photos", "screenshot", "screenshots"),
    *("audio", "audios", "video", "videos", "pixel", "pic", "media"),
}
_HOLDERS = {"url", "urls", "uri", "path", "paths", "file", "files", "filename", "bytes", "data", "base", "values"}
_DECORATION = {"avatar", "profile", "thumbnail", "icon", "logo"}
_MEDIA_FILE = re.compile(
    r"data:(image|audio|video)/|iVBORw0KGgo|/9j/4"  # A data URL, or a PNG or JPEG in base64
    r"|(?i:\S+\.(png|jpe?g|gif|webp|bmp|tiff?|wav|mp3|flac|ogg|mp4|mov|webm)(\?\S*)?$)"
)

_MASKS = {"mask", "masks", "loss", "train", "trainable", "training", "trained", "learn", "supervise", "supervised"}
_KEEPS = {*_MASKS, "keep", "include", "included", "use", "usable", "valid", "approved", "enabled"} - {"mask", "masks"}
_SKIPS = {
    *("skip", "skipped", "ignore", "ignored", "exclude", "excluded", "drop", "dropped", "discard", "discarded"),
    *("delete", "deleted", "remove", "removed", "disabled", "invalid", "masked", "holdout"),
}
_PLAIN_FLAGS = {"train", "trainable", "training", "loss", "learn", "skip", "ignore", "exclude", "excluded", "masked"}
_NEGATIONS = {"no", "not", "dont", "never", "non"}
_FILLERS = {
    *("is", "should", "do", "for", "in", "to", "from", "on", "be", "this", "the", "flag", "sample", "example", "row"),
    *("record", "turn", "message", "data", "set", "step", "mask", "masks", "sft", "dpo", "kto", "tuning", "finetune"),
}
_NOT_ABOUT_ANSWERS = {"input", "inputs", "prompt", "eos", "attention"}
_WEIGHTS = {"weight", "weights", "wt", "w", "importance"}
_FACTORS = {"scale", "factor", "multiplier", "coef", "coefficient"}
_ANSWERS_BY_NUMBER = {"id", "idx", "index", "response", "answer", "output", "completion", "option", "side", "model"}
_AMOUNTS = {"score", "rating", "reward", "strength", "margin", "confidence", "prob", "rate", "count", "length", "votes"}
_MISTYPED = ("system", "context", "history", "prompt", "weight", "reasoning", "thinking", "winner")
_INSTRUCTION = re.compile(r"\s*(you are|you're|act as) (an?|the) ", re.IGNORECASE)
SOME_TURNS = {"last", "turns", "history", "previous", "indices"}
IGNORED_LABEL = -100
PROSE_WORDS, PROSE_CHARACTERS, VALUES_SEARCHED = 3, 8, 50


@lru_cache(4096)
def name_words(name: str) -> tuple[str, ...]:
    """In snake or camel case, with slips of the finger mended."""
    words = re.findall(r"CoT|[A-Z]?[a-z]+|[A-Z]+(?![a-z])", name.rpartition(".")[2])
    return tuple(next((meant for meant in _MISTYPED if _is_slip(word, meant)), word) for word in map(str.lower, words))


def _is_slip(word: str, meant: str) -> bool:
    """Letters swapped, or one more or fewer."""
    difference = Counter(word)
    difference.subtract(meant)
    return word[0] == meant[0] and sum(map(abs, difference.values())) <= 1


def says(name: str, words: set[str]) -> bool:
    return not words.isdisjoint(name_words(name))


def ends_in(name: str, words: set[str]) -> bool:
    return not words.isdisjoint(name_words(name)[-1:])


def is_remark(name: str) -> bool:
    """An id, a date, a note or the like."""
    return ends_in(name, _DESCRIBES) or says(name, _NOTES) or is_version(name)


def is_version(name: str) -> bool:
    return says(name, _VERSIONS)


def is_note(name: str) -> bool:
    """A remark that cannot be the prompt, as a `source` or a `title` can."""
    return says(name, _NOTES) or (ends_in(name, _DESCRIBES) and not ends_in(name, {"source", "topic"}))


def is_media(name: str, value: Any) -> bool:
    if is_blank(value) or isinstance(value, int | float) or says(name, _DECORATION):
        return False
    if ends_in(name, _MEDIA) or (says(name, _MEDIA) and ends_in(name, _HOLDERS)):
        return flag_of(value) is None and not is_blank(decoded(value))
    if is_remark(name) and not ends_in(name, {"name"}):
        return False
    return value == BINARY or any(_MEDIA_FILE.match(text) for text in texts_in(value))


@lru_cache(4096)
def flag_role(name: str) -> str | None:
    """`train` for a flag that is true of what is trained, `skip` for its opposite, and None if it is unclear."""
    words = set(name_words(name))
    if not words <= _KEEPS | _SKIPS | _NEGATIONS | _FILLERS or words.isdisjoint(_KEEPS | _SKIPS):
        return None
    return "train" if words.isdisjoint(_SKIPS) == words.isdisjoint(_NEGATIONS) else "skip"


def plain_flag_role(name: str) -> str | None:
    """Only for a name that leaves no doubt."""
    return flag_role(name) if says(name, _PLAIN_FLAGS) else None


def is_mask(name: str, value: Any) -> bool:
    """Whether it leaves something untrained."""
    role, value = flag_role(name), decoded(value)
    is_named = says(name, _MASKS) and not says(name, _NOT_ABOUT_ANSWERS) and not is_remark(name)
    if isinstance(value, list):
        if name_words(name) == ("labels",):
            return IGNORED_LABEL in value
        if is_named and says(name, SOME_TURNS) and len(value) == 1:  # A turn's position, and no flag.
            return True
        marks = [item for item in value if flag_of(item) is not None or not isinstance(item, str)]
        return bool(role or is_named) and any(flag_of(item) is not (role != "skip") for item in marks)
    if (flag := flag_of(value)) is None:
        return is_named and isinstance(value, str) and "last" in value.lower()
    if says(name, {"last"}) and (is_named or says(name, {"only"})):
        return flag
    return flag != (role == "train") if role else is_named and (says(name, {"mask"}) or not flag)


def is_weight(name: str, value: Any) -> bool:
    """Whether it weighs something other than once."""
    if not ends_in(name, _WEIGHTS) and not (says(name, {"loss", "weight"}) and ends_in(name, _FACTORS)):
        return False
    value = decoded(value)
    return any(number_of(item) not in (None, 1) for item in (value if isinstance(value, list) else [value]))


def is_verdict(name: str) -> bool:
    """Whether it may say which answer won, and not by how much."""
    words = [word for word in name_words(name) if word not in _ANSWERS_BY_NUMBER]
    return (says(name, DECIDES) or not {*PICKS, "label"}.isdisjoint(words[-1:])) and not says(name, _AMOUNTS)


def is_reasoning(name: str, value: Any) -> bool:
    if isinstance(value, str) and value.lstrip().startswith("<think>"):
        return not says(name, ANSWERS)
    if not says(name, _REASONING) or is_remark(name):
        return False
    is_setting = flag_of(value) is not None or word_of(value) in _EFFORTS
    is_text = isinstance(value, str) and ends_in(name, {*_REASONING, "content"}) and not is_setting
    return is_text or holds_prose(value)


def is_system_prompt(name: str, value: Any) -> bool:
    if not isinstance(value, str) or is_remark(name) or says(name, ANSWERS):
        return False
    return bool(_INSTRUCTION.match(value)) or (says(name, SYSTEM_PROMPTS) and (" " in value or holds_prose(value)))


def is_passage(name: str, value: Any) -> bool:
    """A part of the prompt, by its name."""
    if is_system_prompt(name, value) or (name_words(name) in _SOURCE_TEXTS and holds_prose(value)):
        return True
    if is_remark(name) or says(name, ANSWERS - {"answer"}) or not says(name, QUESTIONS | SYSTEM_PROMPTS | PASSAGES):
        return False
    return holds_prose(value) or (ends_in(name, {"options", "choices"}) and isinstance(decoded(value), list))


def is_prefill(name: str) -> bool:
    return ends_in(name, {"prefill"}) or (ends_in(name, {"prefix"}) and says(name, {*ANSWERS, "assistant"}))


def holds_prose(value: Any) -> bool:
    # Scripts without spaces count by their characters.
    return any(
        len(text.split(maxsplit=PROSE_WORDS)) >= PROSE_WORDS or (len(text) >= PROSE_CHARACTERS and not text.isascii())
        for text in texts_in(value)
    )


def texts_in(value: Any) -> list[str]:
    """The first few."""
    values = [value]
    for item in values:
        if isinstance(item, dict | list) and len(values) < VALUES_SEARCHED:
            values += list(item.values() if isinstance(item, dict) else item)[:VALUES_SEARCHED]
    return [item for item in values if isinstance(item, str)]
