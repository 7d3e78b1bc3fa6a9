"""Each format gives the ids of its plain equivalent."""

import json
from pathlib import Path

import pytest

import neuron_po
from neuron_po import Refused
from tests.support.data import assistant, ids_of, user

SYSTEM = {"role": "system", "content": "be good"}
ASKED = [SYSTEM, user("what"), assistant("a cat"), user("why\nnow")]
GOOD, BAD = assistant("it is red"), assistant("it is blue")
PAIR = {"prompt": ASKED, "chosen": [GOOD], "rejected": [BAD]}
SHAREGPT = [
    {"from": who, "value": turn["content"]} for who, turn in zip(("human", "gpt", "human"), ASKED[1:], strict=True)
]


def parts(turn):
    return turn | {"content": [{"text": turn["content"]}]}


PAIRS = {
    "implicit": {"chosen": [*ASKED, GOOD], "rejected": [*ASKED, BAD]},
    "alpaca": {
        "system": "be good",
        "history": [["what", "a cat"]],
        "instruction": "why",
        "input": "now",
        "output": "x",
        "chosen": "it is red",
        "rejected": "it is blue",
    },
    "sharegpt": {
        "system": "be good",
        "conversations": SHAREGPT,
        "chosen": {"from": "gpt", "value": "it is red"},
        "rejected": {"from": "gpt", "value": "it is blue"},
    },
    "openai": {"input": {"messages": ASKED, "tools": []}, "preferred_output": [GOOD], "non_preferred_output": [BAD]},
    "nova": {
        "system": [{"text": "be good"}],
        "messages": [
            *map(parts, ASKED[1:]),
            {
                "role": "assistant",
                "candidates": [
                    parts(BAD) | {"preferenceLabel": "non-preferred"},
                    parts(GOOD) | {"preferenceLabel": "preferred"},
                ],
            },
        ],
    },
    "ultrafeedback": {
        "prompt": "why\nnow",
        "chosen": [*ASKED, GOOD],
        "rejected": [*ASKED, BAD],
        "messages": [*ASKED, GOOD],
        "score_chosen": 9,
    },
    "swift": {"messages": [*ASKED, GOOD], "rejected_response": "it is blue"},
    "nemo": {"prompt": ASKED, "chosen_response": "it is red", "rejected_response": "it is blue"},
    "llama-factory v1": {
        f"{side}_messages": [
            turn | {"content": [{"type": "text", "value": turn["content"]}], "loss_weight": float(turn is answer)}
            for turn in (*ASKED, answer)
        ]
        for side, answer in (("chosen", GOOD), ("rejected", BAD))
    },
    "swift, whole": {"messages": [*ASKED, GOOD], "rejected_messages": [*ASKED, BAD]},
    "exchanges": {
        side: [{"system": "be good", "human": "what", "assistant": "a cat"}, {"human": "why\nnow", "assistant": text}]
        for side, text in (("chosen", "it is red"), ("rejected", "it is blue"))
    },
    "vertex": {
        "systemInstruction": {"role": "user", "parts": [{"text": "be good"}]},
        "contents": [
            {"role": role, "parts": [{"text": turn["content"]}]}
            for role, turn in zip(("user", "model", "user"), ASKED[1:], strict=True)
        ],
        "completions": [
            {"score": score, "completion": {"role": "model", "parts": [{"text": turn["content"]}]}}
            for score, turn in enumerate((BAD, GOOD))
        ],
    },
    "instruction with context": {
        "system": "be good",
        "history": [["what", "a cat"]],
        "instruction": "why",
        "context": "now",
        "chosen": "it is red",
        "rejected": "it is blue",
    },
    "other names": {
        "context": [
            {"Speaker": who, "Text": turn["content"]}
            for who, turn in zip(("System", "Human:", "BOT", "user"), ASKED, strict=True)
        ],
        "chosen": {"from": "model", "content": [{"type": "text", "text": "it is red"}]},
        "rejected": "it is blue",
    },
}


@pytest.mark.parametrize("name", PAIRS)
def test_pair_formats(planned, name):
    assert planned([PAIRS[name]]).texts == planned([PAIR]).texts


def test_a_dotted_path_reaches_into_objects_and_the_rest_is_named(planned):
    record = {"inputs": {"question": "Q", "hint": "H"}, "outputs": [{"answer": "A"}]}
    made = planned([record], "sft", columns={"prompt": "inputs.question", "response": "outputs.0.answer"}, literal=True)
    assert made.texts == [("Q", "«A<|im_end|>»")] and made.unused == {"inputs.hint": 1}


