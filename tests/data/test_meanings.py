"""What plainly changes the training is honoured, or refused with settings that work."""

import json
import re

import pytest
import yaml

from neuron_po import Refused
from neuron_po.data.formats.parser import RecordParser
from neuron_po.data.formats.transcripts import Transcripts
from neuron_po.data.sources.raw import BadRecord, RawRecord
from neuron_po.job import Job
from tests.support.data import assistant, calling, system, user

PROSE = "Ann has the key."
PAIR = {"prompt": "Q", "chosen": "A", "rejected": "B"}
SINGLE = {"prompt": "Q", "completion": "A"}
CHAT = [user("Q"), assistant("A"), user("R"), assistant("B")]
TOOL = {"role": "tool", "content": "T"}
FUNCTION = {"name": "find", "parameters": {"type": "object"}}


def parser(kind, as_chat=True, **dataset):
    job = Job(type=kind, model="unused", dataset=dataset)
    return RecordParser(job, Transcripts("<|im_start|>assistant\n"), as_chat, as_chat)


def read(record, kind="dpo", **dataset):
    return parser(kind, **dataset).read(RawRecord("line 1", record))


def written(content):
    """`u:Q a:A`, with reasoning in <>, calls as () and untrained turns as `-a`."""
    if isinstance(content, str):
        return content
    return " ".join(
        "-" * (turn.role == "assistant" and not turn.trained)
        + f"{turn.role[0]}:{turn.reasoning and f'<{turn.reasoning}>'}{turn.text}"
        + "()" * len(turn.calls)
        for turn in content
    )


def shown(record, kind="dpo", **dataset):
    """Each example as `prompt [prefill] => answer | answer *weight =value`."""
    reading = read(record, kind, **dataset)
    return reading.dropped or "; ".join(
        f"{written(one.prompt)}{one.prefill and f' [{one.prefill}]'} => "
        + " | ".join(written(answer.content) for answer in one.answers)
        + (f" *{one.weight:g}" if one.weight != 1 else "")
        + (f" ={one.value:g}" if kind == "kto" else "")
        + (" +tools" if "tools" in one.template_options else "")
        for one in reading.records
    )


def refusal(record, kind="dpo", **dataset):
    with pytest.raises((Refused, BadRecord)) as caught:
        read(record, kind, **dataset)
    return str(caught.value)


def settings(message):
    """Each that a message gives, in order."""
    found = re.findall(r"dataset\.(\w+): (\{.*\}|\[.*\]|\w+)", message)
    return [{key: yaml.safe_load(value)} for key, value in found]


def voted(turns, **more):
    return {"messages": turns, "label": False} | more


def numbered(turns):
    return [turn | {"id": f"m{place}"} for place, turn in enumerate(turns)]


