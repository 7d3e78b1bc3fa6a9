"""Prompts that are yet to be answered, and answers that a model wrote."""

from dataclasses import replace

import pytest

from neuron_po import Refused
from neuron_po.data.cutting import LengthLimits
from neuron_po.data.examples import load_examples
from neuron_po.data.prompts import read_prompts
from neuron_po.data.saved import open_examples, save_examples
from neuron_po.data.schedule import Schedule
from neuron_po.job import Job
from tests.support import tiny
from tests.support.data import user

END = 2
THINKS = tiny.CHATML.replace(
    "{{ m.content }}", "{{ '<think></think>' if m.role == 'assistant' and '</think>' not in m.content }}{{ m.content }}"
)


def generated(text, ids=None, reason="stop"):
    record = {"prompt": "Q", "responses": [text], "finish_reasons": [reason], "scores": [1]}
    return [record | ({"token_ids": [ids]} if ids else {})]


def letters(chat, text):
    """Not how the tokenizer would encode it."""
    return [token for letter in text for token in chat.encode([letter])[0].ids]


@pytest.mark.parametrize("settings", [{}, {"chat_template": "none"}])
def test_the_sampled_ids_are_trained_unless_they_are_not_the_texts(planned, chat, settings):
    def answer(*record):
        return planned(generated(*record), "sft", **settings).examples[0].answers[0].tolist()

    ids = letters(chat, " the cat")
    assert answer(" the cat", [*ids, END]) == [*ids, END] != answer(" the cat")
    assert answer(" the cat", ids, "length") == ids
    assert answer(" the", ids) == ids  # " cat" was a stop string
    assert answer(" the dog", [*ids, END]) == answer(" the dog") == answer(" the dog", [10**6])


def test_markers_stay_in_an_answers_text_but_for_its_stop(chat):
    assert chat.answer_text([1, *letters(chat, "a"), 0, END]) == "<|im_start|>a<|endoftext|>"


def test_an_answer_that_was_cut_off_in_mid_thought_is_trained_as_it_was_written(planned):
    assert planned(generated("<think>So", reason="length"), "sft", THINKS).texts[0][1] == "«<think>So»"


def test_an_answer_with_markers_that_its_template_refuses_is_trained_as_it_was_written(planned):
    strict = "{{ raise_exception('no') if '<|endoftext|>' in messages[-1].content }}" + tiny.CHATML
    assert planned(generated("<|endoftext|>A"), "sft", strict).texts[0][1] == "«<|endoftext|>A<|im_end|>\n»"


def test_a_prompt_is_written_out_with_every_other_column(planned):
    made = planned(tiny.rows())
    record = {"question": "Q", "answer": "4", "label": True, "Output": "x", "scores": [1]}
    (prompt,) = read_prompts(made.job, made.renderer, [record])
    assert prompt.output == {"prompt": "Q", "question": "Q", "answer": "4", "label": True, "Output": "x"}


def on_policy(chat, records, positions=None, **dataset):
    chat.tokenizer.chat_template = tiny.CHATML
    job = Job(type="dpo", model="unused", reward="m:f", rollout={"max_new_tokens": 20}, dataset=dataset)
    examples = load_examples(job, replace(chat), LengthLimits.of(job, 16, positions), records)
    examples.require_some()
    return examples


def test_a_job_with_a_reward_reads_prompts_alone_and_a_run_keeps_their_columns(chat, tmp_path):
    records = [{"prompt": f"why {n}", "answer": {"is": n}} for n in range(12)] + [
        {"prompt": [user("so")], "answer": None}
    ]
    made = on_policy(chat, records, eval=0.3, system="S")
    save_examples(made, tmp_path / "saved")
    for examples in (made, open_examples(tmp_path / "saved", made.job)):
        assert [examples.record(number) for number in range(13)] == records and len(examples.eval)
        prompts = [prompt.ids for prompt in read_prompts(made.job, chat, records)]
        assert [examples[number].prompt.tolist() for number in range(13)] == prompts
        assert examples[0].answers == [] and not examples.is_plain(0) and Schedule(examples)[0].partners is None
        assert examples.longest_row() == max(map(len, prompts)) + 20


def test_a_prompt_leaves_room_for_its_answer(chat):
    records = [{"prompt": "a" + " cat" * 50}]
    assert len(on_policy(chat, records, max_length=60)[0].prompt) == 40
    with pytest.raises(Refused, match=r"lower rollout\.max_new_tokens"):
        on_policy(chat, records, positions=80)
