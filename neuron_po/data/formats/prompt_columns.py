"""The columns that make up a prompt: the question, its context, and the conversation before it."""

from dataclasses import replace
from itertools import zip_longest
from typing import Any

from neuron_po.data.formats.columns import Columns
from neuron_po.data.formats.notes import Origin
from neuron_po.data.formats.parts import text_of
from neuron_po.data.formats.records import Record
from neuron_po.data.formats.tools import as_tools
from neuron_po.data.formats.turns import ASSISTANT, USER, Content, Turn, as_turns, looks_like_turns
from neuron_po.data.formats.values import checked_text, decoded
from neuron_po.data.sources.raw import BadRecord, is_blank


def read_conversation(columns: Columns) -> list[Turn]:
    return columns.read("messages", _conversation)


def _conversation(value: Any, origin: Origin) -> list[Turn]:
    items = decoded(value)
    if not isinstance(items, list | dict) or not items:
        raise BadRecord("needs a list of turns")
    return as_turns(items, origin)


def read_prompt(columns: Columns, options: dict[str, Any], input_joint: str) -> Content | None:
    """The prompt column or, without one, the conversation. Tools that come with it are put in `options`."""
    name = columns.find("prompt")
    if name is None or ("messages" in columns.mapping and "prompt" not in columns.mapping):
        if columns.mapping.get("prompt"):
            raise columns.missing("prompt")
        return read_conversation(columns) if columns.find("messages") else _sources_and_targets(columns)
    value = columns.get(name)
    if name == "context" and isinstance(value, str) and columns.find("messages") and "prompt" not in columns.mapping:
        return read_conversation(columns)
    if isinstance(value, dict) and "messages" in value:  # OpenAI's `input`
        if value.get("tools"):
            options["tools"] = columns.read("tools", as_tools, f"{name}.tools")
        return columns.read("prompt", as_turns, f"{name}.messages")
    if name in ("input", "context") and isinstance(value, str) and columns.is_null("prompt", groups=2):
        raise columns.missing("prompt")
    prompt = columns.text_or_turns("prompt")
    if isinstance(prompt, str) and (given := _input(columns, name, prompt)):
        return prompt + input_joint + given
    return prompt


def _input(columns: Columns, prompt_column: str, prompt: str) -> str | None:
    """Alpaca's `input`: what the instruction is to be applied to."""
    value = columns.get("input")
    if is_blank(value) or "input" in (prompt_column, *columns.mapping.values()):
        return None
    if prompt_column != "instruction" and (not isinstance(value, str) or "prompt" in columns.mapping):
        return None
    if looks_like_turns(value):
        remedy = "set dataset.columns: {prompt: input, system: instruction}"
        raise BadRecord(f"holds turns, which cannot be joined to the instruction. If they follow it, {remedy}", "input")
    if prompt_column != "instruction" and value in prompt:
        columns.consumed.add("input")
        return None
    return columns.read("input", text_of, "input")


def _sources_and_targets(columns: Columns) -> list[Turn] | None:
    """ERNIE lists the user's turns in `src` and the assistant's in `tgt`."""
    if "src" not in columns.values or not any(column in columns.content for column in ("tgt", "sort")):
        return None
    asked = columns.read("prompt", _texts, "src")
    answered = columns.read("history", _texts, "tgt") if "tgt" in columns.values else []
    if len(asked) - len(answered) not in (0, 1):
        raise BadRecord("needs as many turns as `tgt`, or one more", "src")
    return alternating(
        [text for pair in zip_longest(asked, answered) for text in pair if text is not None], USER, "src"
    )


def _texts(value: Any, origin: Origin) -> list[str]:
    return [text_of(text, origin) for text in (value if isinstance(value, list) else [value])]


def alternating(texts: list[str], first: str, column: str) -> list[Turn]:
    roles = (USER, ASSISTANT) if first == USER else (ASSISTANT, USER)
    return [Turn(roles[place % 2], checked_text(text), column) for place, text in enumerate(texts)]


def with_its_conversation(columns: Columns, prompt: Content | None) -> Content | None:
    """A prompt that a conversation beside it also ends in is the last turn of that conversation."""
    name = columns.find("messages")
    if not isinstance(prompt, str) or not name or name in columns.consumed:
        return prompt
    if not looks_like_turns(decoded(columns.get(name))):
        return prompt
    turns = read_conversation(columns)
    last = max((place for place, turn in enumerate(turns) if turn.role == USER), default=None)
    if last is None or turns[last].text.strip() != prompt.strip():
        del columns.used["messages"]
        remedy = f"If it comes before the prompt, set dataset.columns: {{history: {name}}}"
        columns.notes.leave_out(columns.origin(name).column, remedy)
        return prompt
    if turns[-1].role == ASSISTANT:
        columns.notes.leave_out(f"{turns[-1].column} (its own last answer)")
        return turns[:-1]
    return turns


def read_history(columns: Columns) -> list[Turn]:
    history = columns.optional("history", _history) or []
    name = columns.find("context")
    if name and name not in columns.consumed and not history and looks_like_turns(decoded(columns.get(name))):
        return columns.read("context", _history)
    return history


def _history(value: Any, origin: Origin) -> list[Turn]:
    items = decoded(value)
    if isinstance(items, list) and all(isinstance(item, list) and len(item) == 2 for item in items):
        items = [
            {"role": role, "content": text}
            for item in items
            for role, text in zip((USER, ASSISTANT), item, strict=True)
        ]
    return as_turns(items, origin)


def add_context(columns: Columns, record: Record, input_joint: str, is_transcript: bool) -> None:
    """A passage goes after an Alpaca instruction, as its `input` does, and before any other question."""
    name = columns.find("context")
    if name is None or name in columns.consumed or is_blank(value := columns.get(name)):
        return
    texts = value if isinstance(value, list) else [value]
    users = [] if record.is_plain else [place for place, turn in enumerate(record.prompt) if turn.role == USER]
    question = record.prompt if record.is_plain else record.prompt[users[-1]].text if users else ""
    are_texts = all(isinstance(text, str) for text in texts)
    if are_texts and all(text in question for text in texts):
        columns.consumed.add(name)
        return
    fits = not is_transcript and (record.is_plain or bool(users))
    if "context" in columns.mapping and not fits:
        raise BadRecord("cannot be added to a prompt that is a transcript, or has no user turn", name)
    if "context" not in columns.mapping and not (fits and are_texts and "prompt" in columns.used):
        remedy = f"To put it before the prompt's question, set dataset.columns: {{context: {name}}}"
        columns.dismiss(name, remedy if fits and are_texts else "Write it into the prompt if it should count")
        return
    passage = "\n\n".join(columns.read("context", _texts))
    follows = columns.used.get("prompt") == "instruction"
    question = question + input_joint + passage if follows else passage + "\n\n" + question
    if record.is_plain:
        record.prompt = question
    else:
        record.prompt[users[-1]] = replace(record.prompt[users[-1]], text=question)
