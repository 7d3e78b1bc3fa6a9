"""Start and stop tokens, the prompt's boundary, and cuts, over two kinds of tokenizer."""

import json
from pathlib import Path

import pytest

import neuron_po
from neuron_po import Refused
from neuron_po.data.prompts import prompt_ids
from neuron_po.data.tokenize.renderer import load_renderer
from tests.support import tiny
from tests.support.data import assistant, examples_of, ids_of, user

pytestmark = pytest.mark.both_stacks


@pytest.fixture(params=["bpe", "pieces"])
def kit(request, job, zoo):
    class Kit:
        tokenizer = zoo.tokenizer(request.param)
        bos, eos = [1] * (request.param == "pieces"), tokenizer.eos_token_id

        def ids(self, text):
            return self.tokenizer(text, add_special_tokens=False).input_ids

        def chat(self, turns, **options):
            return self.ids(self.tokenizer.apply_chat_template(turns, tokenize=False, **options))

        def job(self, *rows, type="dpo", **changes):
            return job(
                type,
                **{"model": zoo.model(tokenizer=request.param), "dataset__train": list(rows), "shape": [1, 512]}
                | changes,
            )

        def one(self, row, **changes):
            ((prompt, answers, _),) = ids_of(self.job(row, **changes))
            return prompt, answers

        def scored(self, row, **changes):
            return self.tokenizer.decode([token for token in self.one(row, type="sft", **changes)[1][0] if token >= 0])

    return Kit()


def pair(prompt, chosen=" yes", rejected=" no"):
    return {"prompt": prompt, "chosen": chosen, "rejected": rejected}


def test_one_bos_only_where_the_tokenizer_adds_one(kit):
    assert kit.one(pair("the cat")) == (
        kit.bos + kit.ids("the cat"),
        [[*kit.ids("a yes")[1:], kit.eos], [*kit.ids("a no")[1:], kit.eos]],
    )
    assert (
        kit.one({"prompt": "the cat", "completion": " yes", "label": 1}, type="kto")[0]
        == kit.tokenizer("the cat").input_ids
    )
    assert neuron_po.plan(kit.job(pair("the cat")), show=1)["shown"][0]["prompt"]["ids"] == kit.bos + kit.ids("the cat")
    if kit.bos:
        assert kit.one(pair("<s>the cat"))[0].count(1) == 1


def test_a_chat_is_its_whole_render_with_one_stop_token(kit):
    prompt, answers = kit.one(pair([user("why")], [assistant("yes")], [assistant("no")]))
    assert prompt == kit.chat([user("why")], add_generation_prompt=True)
    assert [prompt + answer for answer in answers] == [
        kit.chat([user("why"), assistant(text)]) for text in ("yes", "no")
    ]
    assert [answer.count(kit.eos) for answer in answers] == [1, 1]


@pytest.mark.parametrize("answer", ["", " yes", " yes{eos}", " yes{eos}{eos}"])
def test_a_plain_answer_ends_in_exactly_one_eos(kit, answer):
    _, (ids,) = kit.one({"prompt": "the cat", "completion": answer.format(eos=kit.tokenizer.eos_token)}, type="sft")
    assert ids == kit.ids("a yes")[1:] * bool(answer) + [kit.eos]


def test_eos_is_scored_although_it_is_also_the_padding(kit):
    made = kit.job(pair("a"), pair("the cat" + " sat" * 40, " yes" * 3), shape=[2, 32], packing=False)
    examples = examples_of(made)
    assert [answer[-1] for number in (0, 1) for answer in examples[number].answers] == [kit.eos] * 4
    assert [examples[number].scored_tokens() for number in (0, 1)] == [[2, 2], [4, 2]]


def test_a_long_prompt_is_cut_first_from_its_start_and_keeps_its_bos(kit):
    whole = kit.ids("the cat sat on the red dog it is")
    assert (
        kit.one(pair("the cat sat on the red dog it is"), dataset__max_length=8)[0]
        == kit.bos + whole[len(kit.bos) - 6 :]
    )
    kept = kit.one(
        pair("the cat sat on the red dog it is"), dataset__max_length=8, dataset__truncation_mode="keep_start"
    )[0]
    assert kept == (kit.bos + whole)[:6]


