"""Which layout a row is in, and so which columns are its prompt and its answers."""

from dataclasses import dataclass
from itertools import chain
from typing import Any

from neuron_po.data.formats import rankings, winners
from neuron_po.data.formats.columns import NAMES, Columns
from neuron_po.data.formats.parts import text_of
from neuron_po.data.formats.prompt_columns import read_conversation, read_prompt, with_its_conversation
from neuron_po.data.formats.records import Answer
from neuron_po.data.formats.turns import ASSISTANT, TOOL, Content
from neuron_po.data.formats.values import decoded, spelling
from neuron_po.data.sources.raw import BadRecord, is_blank
from neuron_po.job import Job
from neuron_po.job.data import RANKING_ROLES

Options = dict[str, Any]


@dataclass(slots=True)
class RawExample:
    """A row's prompt and answers as it gives them: any may be a string or turns, and an answer a whole chat."""

    prompt: Content | None
    answers: list[Answer]
    is_ranking: bool = False


class Offers:
    def __init__(self, job: Job, input_joint: str) -> None:
        self.takes, self.data, self.input_joint = job.objective.takes, job.dataset, input_joint
        self.mapped = job.dataset.roles

    def read(self, columns: Columns, options: Options) -> RawExample:
        """Tools that come with the prompt are put in `options`."""
        offer = self._several(columns, options) if self._holds_several(columns) else self._single(columns, options)
        if offer.answers:
            _mark_unfinished(columns, offer)
        return offer

    def read_unordered(self, columns: Columns, options: Options) -> RawExample:
        """Every answer that a row lists, whatever it says of their order."""
        name = rankings.listed_column(columns)
        if name is None:
            raise columns.missing("responses")
        return self._beside(columns, options, rankings.read_unordered(columns, name))

    def read_any(self, columns: Columns, options: Options) -> RawExample:
        """For the prompt alone, whatever the objective takes. A row with no answer gets an empty one."""
        if columns.find("rejected") or rankings.has_candidates(columns):
            return self._pair(columns, options)
        if marks := winners.answer_columns(columns, self.data.winners):
            return self._contest(columns, options, winners.read_contestants(columns, marks))
        answer = Answer("", "response")
        prompt = with_its_conversation(columns, read_prompt(columns, options, self.input_joint))
        if prompt is None:
            if not columns.find("response"):
                raise columns.missing("prompt")
            return self._single(columns, options)
        if isinstance(prompt, list) and prompt and prompt[-1].role == ASSISTANT:
            return RawExample(prompt[:-1], [answer])
        return RawExample(prompt, [answer])

    def _holds_several(self, columns: Columns) -> bool:
        if self.takes.answers == 2:
            return True
        if not self.takes.splits_pairs:
            return self.takes.value == "score" and self._lists_scored_answers(columns)
        if {"label", "response"} & self.mapped:
            return False
        rejected, label = columns.find("rejected"), columns.find("label")
        if rejected and label and not {"chosen", "rejected"} & self.mapped:
            raise columns.ambiguous([{"rejected": rejected}, {"label": label}])
        if rejected or rankings.has_candidates(columns) or RANKING_ROLES & self.mapped:
            return True
        return not label and bool(rankings.listed_column(columns) or winners.answer_columns(columns, self.data.winners))

    def _lists_scored_answers(self, columns: Columns) -> bool:
        """An answer with its own score wins over a list that the job does not name."""
        if not RANKING_ROLES & self.mapped and columns.find("score") and _has_text_response(columns):
            return False
        return bool(rankings.listed_column(columns))

    def _several(self, columns: Columns, options: Options) -> RawExample:
        says_pair = columns.find("rejected") or {"chosen", "rejected"} & self.mapped or columns.is_null("rejected")
        if self.takes.value == "score" or RANKING_ROLES & self.mapped or self.data.winners or not says_pair:
            marks = winners.answer_columns(columns, self.data.winners)
            listed = rankings.listed_column(columns)
            if listed and "winner" not in self.mapped and not self.data.winners:
                return self._beside(columns, options, rankings.read_listed(columns, listed))
            if marks:
                return self._contest(columns, options, winners.read_contest(columns, marks, self.data.winners))
            if listed:
                count = rankings.count_listed(columns, listed)
                places = {str(place): f"{listed}.{place}" for place in range(count)}
                problem = f"it is not certain how the winner's column counts the answers in {listed!r}"
                raise winners.asking(columns, places, problem, str(columns.mapping["winner"]))
        return self._pair(columns, options)

    def _contest(self, columns: Columns, options: Options, answers: list[Answer]) -> RawExample:
        offer = self._beside(columns, options, answers)
        chats = winners.listed_chats(offer.prompt, answers)
        return RawExample(None, chats, is_ranking=True) if chats else offer

    def _pair(self, columns: Columns, options: Options) -> RawExample:
        if rankings.has_candidates(columns):
            return RawExample(*columns.read("messages", rankings.as_candidates), is_ranking=True)
        if not columns.find("rejected") and (columns.find("response") or columns.find("messages")):
            if columns.find("label") or columns.find("score"):
                hint = "For labelled answers, set type: kto; for scored ones, type: reward and loss.type: regression"
                raise BadRecord(f"is missing or null. {hint}", "rejected")
            if not columns.find("chosen"):
                raise BadRecord("is missing or null: the row has one answer. To imitate it, set type: sft", "rejected")
        if not columns.find("chosen") and "chosen" not in self.mapped and columns.find("rejected"):
            # ms-swift: the conversation, or `response`, holds the chosen answer.
            turns = read_conversation(columns) if columns.find("messages") else []
            if turns and turns[-1].role == ASSISTANT:
                rejected = rankings.read_side(columns, "rejected")
                whole = any(_is_whole_chat(answer) for answer in rejected)
                chosen = [Answer(turns if whole else turns[-1:], turns[-1].column)]
                return RawExample(None if whole else turns[:-1], _pair(chosen, rejected), is_ranking=True)
            if name := columns.find("response"):
                chosen = rankings.read_side(columns, "chosen", name)
                return self._beside(columns, options, _pair(chosen, rankings.read_side(columns, "rejected")))
        answers = _pair(rankings.read_side(columns, "chosen"), rankings.read_side(columns, "rejected"))
        _refuse_listed_turns(answers)
        # Beside a pair, such a column is a reference answer.
        for name in chain.from_iterable(NAMES["response"]):
            if name in columns.values and name not in columns.mapping.values():
                columns.dismiss(name)
        return self._beside(columns, options, answers)

    def _beside(self, columns: Columns, options: Options, answers: list[Answer]) -> RawExample:
        """The prompt that goes with several answers."""
        messages = columns.find("messages")
        whole = all(_is_whole_chat(answer) for answer in answers)
        if whole and messages and "messages" not in self.mapped and _ends_in_answer(columns, messages, answers):
            columns.mapping["messages"] = None
        if whole and _is_passage(columns):
            return RawExample(None, answers, is_ranking=True)
        prompt = read_prompt(columns, options, self.input_joint)
        if not whole:
            prompt = with_its_conversation(columns, prompt)
        return RawExample(prompt, answers, is_ranking=True)

    def _single(self, columns: Columns, options: Options) -> RawExample:
        response, messages = columns.find("response"), columns.find("messages")
        if messages and response and "messages" not in self.mapped and isinstance(decoded(columns.get(messages)), str):
            messages = None  # A text under a name such as `contents`.
        if messages and "response" not in self.mapped:
            turns = read_conversation(columns)
            is_answered = turns[-1].role == ASSISTANT
            if response and is_answered and "messages" not in self.mapped:
                if turns[-1].text != columns.get(response):
                    raise columns.ambiguous([{"messages": messages}, {"response": response}])
                columns.consumed.add(response)
            if is_answered or not response:
                _dismiss_repeated_prompt(columns, [turn.text for turn in turns])
                return RawExample(None, [Answer(turns, turns[-1].column)])
            if not columns.find("prompt") or "messages" in self.mapped:
                return RawExample(turns, [_response(columns)])
            columns.consumed.discard(columns.used.pop("messages"))
        if not response and "response" not in self.mapped:
            if self.takes.every_turn and columns.find("text"):
                return RawExample("", [Answer(columns.read("text", text_of), "text")])
            if "src" in columns.values and isinstance(
                renderer := read_prompt(columns, options, self.input_joint), list
            ):
                return RawExample(None, [Answer(renderer, "tgt")])
        if not _has_text_response(columns) and (name := rankings.listed_column(columns)) and response in (name, None):
            raise BadRecord("lists several answers, and this objective takes one. To rank them, set type: dpo", name)
        answer = _response(columns)
        prompt = read_prompt(columns, options, self.input_joint)
        if prompt is None and isinstance(answer.content, str):
            raise columns.missing("prompt")
        return RawExample(prompt if _is_whole_chat(answer) else with_its_conversation(columns, prompt), [answer])


