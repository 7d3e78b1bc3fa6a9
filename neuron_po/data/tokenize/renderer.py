"""The job's tokenizer: its chat template, the tokens that it adds and trains, and where answers stop."""

import re
from dataclasses import dataclass, field, replace
from datetime import datetime
from functools import cache, cached_property
from pathlib import Path
from typing import Any

from jinja2 import TemplateError, TemplateSyntaxError
from tokenizers import Encoding

from neuron_po.data.formats.turns import ASSISTANT, SYSTEM, USER, Turn
from neuron_po.data.sources.raw import BadRecord
from neuron_po.data.tokenize.dialect import PROBE_WORD, Dialect, Message, find_dialect, probe_call
from neuron_po.data.tokenize.tags import TAG
from neuron_po.data.tokenize.tokenizer_files import declared_stops, load_tokenizer, model_file, template_in
from neuron_po.data.tokenize.vocabulary import TEMPLATE_TOKENS, set_special_tokens, set_template, token_id
from neuron_po.errors import Refused, first_line
from neuron_po.files import digest_json
from neuron_po.job import Job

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
    stop_strings: list[str] = field(default_factory=list)
    """Where the model's generation settings or its template end an answer with no single token."""
    classifier_pad: tuple[int | None] | None = None
    """For a model that is a classifier already: the pad id of its config.json, which may be None."""

    @property
    def reward_pad_id(self) -> int | None:
        """transformers reads a reward at the last token that is not this one."""
        return self.classifier_pad[0] if self.classifier_pad else self.tokenizer.pad_token_id

    def for_model(self, job: Job, config: Any) -> "Renderer":
        is_classifier = any(name.endswith("ForSequenceClassification") for name in config.architectures or ())
        decides = is_classifier and job.objective.is_reward_model and job.dataset.tokenizer == "published"
        pad = (getattr(config.get_text_config(), "pad_token_id", None),) if decides else None
        return replace(self, for_encoder=config.is_encoder_decoder, classifier_pad=pad)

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
            raise BadRecord(f"the chat template ({self.name}) refuses this conversation: {first_line(error)}") from None

    def write(self, turns: list[Turn], options: dict[str, Any], ask: bool = False) -> str:
        return self.render([self.dialect.message(turn) for turn in turns], options, ask)

    def _try(self, dialect: Dialect, *turns: Turn, ask: bool = False) -> str:
        """A conversation of our own making, which the template is free to refuse."""
        for question in _QUESTIONS if self.name else ():
            try:
                return self.render([dialect.message(turn) for turn in (*question, *turns)], {}, ask)
            except BadRecord:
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
        return self._try(self.dialect, ask=True).removeprefix(self._try(self.dialect))

    @cached_property
    def closing(self) -> str:
        """What the template writes after a last answer."""
        _, found, closing = self._try(self.dialect, _ANSWER).rpartition(_ANSWER.text)
        return closing if found else ""

    @cached_property
    def markers(self) -> dict[str, int]:
        """The tokens that are never split."""
        return {token.content: number for number, token in self.tokenizer.added_tokens_decoder.items()}

    def opens_with_marker(self, text: str) -> bool:
        return (tag := TAG.match(text)) is not None and tag[0] in self.markers

    def opens_reasoning(self, text: str) -> bool:
        """Or a channel, or anything else that has a token of its own."""
        text = text.lstrip()
        return text.startswith(f"<{self.dialect.reasoning_tag}>") or self.opens_with_marker(text)

    @cached_property
    def thinking_switch(self) -> str | None:
        """The variable that, set to true, keeps the template from closing reasoning in the prompt."""
        for name in sorted(word for word in self._words if "think" in word or "reason" in word):
            prompt = replace(self, variables=self.variables | {name: True})._try(self.dialect, ask=True)
            if prompt and not prompt.rstrip().endswith(f"</{self.dialect.reasoning_tag}>"):
                return name
        return None

    def template_stops(self) -> list[int]:
        """The token that ends an answer, and the one that ends a tool call."""
        if not (ends_turn := self._markers_in(self.closing)[:1]):
            # Some templates leave it to the next speaker's marker.
            following = self._try(self.dialect, _ANSWER, *_QUESTIONS[0]).partition(_ANSWER.text)[2]
            return [
                number
                for number in self._markers_in(following)[:1]
                if following.lstrip().startswith(self._name(number))
            ]
        call = self._try(self.dialect, Turn(ASSISTANT, "", calls=[probe_call()])).rstrip()
        if not self.dialect.writes_calls or ends_turn[0] in self._markers_in(call.rpartition(PROBE_WORD)[2]):
            return ends_turn
        return ends_turn + [number for number in self._markers_in(call)[-1:] if call.endswith(self._name(number))]

    def _name(self, token: int) -> str:
        return self.tokenizer.convert_ids_to_tokens(token)

    def _markers_in(self, text: str) -> list[int]:
        # A piece that the vocabulary lacks is encoded as the unknown token, which is no marker.
        written = {number for marker, number in self.markers.items() if marker.strip() and marker in text}
        return [token for token in self.encode([text])[0].ids if token in written]

    def answer_text(self, ids: list[int], after: list[int] | None = None) -> str:
        """What a model wrote, with all markers but a last stop token. `after` is a plain prompt that it continues."""
        ids = ids[:-1] if ids and ids[-1] in self.stop_ids else ids
        # SentencePiece drops a space at the start of whatever it decodes.
        context = [] if self.for_encoder or not after else after
        decode = self.tokenizer.backend_tokenizer.decode
        before, whole = (decode(tokens, skip_special_tokens=False) for tokens in (context, context + ids))
        return whole[len(before) :]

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
        tokenizer = self.tokenizer
        # tokenizer_config.json's `split_special_tokens` is the one setting that `to_str` leaves out.
        vocabulary = [
            tokenizer.backend_tokenizer.to_str(),
            tokenizer.special_tokens_map,
            tokenizer.split_special_tokens,
        ]
        tokens = [self.bos, self.stop_ids, self.reward_pad_id, self.for_encoder]
        return digest_json([vocabulary, tokens, self.name, self.template, dated, self.variables, self.wraps_text])