def test_the_prompt_keeps_half_then_the_longer_answer_is_cut_without_eos(kit):
    prompt, (short, long) = kit.one(pair("the" + " cat" * 9, " yes", " no" * 20), dataset__max_length=8)
    assert (len(prompt), len(short), len(long)) == (4, 2, 4) and short[-1] == kit.eos not in long
    prompt, (short, long) = kit.one(pair("the" + " cat" * 19, " yes", " no" * 20), shape=[1, 16])
    assert (len(prompt), len(short), len(long)) == (8, 2, 6)


def test_pairs_without_signal_are_dropped_and_counted(kit):
    rows = pair("a", " cat" * 10 + " yes", " cat" * 10 + " no no"), pair("a", " yes", " yes"), pair("a")
    plan = neuron_po.plan(kit.job(*rows, dataset__max_length=8))
    assert plan["dropped_rows"] == {"equal answers after the cut": [0], "equal answers": [1]} and plan["examples"] == 1
    with pytest.raises(Refused, match=r"no example is left \(dropped: 1 equal answers\)"):
        neuron_po.plan(kit.job(rows[1]))


def test_an_empty_prompt_counts_only_tokens_that_have_a_score(kit):
    examples = examples_of(kit.job(pair("", " yes yes", " no")))
    assert examples[0].scored_tokens() == [2 + len(kit.bos), 1 + len(kit.bos)]


def test_one_long_row_is_reported_and_does_not_change_the_shape(kit):
    rows = [*tiny.rows(count=99), pair("a" + " cat" * 6000)]
    plan = neuron_po.plan(kit.job(*rows, shape=[1, 64]))
    assert (plan["truncated_rows"], sum(plan["lengths"]["counts"]), plan["lengths"]["bin_width"]) == ([99], 100, 8)
    assert neuron_po.plan(kit.job(*rows, shape=[1, 64], dataset__overlong="drop"))["dropped"] == {"too long": 1}


def test_a_trailing_space_that_fuses_with_the_answer_loses_no_text(kit):
    prompt, answers = kit.one(pair("A: ", "yes", "no"))
    assert prompt == kit.bos + kit.ids("A:")
    assert [prompt + answer for answer in answers] == [
        [*kit.bos, *kit.ids(text), kit.eos] for text in ("A: yes", "A: no")
    ]


def test_a_prompt_that_is_no_prefix_stays_as_generation_sees_it(kit):
    Path("think.jinja").write_text(kit.tokenizer.chat_template.removesuffix("{% endif %}") + "<think>{% endif %}")
    row = pair([user("why")], [assistant("yes")], [assistant("no")])
    _, answers = kit.one(row)
    asked = kit.chat(row["prompt"], add_generation_prompt=True, chat_template=Path("think.jinja").read_text())
    assert kit.one(row, dataset__chat_template="think.jinja") == (asked, answers)


def test_sft_scores_every_assistant_turn_without_markers(kit):
    turns = [
        {"role": "system", "content": "be good"},
        user("what"),
        assistant("a cat"),
        user("why"),
        assistant("it is"),
        user("unanswered"),
    ]
    eos = kit.tokenizer.eos_token
    assert kit.scored({"messages": turns}) == f"a cat{eos}\nit is{eos}\n"


def test_turns_that_lose_their_reasoning_in_history_keep_the_whole_render(kit):
    template = kit.tokenizer.chat_template.replace(
        "m.content", "m.content if loop.last else m.content.split('|')[-1].strip()"
    )
    Path("reasoning.jinja").write_text(template)
    turns, eos = [user("what"), assistant("hm | a cat"), user("why"), assistant("so | it is")], kit.tokenizer.eos_token
    prompt, (answer,) = kit.one({"messages": turns}, type="sft", dataset__chat_template="reasoning.jinja")
    assert prompt + [token if token >= 0 else ~token for token in answer] == kit.chat(turns, chat_template=template)
    assert kit.scored({"messages": turns}, dataset__chat_template="reasoning.jinja") == f"a cat{eos}\nso | it is{eos}\n"


@pytest.mark.parametrize(
    ("chosen", "rejected", "shared"),
    [
        ("Yes ", "No!", ""),
        ("it is red", "it is red now", "it is red"),
        ("it is small", "it is sun", "it is"),
        ("a cat", "", ""),
    ],
)
def test_an_implicit_prompt_and_each_answer_rebuild_the_original(kit, chosen, rejected, shared):
    examples = examples_of(kit.job({"chosen": chosen, "rejected": rejected}))
    whole = examples.whole(0)
    assert whole.prompt.tolist() == kit.bos + kit.ids(shared)
    assert [[*whole.prompt, *answer] for answer in whole.answers] == [
        [*kit.bos, *kit.ids(text), kit.eos] for text in (chosen, rejected)
    ]


