"""The named formats. Each has a test, which only looks at a record, and a parser. The first that matches reads it."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from itertools import chain
from typing import Any

from neuron_po.data.formats import rankings, winners
from neuron_po.data.formats.columns import NAMES, Columns
from neuron_po.data.formats.notes import Origin
from neuron_po.data.formats.parts import text_of
from neuron_po.data.formats.prompt_columns import has_sources_and_targets, read_prompt, with_its_conversation
from neuron_po.data.formats.records import Answer, RawExample, is_whole_chat
from neuron_po.data.formats.turns import ASSISTANT, Content, as_turns, looks_like_turns, written_turns
from neuron_po.data.formats.values import decoded
from neuron_po.data.sources.raw import BadRecord
from neuron_po.job.data import RANKING_ROLES
from neuron_po.objectives.base import Takes

GENERATED_COLUMNS = ("responses", "finish_reasons", "scores", "token_ids", "logprobs")
"""What `generate` and `rank` write beside a prompt."""
_SIDES = {"chosen", "rejected"}


@dataclass(frozen=True)
class Format:
    name: str
    matches: Callable[[Columns], object]
    parse: Callable[[Columns], RawExample]


def choose(columns: Columns, takes: Takes) -> Format:
    formats: tuple[Format, ...]
    if takes.answers == 2:
        formats = SEVERAL_ANSWERS
    elif takes.splits_pairs:
        formats = ONE_ANSWER if _is_vote(columns) else (*SEVERAL_ANSWERS, *ONE_ANSWER)
    elif takes.every_turn:
        formats = (GENERATED, BEST_OF_LIST, CONVERSATION, TEXT, ERNIE, COMPLETION)
    else:
        formats = (GENERATED, SCORED_LIST, *ONE_ANSWER)
    if found := first_match(columns, formats):
        return found
    raise _no_pair(columns) if takes.answers == 2 else _no_answer(columns, takes)


def first_match(columns: Columns, formats: tuple[Format, ...]) -> Format | None:
    return next((one for one in formats if one.matches(columns)), None)


def columns_to_read(columns: Columns) -> Columns:
    """`generate` passes the prompts' other columns on, whatever their names. They say nothing of the new answers."""
    if not GENERATED.matches(columns):
        return columns
    names = ("prompt", "tools", "chat_template_kwargs", *GENERATED_COLUMNS)
    return columns.only(names, roles=("responses", "scores", "ranks", "weight", "train", "skip"))


def _is_vote(columns: Columns) -> bool:
    if {"label", "response"} & columns.mapped:
        return True
    rejected, label = columns.find("rejected"), columns.find("label")
    if rejected and label and not _SIDES & columns.mapped:
        raise columns.ambiguous([{"rejected": rejected}, {"label": label}])
    return bool(label) and not (rejected or rankings.has_candidates(columns) or RANKING_ROLES & columns.mapped)


def _no_pair(columns: Columns) -> BadRecord:
    if not columns.find("chosen") and (columns.find("response") or columns.find("messages")):
        return columns.missing(
            "rejected",
            "With one answer a record, set type: kto for labels, type: reward and loss.type: regression for scores, "
            "or type: sft to imitate it",
        )
    roles = ("rejected",) if columns.find("chosen") else ("chosen", "rejected")
    return columns.missing(
        roles[0],
        f"If other columns hold the pair, set {columns.setting(dict.fromkeys(roles, 'NAME'))}\n"
        f"If a column says which answer won, set\n{winners.settings(columns, 'NAME', ['NAME', 'NAME'])}",
    )


def _no_answer(columns: Columns, takes: Takes) -> BadRecord:
    if name := rankings.listed_column(columns):
        remedy = f"To imitate the best, set {columns.setting({'scores': 'NAME'})}\nTo rank them, set type: dpo"
        return BadRecord(f"lists several answers, and nothing says which to take. {remedy}", name)
    if takes.every_turn and (name := columns.find("chosen")):
        return columns.missing("response", f"To imitate the chosen answer, set {columns.setting({'response': name})}")
    is_chat = "messages" in columns.mapped or (columns.likely("messages") and not columns.find("prompt"))
    return columns.missing("messages" if is_chat and "response" not in columns.mapped else "response")


