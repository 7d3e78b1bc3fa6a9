"""The columns that make up a prompt: the question, its context, and the conversation before it."""

from dataclasses import replace
from itertools import zip_longest
from typing import Any

from neuron_po.data.formats.columns import Columns
from neuron_po.data.formats.notes import Origin
from neuron_po.data.formats.parts import as_tools, text_of
from neuron_po.data.formats.records import Record
from neuron_po.data.formats.turns import ASSISTANT, USER, Content, Turn, alternating, as_turns, looks_like_turns
from neuron_po.data.formats.values import as_template_options, decoded
from neuron_po.data.sources.raw import BadRecord, is_blank


def read_template_options(columns: Columns) -> dict[str, Any]:
    options = columns.optional("template_options", lambda value, _: as_template_options(value)) or {}
    if tools := columns.optional("tools", as_tools):
        options["tools"] = tools
    prompt = columns.used.get("prompt", "")
    if prompt.endswith(".messages") and columns.get(name := prompt.removesuffix("messages") + "tools"):
        options["tools"] = columns.read("tools", as_tools, name)
    return options


def read_prompt(columns: Columns) -> Content | None:
    """The prompt column or, without one, the conversation."""
    name = columns.find("prompt")
    has_conversation = _spare_conversation(columns) is not None
    if name is None or ("messages" in columns.mapped and "prompt" not in columns.mapping):
        if "prompt" in columns.mapped:
            raise columns.missing("prompt")
        return columns.read_conversation() if has_conversation else _sources_and_targets(columns)
    value = columns.get(name)
    if name == "context" and isinstance(value, str) and has_conversation and "prompt" not in columns.mapping:
        return columns.read_conversation()
    if isinstance(inner := value if columns.data.literal else decoded(value), dict) and "messages" in inner:
        return columns.read("prompt", as_turns, f"{name}.messages")  # OpenAI's `input`
    if name in ("input", "context") and isinstance(value, str) and columns.is_null("prompt", groups=2):
        raise columns.missing("prompt")
    prompt = columns.text_or_turns("prompt")
    if isinstance(prompt, str) and (given := _input(columns, name, prompt)):
        return prompt + _input_joint(columns) + given
    return prompt


def _spare_conversation(columns: Columns) -> str | None:
    name = columns.find("messages")
    return None if name in columns.consumed else name


def _input_joint(columns: Columns) -> str:
    return "\n\n### Input:\n" if columns.data.chat_template == "alpaca" else "\n"


def _input(columns: Columns, prompt_column: str, prompt: str) -> str | None:
    """Alpaca's `input`: what the instruction is to be applied to."""
    value = columns.get("input")
    if is_blank(value) or "input" in (prompt_column, *columns.mapping.values()):
        return None
    if prompt_column != "instruction" and (not isinstance(value, str) or "prompt" in columns.mapping):
        return None
    if looks_like_turns(value):
        setting = columns.setting({"prompt": "input", "system": "instruction"})
        raise BadRecord(f"holds turns, which cannot join the instruction. If they follow it, set {setting}", "input")
    if prompt_column != "instruction" and value in prompt:
        columns.consumed.add("input")
        return None
    return columns.read("input", text_of, "input")


def has_sources_and_targets(columns: Columns) -> bool:
    """ERNIE lists the user's turns in `src` and the assistant's in `tgt`."""
    return "src" in columns.values and ("tgt" in columns.header or "sort" in columns.header)


def _sources_and_targets(columns: Columns) -> list[Turn] | None:
    if not has_sources_and_targets(columns):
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


def with_its_conversation(columns: Columns, prompt: Content | None) -> Content | None:
    """A prompt that a conversation beside it also ends in is the last turn of that conversation."""
    name = _spare_conversation(columns)
    if not isinstance(prompt, str) or not name or not looks_like_turns(decoded(columns.get(name))):
        return prompt
    questions = [turn.text.strip() for turn in columns.conversation if turn.role == USER]
    if questions[-1:] != [prompt.strip()]:
        return prompt
    turns = columns.read_conversation()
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


def add_context(columns: Columns, record: Record, is_transcript: bool) -> None:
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
        return
    passage = "\n\n".join(columns.read("context", _texts))
    follows = columns.used.get("prompt") == "instruction"
    question = question + _input_joint(columns) + passage if follows else passage + "\n\n" + question
    if record.is_plain:
        record.prompt = question
    else:
        record.prompt[users[-1]] = replace(record.prompt[users[-1]], text=question)