def _has_text_response(columns: Columns) -> bool:
    name = columns.find("response")
    return name is not None and isinstance(columns.get(name), str)


def _response(columns: Columns) -> Answer:
    content = columns.text_or_turns("response")
    return Answer(content, columns.origin(columns.used["response"]).column)


def _pair(chosen: list[Answer], rejected: list[Answer]) -> list[Answer]:
    for place, answer in enumerate(chosen + rejected):
        answer.place, answer.rank = place, int(place >= len(chosen))
    return chosen + rejected


def _refuse_listed_turns(answers: list[Answer]) -> None:
    """Lists of strings that open alike are a conversation each, and not several answers."""
    chosen, rejected = ([answer for answer in answers if answer.rank == rank] for rank in (0, 1))
    if chosen[1:] and rejected[1:] and chosen[0].content == rejected[0].content:
        raise BadRecord(
            "is a list of texts that opens as the rejected one does. If they are turns, give each its role, "
            'as in {"role": "user", "content": "Hi"}',
            chosen[0].column,
        )


def _is_whole_chat(answer: Answer) -> bool:
    return isinstance(answer.content, list) and bool(answer.content) and answer.content[0].role not in (ASSISTANT, TOOL)


def _is_passage(columns: Columns) -> bool:
    """Whether the only column that could be the prompt is a `context` string, which whole chats need not hold."""
    is_context = "prompt" not in columns.mapping and columns.find("prompt") == "context"
    return is_context and isinstance(decoded(columns.get("context")), str)


