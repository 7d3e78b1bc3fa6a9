"""From an example's turns or strings to the text that is tokenized, and which of it is scored."""

from dataclasses import dataclass

from neuron_po.data.formats.notes import Notes
from neuron_po.data.formats.records import Record
from neuron_po.data.formats.transcripts import Transcripts
from neuron_po.data.formats.turns import ASSISTANT
from neuron_po.data.sources.raw import BadRecord
from neuron_po.data.tokenize.accounting import Accounts
from neuron_po.data.tokenize.boundary import AnswerWriter, Stretch
from neuron_po.data.tokenize.prompt_spans import Span, SpanFinder, transcript_spans
from neuron_po.data.tokenize.renderer import Renderer
from neuron_po.data.tokenize.tags import NEAR, TAG, words_end


@dataclass(slots=True)
class Texts:
    record: Record
    prompt: str
    spans: list[Span]
    answers: list[list[Stretch]]
    columns: bytes = b""
    """For a prompt that has no answers: its record, as JSON."""
    scores_prompt: bool = False

    def score_prompt(self) -> None:
        turns = [] if self.record.is_plain else [*self.record.prompt, *self.record.answers[0].content]
        if any(turn.role == ASSISTANT and not turn.trained for turn in turns):
            raise BadRecord("it marks a turn as not to be trained, and dataset.score_prompts trains every turn")
        self.scores_prompt = True


class Texter:
    def __init__(self, renderer: Renderer, transcripts: Transcripts, is_reward_model: bool) -> None:
        """A reward model reads an answer at its end and never has to stop."""
        self.renderer, self.transcripts, self.is_reward_model = renderer, transcripts, is_reward_model
        self.span_finder = SpanFinder(renderer)
        closing = renderer.tokenizer.encode(renderer.closing, add_special_tokens=False)
        self.can_stop = not set(closing).isdisjoint(renderer.stop_ids)

    def prompt(self, record: Record, notes: Notes) -> tuple[str, list[Span]]:
        """As generation would see it."""
        if record.is_plain:
            return record.prompt, transcript_spans(record.prompt) if self.transcripts.is_rendered(record.prompt) else []
        accounts, options = Accounts(self.renderer, notes), record.template_options
        text = self.renderer.write(record.prompt, options, ask=True)
        spans = self.span_finder.find(record.prompt, options, text, accounts)
        accounts.check_options(options, text)
        return text, spans

    def example(self, record: Record, notes: Notes) -> Texts:
        prompt, spans = self.prompt(record, notes)
        if record.is_plain:
            return Texts(record, prompt, spans, [[Stretch(answer.content, True)] for answer in record.answers])
        writer = AnswerWriter(self.renderer, record.template_options, Accounts(self.renderer, notes))
        answers = [writer.continuation(record.prompt, prompt, answer.content) for answer in record.answers]
        for answer, stretches in zip(record.answers, answers, strict=True) if not self.is_reward_model else ():
            last = stretches[-1]
            if not answer.finished:
                last.text = last.text.removesuffix(self.renderer.closing)
                continue
            if not self.can_stop:
                last.text = self._with_stop(last.text, notes)
            self._check_reasoning(prompt, stretches, notes)
        return Texts(record, prompt, spans, answers)

    def _with_stop(self, text: str, notes: Notes) -> str:
        name, eos = self.renderer.name, self.renderer.tokenizer.eos_token
        if marker := TAG.search(self.renderer.closing):
            notes.cautions.add(
                f"the chat template ({name}) ends an answer in {marker[0]}, which is no token of this model, so "
                "answers have no stop token. List it in lora.trainable_tokens"
            )
            return text
        if eos in text[words_end(text) :]:
            return text
        notes.cautions.add(f"the chat template ({name}) ends an answer in no stop token, so the model's {eos} is added")
        return text + eos

    def _check_reasoning(self, prompt: str, answer: list[Stretch], notes: Notes) -> None:
        """A template's prompt may open reasoning, or close it at once. The answer should agree."""
        if not (tag := self.renderer.dialect.reasoning_tag):
            return
        opening, closing, end, first = f"<{tag}>", f"</{tag}>", prompt[-NEAR:].rstrip(), answer[0].text
        if end.endswith(opening) and closing not in first:
            notes.cautions.add(
                f"the prompt opens {opening} and the answer has no {closing}, so it is trained as reasoning. "
                f"Begin such answers with {closing}, or turn thinking off in dataset.chat_template_kwargs"
            )
        elif end.endswith(closing) and closing in first:
            notes.cautions.add(
                f"the prompt ends in {closing} and the answer reasons after it. "
                "Turn thinking on in dataset.chat_template_kwargs, such as with enable_thinking: true"
            )