@pytest.mark.parametrize(
    "record",
    [
        {"messages": [*ASKED, GOOD], "label": "TRUE"},
        {"context": ASKED, "answer": GOOD, "is_desirable": 1},
        {"system": "be good", "conversations": [*SHAREGPT, {"from": "gpt", "value": "it is red"}], "kto_tag": True},
        {"messages": ASKED, "response": "it is red", "label": 1.0},
    ],
)
def test_vote_formats(job, record):
    plain = {"prompt": ASKED, "completion": [GOOD], "label": True}
    assert ids_of(job("kto", shape=[1, 256], dataset__train=[record])) == ids_of(
        job("kto", shape=[1, 256], dataset__train=[plain])
    )


def test_pairs_given_to_kto_become_two_votes(job):
    votes = [{"prompt": "a", "completion": " yes", "label": True}, {"prompt": "a", "completion": " no", "label": False}]
    assert ids_of(job("kto", dataset__train=[{"prompt": "a", "chosen": " yes", "rejected": " no"}])) == ids_of(
        job("kto", dataset__train=votes)
    )


def test_transcripts_give_the_tokens_of_their_turns(planned, chat):
    prompt = "\n\nHuman: what\n\nAssistant: a cat\n\nHuman: why\nnow\n\nAssistant:"
    explicit = {"prompt": prompt, "chosen": " it is red", "rejected": " it is blue"}
    implicit = {side: prompt + explicit[side] for side in ("chosen", "rejected")}
    turns = PAIR | {"prompt": ASKED[1:]}
    expected = planned([turns]).texts
    rendered = {
        side: chat.tokenizer.apply_chat_template(turns["prompt"] + turns[side], tokenize=False)
        for side in ("chosen", "rejected")
    }
    for record in (explicit, implicit, rendered, rendered | {"prompt": "why"}):
        assert planned([record], chat_template="model").texts == expected
    assert planned([implicit], literal=True).texts == [(prompt, "« it is red<|im_end|>»", "« it is blue<|im_end|>»")]


def test_a_mapped_column_may_hold_a_string_a_turn_or_turns(job):
    records = [
        {"Q": asked, "good": "it is red", "bad": [BAD], "prompt": "unused"}
        for asked in ("why", user("why"), [user("why")])
    ]
    mapped = job(dataset__train=records, dataset__columns={"prompt": "q", "chosen": "good", "rejected": "bad"})
    assert (
        ids_of(mapped)
        == ids_of(job(dataset__train=[{"prompt": [user("why")], "chosen": [GOOD], "rejected": [BAD]}])) * 3
    )


@pytest.mark.parametrize(
    ("objective", "record", "lines"),
    [
        (
            "dpo",
            {"question": "a", "query": "b", "chosen": " c", "rejected": " d"},
            [{"prompt": "question", "context": "query"}, {"prompt": "query", "context": "question"}],
        ),
        (
            "kto",
            {"prompt": "a", "chosen": " c", "rejected": " d", "response": " e", "label": 1},
            [{"rejected": "rejected"}, {"label": "label"}],
        ),
        (
            "sft",
            {"messages": [user("a"), GOOD], "prompt": "b", "response": " c"},
            [{"messages": "messages"}, {"response": "response"}],
        ),
    ],
)
def test_two_readings_are_refused_with_a_working_line_for_each(job, objective, record, lines):
    with pytest.raises(Refused) as refusal:
        ids_of(job(objective, dataset__train=[record]))
    assert str(refusal.value).splitlines()[1:] == [
        f"  dataset.columns: {json.dumps(line).replace(chr(34), '')}" for line in lines
    ]
    first, second = (ids_of(job(objective, dataset__train=[record], dataset__columns=line)) for line in lines)
    assert first and second and first != second


@pytest.mark.parametrize(
    ("objective", "record", "layout"),
    [
        ("dpo", PAIRS["nemo"], "pair: chosen from chosen_response, prompt, rejected from rejected_response"),
        ("dpo", PAIRS["nova"], "Nova candidates: messages, system"),
        ("kto", PAIRS["swift"], "conversation and rejected: messages, rejected from rejected_response"),
        ("sft", {"messages": [*ASKED, GOOD]}, "conversation: messages"),
    ],
)
def test_the_plan_names_the_format(planned, objective, record, layout):
    assert planned([record], objective).summary["layouts"] == {f"{layout}; as chat turns": 1}


