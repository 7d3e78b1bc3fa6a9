"""The job's tokenizer: its chat template, the tokens that it adds and trains, and where answers stop."""

import os
import re
from dataclasses import dataclass, field
from datetime import datetime
from functools import cache, cached_property
from pathlib import Path
from typing import Any

from jinja2 import TemplateError, TemplateSyntaxError
from tokenizers import Encoding

from neuron_po.data.formats.turns import ASSISTANT, SYSTEM, USER, Turn
from neuron_po.data.sources.rows import BadRow
from neuron_po.data.tokenize.dialect import Dialect, Message, find_dialect
from neuron_po.data.tokenize.tokenizer_files import load_tokenizer
from neuron_po.errors import Refused, first_line
from neuron_po.files import digest_json
from neuron_po.job import Job

# Each template's special tokens. The last ends a turn; Zephyr and Alpaca use the model's own EOS.
TEMPLATE_TOKENS = {
    "chatml": ["<|im_start|>", "<|im_end|>"],
    "llama_3": ["<|start_header_id|>", "<|end_header_id|>", "<|eot_id|>"],
    "zephyr": [],
    "gemma": ["<start_of_turn>", "<end_of_turn>"],
    "phi_3": ["<|system|>", "<|user|>", "<|assistant|>", "<|end|>"],
    "alpaca": [],
}
# A template may refuse a conversation with a system turn, or one without.
_QUESTIONS = ([Turn(USER, "Q")], [Turn(SYSTEM, "S"), Turn(USER, "Q")])
_ANSWER = Turn(ASSISTANT, "ANSWER")


@dataclass
class Renderer:
    tokenizer: Any
    name: str | None
    """The template in use: `model`, a named one or a file's name."""
    wraps_text: bool
    date: str
    """What the template is told that today is."""
    bos: list[int]
    """What the tokenizer itself puts before a text."""
    added: list[int]
    trained: list[int]
    stop_ids: list[int]
    variables: dict[str, Any] = field(default_factory=dict)
    """The job's, for the template."""
    for_encoder: bool = False
    """An encoder reads the prompt, which then ends in EOS."""

    def render(self, messages: list[Message], options: dict[str, Any], ask: bool = False) -> str:
        """`ask` adds the generation prompt."""
        if self.name is None:
            raise Refused(
                "The data holds conversations, and there is no chat template to write them with. "
                f"Set dataset.chat_template to one of {', '.join(TEMPLATE_TOKENS)}, or a Jinja file."
            )
        options = self.variables | options
        try:
            template = _dated(self.tokenizer.get_chat_template(None, options.get("tools")), self.date)
            flags = {"chat_template": template, "tokenize": False, "add_generation_prompt": ask}
            return self.tokenizer.apply_chat_template(messages, **flags, **options)
        except TemplateSyntaxError as error:
            raise Refused(f"dataset.chat_template: {self.name}, line {error.lineno}: {first_line(error)}") from None
        except (TemplateError, TypeError, ValueError, LookupError, AttributeError, ArithmeticError) as error:
            raise BadRow(f"the chat template ({self.name}) refuses this conversation: {first_line(error)}") from None

    def write(self, turns: list[Turn], options: dict[str, Any], ask: bool = False) -> str:
        return self.render([self.dialect.message(turn) for turn in turns], options, ask)

    def _try(self, dialect: Dialect, answer: Turn | None, ask: bool = False) -> str:
        """A conversation of our own making, which the template is free to refuse."""
        for question in _QUESTIONS if self.name else ():
            try:
                return self.render([dialect.message(turn) for turn in (*question, answer) if turn], {}, ask)
            except BadRow:
                continue
        return ""

    @cached_property
    def template(self) -> str:
        return str(self.tokenizer.chat_template) if self.name else ""

    @cached_property
    def dialect(self) -> Dialect:
        return find_dialect(self._try, self.template)

    @cached_property
    def _words(self) -> set[str]:
        return set(re.findall(r"\w+", self.template))

    def reads(self, name: str) -> bool:
        """Whether the template mentions a variable or a turn's key."""
        return name in self._words or (not str(name).isidentifier() and str(name) in self.template)

    @cached_property
    def assistant_marker(self) -> str:
        """What the template writes between a question and its answer."""
        return self._try(self.dialect, None, ask=True).removeprefix(self._try(self.dialect, None))

    @cached_property
    def closing(self) -> str:
        """What the template writes after a last answer."""
        _, found, closing = self._try(self.dialect, _ANSWER).rpartition(_ANSWER.text)
        return closing if found else ""

    def encode(self, texts: list[str]) -> list[Encoding]:
        backend = self.tokenizer.backend_tokenizer
        backend.no_padding()
        backend.no_truncation()
        return backend.encode_batch(texts, add_special_tokens=False)

    def opened(self, ids: list[int], is_plain: bool) -> list[int]:
        """With at most one BOS. Plain text gets the tokenizer's; a template writes its own."""
        if self.bos and ids[:2] == self.bos * 2:
            return ids[1:]
        return self.bos + ids if is_plain and ids[:1] != self.bos else ids

    def prompt_ids(self, ids: list[int], is_plain: bool) -> list[int]:
        ids = self.opened(ids, is_plain)
        return [*ids, self.tokenizer.eos_token_id] if self.for_encoder else ids

    def fingerprint(self) -> str:
        dated = self.date if "strftime_now" in self.template else None
        vocabulary = [self.tokenizer.backend_tokenizer.to_str(), self.tokenizer.special_tokens_map, self.bos]
        return digest_json(
            [vocabulary, self.name, self.template, dated, self.variables, self.wraps_text, self.for_encoder]
        )