HH = "\n\nHuman: Q\n\nAssistant: A\n\nHuman: R\n\nAssistant:"
LLAMA = "<|begin_of_text|>" + "".join(
    f"<|start_header_id|>{role}<|end_header_id|>\n\n{text}"
    for role, text in (("system", "S<|eot_id|>"), ("user", "Q<|eot_id|>"), ("assistant", ""))
)
A_OR_B = {"prompt": "Q", "response_a": "A", "response_b": "B"}
EARLIER = "u:Q => a:A =0"
HONOURED = [
    ("dpo", {"prompt": HH, "chosen": " B", "rejected": " C"}, "u:Q a:A u:R => a:B | a:C"),
    ("dpo", {"chosen": f"{HH} B x", "rejected": f"{HH} B y"}, "u:Q a:A u:R => a:B x | a:B y"),
    ("dpo", {"prompt": f"{HH} So", "chosen": " B", "rejected": "rry"}, "u:Q a:A u:R [So] => a:So B | a:Sorry"),
    ("sft", {"prompt": HH, "completion": " B\n\nHuman: S\n\nAssistant: C"}, "u:Q a:A u:R => a:B u:S a:C"),
    ("sft", {"prompt": LLAMA, "completion": "A<|eot_id|>"}, "s:S u:Q => a:A"),
    ("sft", {"prompt": "<s>[INST] <<SYS>>\nS\n<</SYS>>\n\nQ [/INST]", "completion": " A </s>"}, "s:S u:Q => a:A"),
    ("dpo", PAIR | {"prompt": "S USER: Q ASSISTANT:"}, "s:S u:Q => a:A | a:B"),
    ("sft", SINGLE | {"prompt": "Rate:\n\nHuman: Q\n\nAssistant: A"}, "u:Rate:\n\nHuman: Q\n\nAssistant: A => a:A"),
    ("sft", {"text": json.dumps(CHAT[:2]), "system": json.dumps([system("S")])}, "s:S u:Q => a:A"),
    ("sft", {"messages": [json.dumps(turn) for turn in CHAT[:2]]}, "u:Q => a:A"),
    ("kto", voted(CHAT, loss_mask=[0, 1, 0, 0]), EARLIER),
    ("sft", {"text": f"{HH} B"}, f" => {HH} B"),
    ("dpo", PAIR | {"prompt": [user("Q"), assistant("So ")]}, "u:Q [So ] => a:So A | a:So B"),
    ("sft", {"prompt": [user("Q"), assistant("{")], "completion": "{}"}, "u:Q [{] => a:{}"),
    ("dpo", {"messages": CHAT[:2], "chosen": "A", "rejected": "B"}, "u:Q => a:A | a:B"),
    ("sft", {"prompt": [user("Q"), calling(), TOOL], "completion": "A"}, "u:Q a:() t:T => a:A"),
    ("dpo", PAIR | {"prompt": json.dumps(CHAT[:3]), "chosen": repr([assistant("C")])}, "u:Q a:A u:R => a:C | a:B"),
    ("sft", {"input": json.dumps({"messages": CHAT[:1]}), "output": "A"}, "u:Q => a:A"),
    ("sft", SINGLE | {"completion": '{"author": "Ann", "text": "Hi"}'}, 'u:Q => a:{"author": "Ann", "text": "Hi"}'),
    ("dpo", PAIR | {"sample_weight": 2}, "u:Q => a:A | a:B *2"),
    ("sft", {"messages": [user("Q"), assistant("A") | {"weight": 0.5}]}, "u:Q => a:A *0.5"),
    *(
        ("dpo", PAIR | flag, "marked not to be trained")
        for flag in ({"train": False}, {"Exclude": "yes"}, {"doNotTrain": 1}, {"use_for_training": "FALSE"})
    ),
    ("sft", {"messages": CHAT, "loss_mask": [0, 0, 0, 1]}, "u:Q -a:A u:R => a:B"),
    ("sft", {"messages": CHAT, "train": "[true, false]"}, "u:Q => a:A"),
    ("sft", {"messages": CHAT, "loss_mask": [1, 1, 1, 1]}, "u:Q => a:A u:R a:B"),
    ("sft", {"messages": [*CHAT[:3], CHAT[3] | {"skip_loss": True}]}, "u:Q => a:A"),
    ("sft", SINGLE | {"reasoning_content": "So"}, "u:Q => a:<So>A"),
    ("sft", {"messages": [user("Q"), assistant("A") | {"thought": PROSE}]}, f"u:Q => a:<{PROSE}>A"),
    ("dpo", A_OR_B | {"preferred": "B"}, "u:Q => a:B | a:A"),
    ("dpo", A_OR_B | {"human_choice": "Response B"}, "u:Q => a:B | a:A"),
    ("dpo", A_OR_B | {"best_response": "tie"}, "tied answers"),
    ("kto", SINGLE | {"rating": "down"}, "u:Q => a:A =0"),
    ("kto", SINGLE | {"user_feedback": "Thumbs Up"}, "u:Q => a:A =1"),
    ("kto", voted([*CHAT[:3], calling(), TOOL, assistant("B")]), "u:Q a:A u:R => a:() t:T a:B =0"),
    ("kto", voted(numbered(CHAT), meta={"target": "m1", "message_index": 2}), EARLIER),
    ("kto", voted(numbered(CHAT), parent_id="m1"), "u:Q a:A u:R => a:B =0"),
    ("kto", voted(CHAT, rated_message="A"), EARLIER),
    ("kto", voted([CHAT[0], CHAT[1] | {"feedback": {"score": -1}}, *CHAT[2:]]), EARLIER),
    ("kto", voted([CHAT[0], CHAT[1] | {"rated": True}, CHAT[2], CHAT[3] | {"rated": False}]), EARLIER),
    ("kto", {"conversation": CHAT, "index": "1", "value": "Dislike", "flag": ""}, EARLIER),
    ("kto", voted(CHAT, index=1, turn_index=3), "u:Q a:A u:R => a:B =0"),
    ("sft", {"prompt": "Q", "responses": ["A", "B", "C"], "scores": [1, 3, None]}, "u:Q => a:B"),
]


