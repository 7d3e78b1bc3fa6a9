"""From an example's turns or strings to the text that is tokenized, and which of it is scored."""

from dataclasses import dataclass, field

from neuron_po.data.formats.notes import Notes
from neuron_po.data.formats.records import Answer, Record
from neuron_po.data.formats.transcripts import Transcripts
from neuron_po.data.formats.turns import ASSISTANT
from neuron_po.data.sources.raw import BadRecord
from neuron_po.data.tokenize.boundary import AnswerWriter, Segment
from neuron_po.data.tokenize.coverage import Coverage
from neuron_po.data.tokenize.prompt_record import prefill_turn
from neuron_po.data.tokenize.prompt_spans import Span, SpanFinder, transcript_spans
from neuron_po.data.tokenize.renderer import Renderer
from neuron_po.data.tokenize.tags import NEAR, TAG, words_end
from neuron_po.errors import Refused


@dataclass(slots=True)
class Texts:
    record: Record
    prompt: str
    spans: list[Span]
    prefill: str = ""
    """The end of `prompt` that lies inside the assistant's turn."""
    answers: list[list[Segment]] = field(default_factory=list)
    sampled: list[list[int] | None] = field(default_factory=list)
    """For each answer, the ids that it was sampled as, if those are to be trained."""
    columns: bytes = b""
    """For a prompt that has no answers: its record, as JSON."""
    scores_prompt: bool = False

    def score_prompt(self) -> None:
        if any(turn.role == ASSISTANT and not turn.trained for turn in self.record.turns):
            raise BadRecord("it marks a turn as not to be trained, and dataset.score_prompts trains every turn")
        self.scores_prompt = True