def test_history_is_kept_and_the_prompt_appears_once(kit):
    asked = [user("what"), assistant("a cat"), user("why")]
    prompt, _ = kit.one(pair("what", [*asked, assistant("yes")], [*asked, assistant("no")]))
    assert prompt == kit.chat(asked, add_generation_prompt=True)


def test_tools_reach_the_template_or_the_template_is_refused(kit):
    call = {
        "role": "assistant",
        "content": None,
        "tool_calls": [{"function": {"name": "rain", "arguments": '{"on": "cat"}'}}],
    }
    row = pair([user("why"), call, {"role": "tool", "content": "wet"}], [call], [assistant("no")]) | {
        "tools": [{"name": "rain", "description": "sun"}]
    }
    shown = neuron_po.plan(kit.job(row, dataset__chat_template="chatml"), show=1)["shown"][0]
    assert '"description": "sun"' in shown["prompt"]["text"] and "tool\nwet" in shown["prompt"]["text"]
    assert '{"name": "rain", "arguments": {"on": "cat"}}' in shown["answers"][0]["parts"][0]["text"]
    with pytest.raises(Refused, match=r"template \(model\) would lose this data's tool calls"):
        neuron_po.plan(kit.job(row))


def test_strings_become_turns_and_plan_says_so(kit):
    (layout,) = neuron_po.plan(kit.job(pair("why"), todays_defaults=True))["layouts"]
    assert layout.endswith("as chat turns")
    assert kit.one(pair("why", "yes", "no"), todays_defaults=True) == kit.one(
        pair([user("why")], [assistant("yes")], [assistant("no")])
    )


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("chatml", "<|im_start|>system\nS<|im_end|>\n<|im_start|>user\nQ<|im_end|>\n"
                   "<|im_start|>assistant\n[A<|im_end|>\n]"),
        ("llama_3", "<|start_header_id|>system<|end_header_id|>\n\nS<|eot_id|>"
                    "<|start_header_id|>user<|end_header_id|>\n\nQ<|eot_id|>"
                    "<|start_header_id|>assistant<|end_header_id|>\n\n[A<|eot_id|>]"),
        ("zephyr", "<|system|>\nS<|endoftext|>\n<|user|>\nQ<|endoftext|>\n<|assistant|>\n[A<|endoftext|>\n]"),
        ("gemma", "<start_of_turn>user\nS\n\nQ<end_of_turn>\n<start_of_turn>model\n[A<end_of_turn>\n]"),
        ("phi_3", "<|system|>\nS<|end|>\n<|user|>\nQ<|end|>\n<|assistant|>\n[A<|end|>\n]"),
    ],
)  # fmt: skip
def test_the_named_templates(job, zoo, name, text):
    made = job(
        "sft",
        model=zoo.model(tokenizer="base"),
        dataset__train=[{"system": "S", "prompt": "Q", "completion": "A"}],
        shape=[1, 128],
    )
    with pytest.raises(Refused, match="no chat template"):
        neuron_po.plan(made)
    shown = neuron_po.plan(made, overrides=[f"dataset.chat_template={name}"], show=1)["shown"][0]
    assert f"{shown['prompt']['text']}[{shown['answers'][0]['parts'][0]['text']}]" == text


def test_a_template_is_told_the_date_that_a_run_began_on(job, zoo):
    Path("dated.jinja").write_text("{{ strftime_now('%d.%m.%Y') }}" + tiny.CHATML)
    made = neuron_po.load_job(job(dataset__chat_template="dated.jinja"))
    renderer = load_renderer(made, zoo.model(), "2001-02-03")
    assert renderer.tokenizer.decode(prompt_ids(made, renderer, "why")).startswith("03.02.2001<|im_start|>")


@pytest.mark.parametrize(("lines", "advised"), [("B", False), ("BJB", False), ("BG", True), ("JG", True), ("GJ", True)])
def test_skipping_is_advised_only_where_it_would_leave_a_record(planned, lines, advised):
    kinds = {"G": json.dumps(pair("why")), "B": json.dumps(pair("why", None)), "J": '{"prompt": }'}
    Path("data.jsonl").write_text("".join(f"{kinds[line]}\n" for line in lines))
    with pytest.raises(Refused, match="line") as refusal:
        planned(Path("data.jsonl"))
    assert ("on_error=skip" in str(refusal.value)) == advised