@pytest.mark.parametrize(("kind", "record", "expected"), HONOURED)
def test_what_is_certain_is_honoured(kind, record, expected):
    assert shown(record, kind) == expected


WITH_PASSAGE = f"u:{PROSE}\n\nQ => a:A | a:B"
AS_IT_IS = {"dpo": "u:Q => a:A | a:B", "sft": "u:Q => a:A"}
# For each: what the first setting of the refusal gives. The last gives the record without that place.
REFUSED = [
    ("dpo", PAIR | {"background": PROSE}, WITH_PASSAGE),
    ("dpo", PAIR | {"retrieved_docs": [PROSE]}, WITH_PASSAGE),
    ("dpo", PAIR | {"meta": {"Passage": PROSE}}, WITH_PASSAGE),
    ("dpo", {"chosen": CHAT[:2], "rejected": [CHAT[0], CHAT[3]], "context": PROSE}, WITH_PASSAGE),
    ("dpo", PAIR | {"sys_msg": PROSE}, f"s:{PROSE} u:Q => a:A | a:B"),
    ("dpo", PAIR | {"sytem": "Be brief"}, "s:Be brief u:Q => a:A | a:B"),
    ("dpo", PAIR | {"char": "You are a cat"}, "s:You are a cat u:Q => a:A | a:B"),
    ("dpo", PAIR | {"before": [user(PROSE), assistant("So")]}, f"u:{PROSE} a:So u:Q => a:A | a:B"),
    ("dpo", PAIR | {"api": json.dumps([FUNCTION])}, "u:Q => a:A | a:B +tools"),
    ("dpo", PAIR | {"Pair Importance": "0.5"}, "u:Q => a:A | a:B *0.5"),
    ("dpo", PAIR | {"info": {"wt": 3}}, "u:Q => a:A | a:B *3"),
    ("dpo", PAIR | {"is_valid": False}, "marked not to be trained"),
    ("dpo", PAIR | {"meta": {"deleted": 1}}, "marked not to be trained"),
    ("dpo", PAIR | {"chosen_thinking": PROSE}, f"u:Q => a:<{PROSE}>A | a:B"),
    ("dpo", PAIR | {"rejected_cot": PROSE}, f"u:Q => a:A | a:<{PROSE}>B"),
    ("sft", SINGLE | {"trace": "<think>So</think>"}, "u:Q => a:<So>A"),
    ("sft", SINGLE | {"is_correct": "no"}, "marked not to be trained"),
    ("sft", SINGLE | {"label": 0}, "marked not to be trained"),
]


@pytest.mark.parametrize(("kind", "record", "expected"), REFUSED)
def test_what_is_likely_is_refused_with_a_setting_that_reads_it_and_one_that_ignores_it(kind, record, expected):
    reading, *_, ignoring = settings(refusal(record, kind))
    assert shown(record, kind, **reading) == expected
    assert shown(record, kind, **ignoring) == AS_IT_IS[kind]
    assert shown(record, kind, literal=True) == AS_IT_IS[kind] and read(record, kind, **ignoring).notes.unused