class TextBuilder:
    def __init__(self, renderer: Renderer, transcripts: Transcripts, is_reward_model: bool) -> None:
        """A reward model reads an answer at its end and never has to stop."""
        self.renderer, self.transcripts, self.is_reward_model = renderer, transcripts, is_reward_model
        self.span_finder = SpanFinder(renderer)
        self.can_stop = not set(renderer.encode([renderer.closing])[0].ids).isdisjoint(renderer.stop_ids)

    def prompt(self, record: Record, notes: Notes) -> Texts:
        """As generation would see it, with no answers."""
        if record.is_plain:
            is_transcript = self.transcripts.is_rendered(record.prompt)
            return Texts(record, record.prompt, transcript_spans(record.prompt) if is_transcript else [])
        coverage, options = Coverage(self.renderer, notes), record.template_options
        text = self.renderer.write(record.prompt, options, ask=True)
        spans = self.span_finder.find(record.prompt, options, text, coverage)
        coverage.check_options(options, text)
        prefill = record.prefill and self._writer(record, notes).opening(record.prompt, text, prefill_turn(record))
        return Texts(record, text + prefill, spans, prefill)

    def example(self, record: Record, notes: Notes) -> Texts:
        texts = self.prompt(record, notes)
        for answer in record.answers:
            sampled = self._sampled(record, answer)
            texts.sampled.append(sampled)
            if sampled is not None or record.is_plain:
                texts.answers.append([Segment(answer.content if sampled is None else "", True)])
            else:
                texts.answers.append(self._answer(texts, answer, notes))
        return texts

    def _writer(self, record: Record, notes: Notes) -> AnswerWriter:
        return AnswerWriter(self.renderer, record.template_options, Coverage(self.renderer, notes))

    def _sampled(self, record: Record, answer: Answer) -> list[int] | None:
        """None too if another tokenizer made the ids, or the text was edited since."""
        ids = answer.token_ids
        if not ids or self.is_reward_model or (not record.is_plain and len(answer.content) > 1):
            return None
        text = answer.content if record.is_plain else answer.content[0].text.removeprefix(record.prefill)
        if any(self.renderer.tokenizer.backend_tokenizer.id_to_token(token) is None for token in set(ids)):
            return None
        written, text = self.renderer.answer_text(ids).strip(), text.strip()
        # A stop string is left out of the text, and not of the ids.
        ends_in_stop_string = answer.finished and ids[-1] not in self.renderer.stop_ids
        return ids if written == text or (ends_in_stop_string and text and written.startswith(text)) else None

    def _answer(self, texts: Texts, answer: Answer, notes: Notes) -> list[Segment]:
        record, is_literal = texts.record, notes.data.literal
        turns = answer.content if is_literal else [self.renderer.dialect.with_reasoning(one) for one in answer.content]
        turn = turns[0]
        asked = texts.prompt.removesuffix(texts.prefill)
        is_cut_off = not answer.finished and not self.is_reward_model
        is_only_text = not (turns[1:] or turn.reasoning or turn.calls)
        is_in_reasoning = self.renderer.opens_reasoning(turn.text) or self._opens(asked)
        if is_only_text and is_in_reasoning and (is_cut_off or record.prefill) and not is_literal:
            # A template would take unfinished reasoning for the answer, or space it in its own way.
            segments = [Segment(turn.text.removeprefix(record.prefill) + self.renderer.closing, turn.trained)]
        else:
            segments = self._writer(record, notes).continuation(record.prompt, asked, turns)
            if texts.prefill:
                self._without_prefill(segments, texts.prefill)
        if is_cut_off:
            segments[-1].text = segments[-1].text.removesuffix(self.renderer.closing)
        elif not self.is_reward_model:
            if not self.can_stop:
                segments[-1].text = self._with_stop(segments[-1].text, notes)
            self._match_reasoning(texts, segments, notes)
        return segments

    def _without_prefill(self, segments: list[Segment], prefill: str) -> None:
        first = next(segment for segment in segments if segment.text)
        if not first.text.startswith(prefill.rstrip()):
            raise BadRecord(
                f"the chat template ({self.renderer.name}) writes something before the words that the prompt ends in, "
                "so the answer cannot continue them. Put those words into the answer"
            )
        first.text = first.text.removeprefix(prefill if first.text.startswith(prefill) else prefill.rstrip())

    def _with_stop(self, text: str, notes: Notes) -> str:
        name, eos = self.renderer.name, self.renderer.tokenizer.eos_token
        if marker := TAG.search(self.renderer.closing):
            # A model's own template is how it has learned to stop, and `stop_strings` has the marker.
            if name != "model" and not notes.data.literal:
                raise Refused(
                    f"dataset.chat_template: {name} ends an answer in {marker[0]}, which is no token of this model, so "
                    f"it would never stop. Set lora.trainable_tokens: ['{marker[0]}']"
                )
            return text
        if eos in text[words_end(text) :]:
            return text
        notes.cautions.add(f"the chat template ({name}) ends an answer in no stop token, so the model's {eos} is added")
        return text + eos

    def _opens(self, prompt: str) -> bool:
        """Whether a prompt ends by opening reasoning."""
        tag = self.renderer.dialect.reasoning_tag
        return tag is not None and prompt[-NEAR:].rstrip().endswith(f"<{tag}>")

    def _match_reasoning(self, texts: Texts, answer: list[Segment], notes: Notes) -> None:
        """A template's prompt may open reasoning, or close it at once. The answer must agree."""
        if not (tag := self.renderer.dialect.reasoning_tag) or notes.data.literal:
            return
        closing, first = f"</{tag}>", next((segment for segment in answer if segment.text), answer[0])
        if self._opens(texts.prompt) and closing not in first.text:
            # Or the answer would be trained as reasoning.
            first.text = f"\n{closing}\n\n{first.text}"
        elif not texts.prefill and texts.prompt[-NEAR:].rstrip().endswith(closing) and closing in first.text:
            remedy = "Take the reasoning out, or set dataset.chat_template to one that allows it"
            if switch := self.renderer.thinking_switch:
                remedy = f"Turn thinking on, with dataset.chat_template_kwargs: {{{switch}: true}}"
            raise BadRecord(
                f"the chat template ends the prompt in {closing}, and the answer reasons after it. {remedy}"
            )