@cache
def _dated(template: str, date: str) -> str:
    """Write the date into a template that asks for today's, so that a run renders alike on any day."""
    today = datetime.fromisoformat(date)
    return re.sub(r"""strftime_now\(\s*(['"])(.*?)\1\s*\)""", lambda call: repr(today.strftime(call[2])), template)


def load_renderer(job: Job, source: str, date: str) -> Renderer:
    """`source` has the tokenizer: the model, an adapter, or a run's own copy."""
    data = job.dataset
    as_published = data.tokenizer == "published"
    tokenizer = load_tokenizer(source, as_published)
    if not tokenizer.is_fast or tokenizer.eos_token_id is None or len(tokenizer) <= len(tokenizer.all_special_ids):
        raise Refused(f"{source} needs a tokenizer.json, and an EOS token.")
    folders = [source, job.model] if (Path(source) / "adapter_config.json").is_file() else [source]
    for folder in folders if as_published else ():
        # A model that also reads images may keep its template with its processor.
        if tokenizer.chat_template is None and (path := model_file(folder, "chat_template.json")):
            tokenizer.chat_template = template_in(path, "model")
    set_special_tokens(tokenizer, data.special_tokens)
    probe = tokenizer("a").input_ids
    bos = probe[:1] if len(probe) > 1 and probe[0] == tokenizer.bos_token_id else []
    size, own_eos = len(tokenizer), tokenizer.eos_token_id
    name, special = set_template(tokenizer, data.chat_template, bool(bos))
    listed = job.lora.trainable_tokens
    trained = special if listed == "auto" else [token_id(tokenizer, token) for token in listed]
    added = list(range(size, len(tokenizer)))
    if tokenizer.pad_token is None:
        tokenizer.pad_token = tokenizer.eos_token
    wraps = name is not None and not (data.literal and data.chat_template == "auto")
    renderer = Renderer(
        tokenizer, name, wraps, date, bos, added, sorted({*trained, *added}), [], data.chat_template_kwargs
    )
    ids, renderer.stop_strings = declared_stops(folders, size)
    own = renderer.template_stops()
    renderer.stop_ids = list(dict.fromkeys([*own[:1], tokenizer.eos_token_id, own_eos, *own[1:], *ids]))
    if not own and (marker := TAG.search(renderer.closing)):
        renderer.stop_strings.append(marker[0])
    return renderer