@pytest.mark.parametrize(
    ("kind", "record", "expected"),
    [
        ("dpo", {"source": PROSE, "chosen": "The A", "rejected": "The B"}, f"u:{PROSE} => a:The A | a:The B"),
        ("dpo", {"frage": "Warum?", "chosen": "A", "rejected": "B"}, "u:Warum? => a:A | a:B"),
        ("sft", {"problem": "Q", "id": PROSE, "answer": "A"}, "u:Q => a:A"),
        ("sft", {"question": PROSE, "text": "A"}, f"u:{PROSE} => a:A"),
        ("sft", {"dialog": CHAT[:2]}, "u:Q => a:A"),
        ("sft", {"conversations": CHAT[:1], "chosen": "A", "rejected": "B"}, "u:Q => a:A"),
        ("sft", {"prompt": "Sum up the mail", "mail": PROSE, "output": "A"}, f"u:{PROSE}\n\nSum up the mail => a:A"),
        ("sft", {"prompt": "In French:", "en": PROSE, "output": "A"}, f"u:{PROSE}\n\nIn French: => a:A"),
        ("sft", {"messages": CHAT, "reasoning_content": "So"}, "u:Q => a:A u:R a:<So>B"),
        ("sft", {"messages": CHAT, "flags": [0, 0, 0, 1]}, "u:Q -a:A u:R => a:B"),
        ("sft", {"messages": [*CHAT[:3], CHAT[3] | {"mask": 0}]}, "u:Q => a:A"),
        ("sft", {"messages": [*CHAT[:3], CHAT[3] | {"review": {"rating": "down"}}]}, "u:Q => a:A"),
        ("sft", {"messages": [user("Q"), {"role": "Assistent", "content": "A"}]}, "u:Q => a:A"),
        ("sft", {"messages": [user("Q"), assistant("A.")], "response": "B"}, "u:Q => a:A."),
        ("dpo", PAIR | {"prompt": None, "messages": [user("Q"), assistant("So.")]}, "u:Q [So.] => a:So.A | a:So.B"),
        ("dpo", PAIR | {"chosen": " "}, "u:Q => a:  | a:B"),
        ("dpo", PAIR | {"prompt": [system("S"), user("")]}, "s:S u: => a:A | a:B"),
        ("sft", {"prompt": "Q", "output": PROSE, "x": f"So {PROSE}"}, f"u:So {PROSE}\n\nQ => a:{PROSE}"),
        ("kto", {"messages": [CHAT[0], CHAT[1] | {"vote": 0}, *CHAT[2:]]}, EARLIER),
        ("kto", voted(CHAT, turn_idx=1), EARLIER),
        ("kto", SINGLE | {"liked": True}, "u:Q => a:A =1"),
    ],
)
def test_the_first_setting_of_a_refusal_reads_the_record(kind, record, expected):
    assert shown(record, kind, **settings(refusal(record, kind))[0]) == expected


@pytest.mark.parametrize(
    ("kind", "record"),
    [
        *(("dpo", PAIR | more) for more in ({"images": ["a.png"]}, {"file": "x/cat.JPG"}, {"audio_url": "x"})),
        ("dpo", PAIR | {"score_chosen": 1, "score_rejected": 4}),
        ("sft", SINGLE | {"loss_mask": [0, 0, 0, 1, 1, 1, 0]}),
        ("dpo", PAIR | {"margin": -1}),
        ("dpo", PAIR | {"train": [0, 1]}),
        ("sft", SINGLE | {"labels": [-100, 7]}),
        ("sft", SINGLE | {"prefill": "So"}),
        ("sft", SINGLE | {"tool_calls": calling()["tool_calls"]}),
        ("sft", {"messages": [user("Q") | {"train": True}, assistant("A")]}),
        ("sft", {"messages": [user([{"type": "image_url", "image_url": "x"}, {"text": "Q"}]), assistant("A")]}),
        ("sft", {"messages": [user("Q"), assistant([{"text": "A", "train": False}])]}),
    ],
)
def test_what_cannot_be_trained_is_refused_until_it_is_ignored(kind, record):
    ignoring = settings(refusal(record, kind))[-1]
    assert shown(record, kind, **ignoring) == AS_IT_IS[kind] and read(record, kind, **ignoring).notes.unused