# Lists of answers


def _is_generated(columns: Columns) -> bool:
    has_columns = "prompt" in columns.values and all(
        isinstance(decoded(columns.get(name)), list) for name in ("responses", "finish_reasons")
    )
    names_other_answers = columns.mapped & {*_SIDES, "response", "label", "winner"}
    is_meant = columns.mapping.get("responses", "responses") == "responses" and not names_other_answers
    return has_columns and is_meant and not columns.data.literal


def _generated(columns: Columns) -> RawExample:
    example = _list(columns, is_sampled=True)
    columns.dismiss("logprobs")
    if columns.get("token_ids") is not None:
        count = len(rankings.listed_items(columns, "responses"))
        ids = columns.read("token_ids", lambda value, _: rankings.as_token_ids(value, count), "token_ids")
        for answer in example.answers:
            answer.token_ids = ids[answer.place]
    return example


def _is_list(columns: Columns) -> bool:
    return not _is_plain_pair(columns) and not _names_a_winner(columns) and bool(rankings.listed_column(columns))


def _is_scored_list(columns: Columns) -> bool:
    """An answer with its own score wins over a list that the job does not name."""
    has_own = columns.find("score") and _has_text_response(columns)
    return bool((RANKING_ROLES & columns.mapped or not has_own) and rankings.listed_column(columns))


def _has_a_best_answer(columns: Columns) -> bool:
    if RANKING_ROLES & columns.mapped:
        return True
    name = rankings.listed_column(columns)
    if not name or columns.find("response") not in (None, name) or not rankings.order_column(columns, name):
        return False
    return not _is_answered(columns) and not _is_text(columns)


def _list(columns: Columns, is_sampled: bool = False) -> RawExample:
    answers = rankings.read_listed(columns, _listed(columns), is_sampled)
    return replace(_with_prompt(columns, answers), is_sampled=is_sampled)


def _unordered_list(columns: Columns) -> RawExample:
    answers = rankings.read_unordered(columns, _listed(columns), is_sampled=True)
    return replace(_with_prompt(columns, answers), is_sampled=True)


def _listed(columns: Columns) -> str:
    if name := rankings.listed_column(columns):
        return name
    raise columns.missing("responses")


# A column for each answer, and a winner


def _names_a_winner(columns: Columns) -> bool:
    return "winner" in columns.mapped or bool(columns.data.winners)


def _has_winner(columns: Columns) -> bool:
    is_asked = _names_a_winner(columns)
    return is_asked or (not _is_plain_pair(columns) and bool(winners.answer_columns(columns)))


def _winner(columns: Columns) -> RawExample:
    if winners.answer_columns(columns):
        return _arena(columns, winners.read_ranked(columns))
    if listed := rankings.listed_column(columns):
        answers = [f"{listed}.{place}" for place in range(len(rankings.listed_items(columns, listed)))]
    else:
        answers = [columns.find(role) or "NAME" for role in ("chosen", "rejected")]
    problem = "it is not certain which answer each value of the winner's column stands for"
    raise winners.asking(columns, answers, problem, str(columns.mapping["winner"]))


def _arena(columns: Columns, answers: list[Answer]) -> RawExample:
    example = _with_prompt(columns, answers)
    chats = winners.listed_chats(example.prompt, answers)
    return RawExample(None, chats, is_ranking=True) if chats else example


# Pairs


def _is_pair(columns: Columns) -> bool:
    return bool(columns.find("rejected") or _SIDES & columns.mapped)


def _is_plain_pair(columns: Columns) -> bool:
    """Rather than a list or a winner that the record also has."""
    is_pair = _is_pair(columns) or columns.is_null("rejected")
    return is_pair and not RANKING_ROLES & columns.mapped and not columns.data.winners