def test_labels_are_parsed_strictly(job):
    def votes(*labels):
        return [{"prompt": "a", "completion": " b", "label": label} for label in labels]

    assert neuron_po.plan(job("kto", dataset__train=votes(True, 1, " True", "1", False, 0, "FALSE", "0", 0.0)))[
        "labels"
    ] == {"desirable": 4, "undesirable": 5}
    for label in ("yes", 2, -1, [True]):
        with pytest.raises(Refused, match=r"line 2: column 'label'.*dataset\.labels"):
            neuron_po.plan(job("kto", dataset__train=votes(True, label)))
    listed = job(
        "kto",
        dataset__train=votes("Up", -1, "down"),
        dataset__labels={"desirable": ["up"], "undesirable": ["DOWN", -1]},
    )
    assert [value for *_, value in ids_of(listed)] == [1, 0, 0]


@pytest.mark.parametrize(
    ("objective", "record", "message"),
    [
        ("dpo", {"prompt": "a", "completion": "b", "label": True}, "set type: kto"),
        ("sft", {"prompt": "a", "chosen": "b", "rejected": "c"}, "dataset.columns: {response: chosen}"),
        ("dpo", {"chosen": [user("a"), GOOD], "rejected": [user("b"), BAD]}, "share no prompt"),
        (
            "dpo",
            {"prompt": "c", "chosen": [user("a"), GOOD], "rejected": [user("a"), BAD]},
            "does not hold the record's prompt",
        ),
        ("sft", {"system": "be good", "prompt": "\n\nHuman: a\n\nAssistant:", "completion": " b"}, "would lose"),
        ("kto", {"messages": [user("a")], "label": 1}, "last turn must be the assistant's"),
        ("sft", {"messages": [{"role": "user", "content": [{"image": "a.png"}]}, GOOD]}, "only text"),
        ("reward", {"prompt": "a", "chosen": "b", "rejected": "c", "margin": "0,5"}, "column 'margin'"),
    ],
)
def test_a_record_that_cannot_be_read_says_why(job, objective, record, message):
    with pytest.raises(Refused) as refusal:
        ids_of(job(objective, dataset__train=[record]))
    assert message in str(refusal.value)


def test_turns_are_not_flattened_into_an_instruction(planned):
    records = [{"instruction": "S", "input": [user("Q")], "output": "A"}]
    with pytest.raises(Refused, match="prompt: input, system: instruction"):
        planned(records, "sft")
    given = planned([{"system": "S", "prompt": "Q", "completion": "A"}], "sft")
    assert planned(records, "sft", columns={"prompt": "input", "system": "instruction"}).texts == given.texts


@pytest.mark.parametrize(
    ("objective", "loss", "record", "extra"),
    [
        ("dpo", None, PAIR, {"finish_reason": "stop"}),
        ("sft", None, {"prompt": "Q", "completion": "A"}, {"contents": "chapter one"}),
        ("reward", {"type": "regression"}, {"prompt": "Q", "completion": "A", "score": 1}, {"outputs": ["B", "C"]}),
    ],
)
def test_a_column_that_only_has_a_roles_name_is_left_unused(planned, objective, loss, record, extra):
    made = planned([record | extra], objective, loss=loss)
    assert made.texts == planned([record], objective, loss=loss).texts and list(made.unused) == list(extra)


def test_a_source_has_its_own_columns_labels_and_system(job):
    Path("votes.csv").write_text("ask;said;mark\nQ;A;top\nR;B;flop\n")
    Path("more.jsonl").write_text(json.dumps({"prompt": "S", "completion": "C", "label": True}))
    own = {"columns": {"response": "said", "label": "mark"}, "labels": {"desirable": "top", "undesirable": "flop"}}

    def read(train):
        return ids_of(job("kto", shape=[1, 256], dataset__train=train, todays_defaults=True))

    with pytest.raises(Refused, match=r"prompt: NAME\} \(for this source alone"):
        read([own | {"path": "votes.csv"}, "more.jsonl"])
    own["columns"]["prompt"] = "ask"
    plain = [
        {"system": "be good", "prompt": "Q", "completion": "A", "label": True},
        {"system": "be good", "prompt": "R", "completion": "B", "label": False},
        {"prompt": "S", "completion": "C", "label": True},
    ]
    assert read([own | {"path": "votes.csv", "system": "be good"}, "more.jsonl"]) == read(plain)