@pytest.mark.parametrize(
    ("column", "value"),
    [("winner", "rejected"), ("winner", 1), ("Preference", "B"), ("label", 0), ("swapped", True), ("x", "model_b")],
)
def test_a_verdict_beside_a_pair_is_asked_about(column, value):
    record = PAIR | {column: value}
    columns, _, ignoring = settings(refusal(record))
    assert shown(record, **columns, winners={value: "rejected", "other": "chosen"}) == "u:Q => a:B | a:A"
    assert shown(record, **ignoring) == AS_IT_IS["dpo"]


def test_of_two_verdicts_that_differ_the_job_must_choose():
    record = {"prompt": "Q", "response_0": "A", "response_1": "B", "better_response_id": 0, "safer_response_id": 1}
    assert shown(record, **settings(refusal(record))[0]) == "u:Q => a:B | a:A"
    assert shown(record | {"safer_response_id": 0}) == AS_IT_IS["dpo"]


HARMLESS = {
    "id": "a b c d",
    "created_at": "Jan 3 2025 10:00",
    "notes": PROSE,
    "annotator_comment": PROSE,
    "split": "train",
    "source": "a crawl of forums",
    "judge_reasoning": PROSE,
    "original_question": PROSE,
    "reference_answer": PROSE,
    "preferred_language": "en",
    "chosen_model": "b",
    "chosen_index": 2,
    "score_chosen": 9,
    "score_rejected": 3,
    "winner": "chosen",
    "preference_strength": 2,
    "importance": 1,
    "is_valid": True,
    "attention_mask": [1, 1, 0],
    "image_id": 7,
    "has_image": False,
    "avatar_url": "a.png",
    "reasoning_effort": "high",
    "prompt_tokens": 9,
    "use_cache": False,
    "skip_special_tokens": True,
    "system_fingerprint": "fp_1",
    "user_query": "Q",
    "loss": 0.7,
}


@pytest.mark.parametrize("kind", AS_IT_IS)
def test_ids_dates_and_notes_are_merely_unused(kind):
    record = (PAIR if kind == "dpo" else SINGLE) | HARMLESS
    assert shown(record, kind) == AS_IT_IS[kind]
    assert read(record, kind).notes.unused == dict.fromkeys(HARMLESS, "")


def test_a_second_passage_is_not_lost_behind_the_first():
    record = PAIR | {"article": PROSE, "options": ["red", "blue"]}
    assert "merge it into 'article'" in refusal(record, columns={"context": "article"})


def test_prose_of_unknown_meaning_gets_advice():
    assert "{context: gist}" in read(PAIR | {"gist": PROSE}).notes.unused["gist"]


def test_answers_with_no_prompt_go_through_no_template():
    record = {"chosen": "It is red", "rejected": "It is blue"}
    assert settings(refusal(record))[-1] == {"chat_template": "none"}
    assert shown(record, as_chat=False) == "It is =>  red |  blue"
    assert "{prompt: source}" in refusal(record | {"source": PROSE}, as_chat=False)


def test_a_transcript_in_the_templates_own_style_stays_as_it_is():
    prompt = "<|im_start|>user\nQ<|im_end|>\n<|im_start|>assistant\n"
    assert shown(PAIR | {"prompt": prompt}) == f"{prompt} => A | B"


def test_an_unknown_role_can_go_to_the_template():
    record = {"messages": [{"role": "narrator", "content": "N"}, *CHAT[:2]]}
    assert shown(record, "sft", **settings(refusal(record, "sft"))[-1]) == "n:N u:Q => a:A"


def test_turns_that_were_cut_off_are_refused_and_a_question_about_turns_is_text():
    turns = json.dumps(CHAT)
    assert "not valid JSON" in refusal(PAIR | {"prompt": turns[:-9]})
    assert shown(PAIR | {"prompt": f"{turns} Who won?"}) == f"u:{turns} Who won? => a:A | a:B"