def _lacks_chosen(columns: Columns) -> bool:
    return bool(columns.find("rejected")) and not columns.find("chosen") and "chosen" not in columns.mapped


def _pair(columns: Columns) -> RawExample:
    chosen, rejected = rankings.read_side(columns, "chosen"), rankings.read_side(columns, "rejected")
    if chosen[1:] and rejected[1:] and chosen[0].content == rejected[0].content:
        raise BadRecord(
            "is a list of texts that opens as the rejected one does. If they are turns, give each its role, "
            'as in {"role": "user", "content": "Hi"}',
            chosen[0].column,
        )
    return _with_prompt(columns, _ranked_sides(chosen, rejected))


def _conversation_and_rejected(columns: Columns) -> RawExample:
    turns, rejected = columns.read_conversation(), rankings.read_side(columns, "rejected")
    prompt, chosen = (None, turns) if any(map(is_whole_chat, rejected)) else (turns[:-1], turns[-1:])
    return RawExample(prompt, _ranked_sides([Answer(chosen, turns[-1].column)], rejected), is_ranking=True)


def _response_and_rejected(columns: Columns) -> RawExample:
    chosen = rankings.read_side(columns, "chosen", columns.find("response"))
    return _with_prompt(columns, _ranked_sides(chosen, rankings.read_side(columns, "rejected")))


def _nova(columns: Columns) -> RawExample:
    return RawExample(*columns.read("messages", rankings.as_candidates), is_ranking=True)


def _ranked_sides(chosen: list[Answer], rejected: list[Answer]) -> list[Answer]:
    for place, answer in enumerate(chosen + rejected):
        answer.place, answer.rank = place, int(place >= len(chosen))
    return chosen + rejected


def _with_prompt(columns: Columns, answers: list[Answer]) -> RawExample:
    """The prompt that goes with several answers."""
    if not all(map(is_whole_chat, answers)):
        return RawExample(with_its_conversation(columns, read_prompt(columns)), answers, is_ranking=True)
    # UltraFeedback's `messages` is the chosen chat again, and whole chats need not hold a passage in `context`.
    is_copy = "messages" not in columns.mapped and _is_answered(columns)
    is_context = "prompt" not in columns.mapping and columns.find("prompt") == "context"
    is_passage = is_context and isinstance(decoded(columns.get("context")), str)
    is_apart = "prompt" not in columns.mapped and (is_copy or is_passage)
    return RawExample(None if is_apart else read_prompt(columns), answers, is_ranking=True)


# One answer


def _is_answered(columns: Columns) -> bool:
    return bool(columns.conversation) and columns.conversation[-1].role == ASSISTANT


def _has_text_response(columns: Columns) -> bool:
    return isinstance(columns.get(columns.find("response") or ""), str)


def _is_conversation(columns: Columns) -> bool:
    name = columns.find("messages")
    if not name or "response" in columns.mapped:
        return False
    if not columns.find("response"):
        return not columns.find("chosen") or _is_answered(columns) or columns.data.literal
    is_text = "messages" not in columns.mapped and isinstance(decoded(columns.get(name)), str)  # such as `contents`
    return not is_text and _is_answered(columns)


def _conversation(columns: Columns) -> RawExample:
    turns = columns.read_conversation()
    if (response := columns.find("response")) and "messages" not in columns.mapped:
        if turns[-1].text != columns.get(response):
            raise columns.ambiguous([{"messages": columns.used["messages"]}, {"response": response}])
        columns.consumed.add(response)
    for name in chain.from_iterable(NAMES["prompt"]):
        if isinstance(value := columns.get(name), str) and any(value.strip() in turn.text for turn in turns):
            columns.dismiss(name)
    return RawExample(None, [Answer(turns, turns[-1].column)])


def _lacks_response(columns: Columns) -> bool:
    return not columns.find("response") and "response" not in columns.mapped