def _ends_in_answer(columns: Columns, name: str, answers: list[Answer]) -> bool:
    """UltraFeedback's `messages` is the chosen chat again, and no prompt. Leave such a column out."""
    turns = read_conversation(columns)
    del columns.used["messages"]
    columns.consumed.remove(name)
    if turns[-1].role == ASSISTANT:
        is_copy = any(turns == answer.content for answer in answers)
        columns.dismiss(name, "" if is_copy else "The answers are whole chats; write it into them if it should count")
    return turns[-1].role == ASSISTANT


def _dismiss_repeated_prompt(columns: Columns, texts: list[str]) -> None:
    for name in chain.from_iterable(NAMES["prompt"]):
        if isinstance(value := columns.values.get(name), str) and any(value.strip() in text for text in texts):
            columns.dismiss(name)


def _mark_unfinished(columns: Columns, offer: RawExample) -> None:
    """`generate` says which answers ran into its limit, as OpenAI does."""
    name = columns.find("finish_reason")
    if name is None or is_blank(given := decoded(columns.get(name))):
        return
    reasons = given if isinstance(given, list) else [given]
    if len(reasons) <= max(answer.place for answer in offer.answers):
        if isinstance(given, list) or "finish_reason" in columns.mapping:
            raise BadRecord("needs one reason for each answer", name)
        return  # One reason beside several answers does not say whose it is.
    columns.read("finish_reason", lambda value, _: value, name)
    for answer in offer.answers:
        answer.finished = spelling(reasons[answer.place]) != "length"