def test_words_are_not_sent_to_a_threshold_and_a_threshold_sends_them_back():
    record = SINGLE | {"rating": "meh"}
    for message in (refusal(record, "kto"), refusal(record, "kto", threshold=1)):
        assert "{label: rating} and dataset.labels" in message and "set dataset.threshold" not in message
    assert shown(record, "kto", labels={"desirable": "fine", "undesirable": "meh"}) == "u:Q => a:A =0"


@pytest.mark.parametrize(
    ("kind", "record", "expected"),
    [
        ("dpo", {"prompt": HH, "chosen": " B", "rejected": " C"}, f"{HH} =>  B |  C"),
        ("dpo", PAIR | {"prompt": CHAT[:2], "sample_weight": 2, "train": False}, "u:Q a:A => a:A | a:B"),
        ("dpo", {"source": PROSE, "chosen": "The A", "rejected": "The B"}, "u:The => a:A | a:B"),
        ("sft", SINGLE | {"completion": repr(CHAT[1:2])}, f"u:Q => a:{CHAT[1:2]}"),
        ("kto", voted([user("Q"), calling(), TOOL, assistant("")]), "u:Q a:() t:T => a: =0"),
        ("kto", voted(numbered(CHAT), message_id="m1"), "u:Q a:A u:R => a:B =0"),
    ],
)
def test_literal_infers_nothing(kind, record, expected):
    assert shown(record, kind, literal=True) == expected


GENERATED = {"prompt": "Q", "responses": ["A", "B"], "finish_reasons": ["length", "stop"], "scores": [0, 1]}
PASSED_ON = {"answer": 4, "label": 0, "output": ["X"], "chosen": "C", "rejected": "D", "system": PROSE, "weight": 9}


@pytest.mark.parametrize(
    ("kind", "dataset", "expected"),
    [
        ("dpo", {"columns": {"prompt": "question", "system": "system"}}, "u:Q => a:B | a:A"),
        ("kto", {"threshold": 1}, "u:Q => a:A =0; u:Q => a:B =1"),
        ("sft", {}, "u:Q => a:B"),
    ],
)
def test_of_a_generated_record_only_the_responses_and_scores_are_trained(kind, dataset, expected):
    record = GENERATED | PASSED_ON | {"token_ids": [[5], [6, 2]], "logprobs": [[-1], [-1, -2]]}
    reading = read(record, kind, **dataset)
    assert shown(record, kind, **dataset) == expected and reading.format == "generated answers"
    assert {name: reading.notes.unused[name] for name in PASSED_ON} == dict.fromkeys(PASSED_ON, "")
    for answer in (answer for one in reading.records for answer in one.answers):
        assert (answer.token_ids, answer.finished) == [([5], False), ([6, 2], True)][answer.place]


@pytest.mark.parametrize(
    ("record", "expected"),
    [
        ({"question": "Q", "answer": 4, "label": 0, "solution": PROSE, "reasoning": PROSE}, ("u:Q", "")),
        ({"messages": CHAT, "loss_mask": [0, 1]}, ("u:Q a:A u:R", "")),
        ({"prompt": CHAT[:2]}, ("u:Q", "A")),
        ({"prompt": f"{HH} So"}, ("u:Q a:A u:R", "So")),
        (GENERATED | PASSED_ON, ("u:Q", "")),
    ],
)
def test_a_prompt_is_read_whatever_else_its_record_holds(record, expected):
    found, _ = parser("dpo").read_prompt(RawRecord("line 1", record))
    assert (written(found.prompt), found.prefill) == expected


def test_a_prompt_does_not_lose_its_passage():
    with pytest.raises(Refused, match="context: passage"):
        parser("dpo").read_prompt(RawRecord("line 1", {"question": "Q", "passage": PROSE}))


def test_a_generated_answer_is_text_whatever_it_looks_like():
    cut_off = json.dumps(CHAT)[:-9]
    record = GENERATED | {"prompt": CHAT[:2], "responses": [cut_off, "A"]}
    assert shown(record) == f"u:Q [A] => a:AA | a:A{cut_off}"