@cache
def _dated(template: str, date: str) -> str:
    """Write the date into a template that asks for today's, so that a run renders alike on any day."""
    today = datetime.fromisoformat(date)
    return re.sub(r"""strftime_now\(\s*(['"])(.*?)\1\s*\)""", lambda call: repr(today.strftime(call[2])), template)


def load_renderer(job: Job, source: str, date: str) -> Renderer:
    tokenizer = load_tokenizer(source)
    if not tokenizer.is_fast or tokenizer.eos_token_id is None or len(tokenizer) <= len(tokenizer.all_special_ids):
        raise Refused(f"{source} needs a tokenizer.json, and an EOS token.")
    probe = tokenizer("a").input_ids
    bos = probe[:1] if len(probe) > 1 and probe[0] == tokenizer.bos_token_id else []
    size, own_eos = len(tokenizer), tokenizer.eos_token_id
    name, special = _set_template(tokenizer, job.dataset.chat_template, bool(bos))
    listed = job.lora.trainable_tokens
    trained = special if listed == "auto" else [_token_id(tokenizer, token) for token in listed]
    added = list(range(size, len(tokenizer)))
    if tokenizer.pad_token is None:
        tokenizer.pad_token = tokenizer.eos_token
    wraps = job.dataset.chat_template not in ("auto", "none")
    renderer = Renderer(
        tokenizer, name, wraps, date, bos, added, sorted({*trained, *added}), [], job.dataset.chat_template_kwargs
    )
    closing = tokenizer.encode(renderer.closing, add_special_tokens=False)
    # A piece that the vocabulary lacks is encoded as the unknown token, which is no marker.
    markers = {
        number for number, token in tokenizer.added_tokens_decoder.items() if token.content in renderer.closing.strip()
    }
    ends_turn = [token for token in closing if token in markers][:1]
    renderer.stop_ids = list(dict.fromkeys([*ends_turn, tokenizer.eos_token_id, own_eos]))
    return renderer


def _set_template(tokenizer: Any, choice: str, adds_bos: bool) -> tuple[str | None, list[int]]:
    """Return the template's name, and those of its tokens that the model cannot have learned."""
    had_template = tokenizer.chat_template is not None
    if choice == "model" and not had_template:
        raise Refused(f"dataset.chat_template: the model has none. Use one of {', '.join(TEMPLATE_TOKENS)}.")
    if choice in ("auto", "model", "none"):
        return "model" if had_template and choice != "none" else None, []
    if choice not in TEMPLATE_TOKENS:
        try:
            tokenizer.chat_template = Path(choice).read_text(encoding="utf-8-sig")
        except (OSError, UnicodeDecodeError) as error:
            names = ", ".join(("auto", "model", "none", *TEMPLATE_TOKENS))
            raise Refused(f"dataset.chat_template: use {names} or a Jinja file ({first_line(error)}).") from None
        return os.path.basename(choice), []
    text = (Path(__file__).parent / "templates" / f"{choice}.jinja").read_text(encoding="utf-8")
    tokenizer.chat_template = "{{- bos_token -}}\n" * adds_bos + text
    tokens = TEMPLATE_TOKENS[choice] or [tokenizer.eos_token]
    vocabulary = tokenizer.get_vocab()
    tokenizer.add_tokens([token for token in tokens if token not in vocabulary], special_tokens=True)
    tokenizer.eos_token = tokens[-1]
    return choice, [] if had_template else tokenizer.convert_tokens_to_ids(tokens)


def _token_id(tokenizer: Any, token: str | int) -> int:
    if isinstance(token, int) and token < len(tokenizer):
        return token
    if isinstance(token, str) and token not in tokenizer.get_vocab() and token in str(tokenizer.chat_template):
        tokenizer.add_tokens([token], special_tokens=True)
    if token not in (vocabulary := tokenizer.get_vocab()):
        raise Refused(f"lora.trainable_tokens: {token!r} is in neither the vocabulary nor the chat template.")
    return vocabulary[token]