def _is_text(columns: Columns) -> bool:
    return _lacks_response(columns) and bool(columns.find("text"))


def _text(columns: Columns) -> RawExample:
    content = columns.read("text", _as_text)
    return RawExample("" if isinstance(content, str) else None, [Answer(content, "text")])


def _as_text(value: Any, origin: Origin) -> Content:
    turns = written_turns(value, origin) if isinstance(value, str) else value if looks_like_turns(value) else []
    return as_turns(turns, origin) if turns and not origin.notes.data.literal else text_of(value, origin)


def _is_ernie(columns: Columns) -> bool:
    return _lacks_response(columns) and has_sources_and_targets(columns) and not columns.find("prompt")


def _is_completion(columns: Columns) -> bool:
    name = columns.find("response")
    return bool(name) and (_has_text_response(columns) or rankings.listed_column(columns) != name)


def _completion(columns: Columns) -> RawExample:
    answer = Answer(columns.text_or_turns("response"), columns.origin(columns.used["response"]).column)
    prompt = read_prompt(columns)
    if prompt is None and isinstance(answer.content, str):
        raise columns.missing("prompt")
    return RawExample(prompt if is_whole_chat(answer) else with_its_conversation(columns, prompt), [answer])


# No answer


def _has_prompt(columns: Columns) -> bool:
    return bool(columns.find("prompt") or columns.find("messages") or has_sources_and_targets(columns))


def _has_answer_columns(columns: Columns) -> bool:
    names = winners.answer_columns(columns).values()
    return bool(names) and all(isinstance(columns.get(name), str | list) for name in names)


def _prompt(columns: Columns) -> RawExample:
    """A conversation's own answer is replaced, where a prompt's last assistant turn is continued."""
    prompt = with_its_conversation(columns, read_prompt(columns))
    if prompt is None:
        raise columns.missing("prompt")
    is_whole = "messages" in columns.used or has_sources_and_targets(columns) or columns.data.literal
    if is_whole and isinstance(prompt, list) and prompt and prompt[-1].role == ASSISTANT:
        return RawExample(None, [Answer(prompt, prompt[-1].column)])
    return RawExample(prompt, [Answer("", "response")])


GENERATED = Format("generated answers", _is_generated, _generated)
LIST = Format("list of answers", _is_list, _list)
SCORED_LIST = Format("list of answers", _is_scored_list, _list)
BEST_OF_LIST = Format("best of a list", _has_a_best_answer, _list)
UNORDERED_LIST = Format("list of answers", rankings.listed_column, _unordered_list)
WINNER = Format("answers and a winner", _has_winner, _winner)
NOVA = Format("Nova candidates", rankings.has_candidates, _nova)
CONVERSATION_AND_REJECTED = Format(
    "conversation and rejected", lambda c: _lacks_chosen(c) and _is_answered(c), _conversation_and_rejected
)
RESPONSE_AND_REJECTED = Format(
    "response and rejected", lambda c: _lacks_chosen(c) and c.find("response"), _response_and_rejected
)
PAIR = Format("pair", _is_pair, _pair)
CONVERSATION = Format("conversation", _is_conversation, _conversation)
TEXT = Format("text", _is_text, _text)
ERNIE = Format("ERNIE conversation", _is_ernie, lambda c: RawExample(None, [Answer(read_prompt(c), "tgt")]))
COMPLETION = Format("prompt and completion", _is_completion, _completion)
UNRANKED = Format("unranked answers", _has_answer_columns, lambda c: _arena(c, winners.read_answers(c)))
PROMPT = Format("prompt", _has_prompt, _prompt)

PAIRS = (NOVA, CONVERSATION_AND_REJECTED, RESPONSE_AND_REJECTED, PAIR)
SEVERAL_ANSWERS = (GENERATED, LIST, WINNER, *PAIRS)
ONE_ANSWER = (CONVERSATION, ERNIE, COMPLETION)
WITH_A_PROMPT = (*PAIRS, UNRANKED, PROMPT, COMPLETION)
