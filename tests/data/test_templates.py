"""The boundary and the scored tokens, under templates that each have one habit of a real model's."""

import pytest

from neuron_po import Refused, load_job
from neuron_po.data.prompts import read_prompts
from neuron_po.data.tokenize import boundary
from neuron_po.data.tokenize.renderer import Renderer
from neuron_po.planning.setup import prepare
from tests.support.conversations import CONVERSATIONS, OBJECTIVES, try_conversation
from tests.support.data import assistant, calling, examples_of, system, user

pytestmark = pytest.mark.both_stacks
END = "<|im_end|>"


def template(text="m.content", end=f"'{END}'", ask="", each=""):
    return (
        "{% for t in tools or [] %}{{ t | tojson }}{% endfor %}{% for m in messages %}" + each + "<{{ m.role }}>"
        "{{ " + text + " }}{% for c in m.tool_calls or [] %}{{ c.function | tojson }}{% endfor %}{{ " + end + " }}"
        "{% endfor %}{% if add_generation_prompt %}<assistant>" + ask + "{% endif %}"
    )


THOUGHT = "m.content.split('</think>')[-1]"
MOVES_SYSTEM = (
    "{% for t in tools or [] %}{{ t | tojson }}{% endfor %}{% for m in messages if m.role != 'system' %}"
    "{% if m.role == 'assistant' %}{{ m.content }}{{ m.tool_calls[0].function | tojson if m.tool_calls }}" + END + ""
    "{% else %}[Q]{{ messages[0].content + ' ' if loop.last and messages[0].role == 'system' }}{{ m.content }}[/Q]"
    "{% endif %}{% endfor %}"
)
HABITS = {
    "moves the system turn": MOVES_SYSTEM,
    "opens and strips reasoning": template(THOUGHT, ask="<think>\n"),
    "strips earlier reasoning": template(f"m.content if loop.last else {THOUGHT}"),
    "reads a reasoning key": template("('<r>' + m.thinking + '</r>' if m.thinking and loop.last else '') + m.content"),
    "closes empty reasoning": template(
        "('<think></think>' if m.role == 'assistant' and '</think>' not in m.content else '') + m.content",
        ask="<think>\n",
    ),
    "ends the last turn apart": template(end=f"'<|endoftext|>' if loop.last and m.role == 'assistant' else '{END}'"),
    "has no stop token": template(end="''"),
    "takes parts": template("m.content[0].text"),
    "refuses empty turns": template(each="{{ raise_exception('empty') if not m.content and not m.tool_calls }}"),
}


@pytest.mark.parametrize("habit", HABITS)
def test_no_text_is_lost_and_only_the_assistant_is_scored(chat, habit):
    for place, name in enumerate(CONVERSATIONS):
        objective = OBJECTIVES[(place + len(habit)) % len(OBJECTIVES)]
        assert try_conversation(chat, HABITS[habit], name, objective) is None


def said(*turns):
    return [{"messages": list(turns)}]


@pytest.mark.parametrize(
    ("habit", "turns", "prompt", "answer"),
    [
        ("moves the system turn", [system("S"), user("Q"), assistant("A")], "[Q]S Q[/Q]", f"«A{END}»"),
        (
            "moves the system turn",
            [system("S"), user("Q"), assistant("A"), user("R"), assistant("B")],
            "[Q]S Q[/Q]",
            f"«A{END}»[Q]R[/Q]«B{END}»",
        ),
        (
            "opens and strips reasoning",
            [user("Q"), assistant("<think>T</think>A")],
            f"<user>Q{END}<assistant><think>\n",
            f"«T</think>A{END}»",
        ),
        (
            "opens and strips reasoning",
            [user("Q"), assistant("A") | {"reasoning_content": "T"}],
            f"<user>Q{END}<assistant><think>\n",
            f"«T\n</think>\n\nA{END}»",
        ),
        (
            "closes empty reasoning",
            [user("Q"), assistant("A")],
            f"<user>Q{END}<assistant><think>\n",
            f"«</think>A{END}»",
        ),
        (
            "ends the last turn apart",
            [user("Q"), assistant("A"), user("A"), assistant("B")],
            f"<user>Q{END}<assistant>",
            f"«A{END}»<user>A{END}<assistant>«B<|endoftext|>»",
        ),
        ("has no stop token", [user("Q"), assistant("A")], "<user>Q<assistant>", f"«A{END}»"),
    ],
)
def test_the_prompt_is_what_generation_sees(planned, habit, turns, prompt, answer):
    assert planned(said(*turns), "sft", HABITS[habit]).texts == [(prompt, answer)]


def test_reasoning_that_history_drops_is_named(planned):
    turns = [user("Q"), assistant("<think>T</think>A"), user("R"), assistant("<think>U</think>B")]
    made = planned(said(*turns), "sft", HABITS["strips earlier reasoning"])
    assert made.texts[0][1] == f"«A{END}»<user>R{END}<assistant>«<think>U</think>B{END}»"
    assert made.unused == {"messages.content (reasoning that the template drops)": 1}


@pytest.mark.parametrize(
    ("text", "turns", "lost"),
    [
        ("m.content if m.role != 'system'", [system("s"), user("Q"), assistant("A")], "system turn 's'"),
        ("m.content[:3]", [user("a long question"), assistant("A")], "user turn"),
        (
            "m.content if m.role != 'tool'",
            [user("Q"), calling(), {"role": "tool", "content": "R"}, assistant("A")],
            "tool",
        ),
    ],
)
def test_text_that_a_template_loses_refuses_the_row(planned, text, turns, lost):
    with pytest.raises(Refused, match=lost):
        planned(said(*turns), "sft", template(text))


@pytest.mark.parametrize("key", ["weight", "loss", "train", "loss_weight", "step_loss_mask"])
def test_a_turn_that_is_marked_is_context_only(planned, key):
    answer = [assistant("A"), user("R"), assistant("B") | {key: 0}, user("S"), assistant("C") | {key: 1}]
    made = planned([{"prompt": [user("Q")], "chosen": answer, "rejected": "D"}], template=template())
    assert made.texts[0][1] == f"«A{END}»<user>R{END}<assistant>B{END}<user>S{END}<assistant>«C{END}»"
    with pytest.raises(Refused, match="nothing to score"):
        planned(said(user("Q"), assistant("A") | {key: False}), "sft")


def test_arguments_go_in_as_the_template_wants_them_and_keep_their_values(planned):
    as_string = template().replace("c.function | tojson", "c.function.name + c.function.arguments")
    for arguments in ({"id": None, "n": 1.5}, '{"id": null, "n": 1.5}'):
        for text in (as_string, template()):
            answer = planned(said(user("Q"), calling("f", arguments)), "sft", text).texts[0][1]
            assert '{"id": null, "n": 1.5}' in answer


def test_the_jobs_system_and_variables_yield_to_a_rows_own(planned):
    rows = [{"prompt": "Q", "completion": "A"}]
    rows.append(rows[0] | {"system": "own", "chat_template_kwargs": {"mood": "sad"}})
    made = planned(rows, "sft", template(ask="{{ mood }}"), system="job", chat_template_kwargs={"mood": "glad"})
    assert [prompt for prompt, _ in made.texts] == [
        f"<system>{text}{END}<user>Q{END}<assistant>{mood}" for text, mood in (("job", "glad"), ("own", "sad"))
    ]
    with pytest.raises(Refused, match=r"dataset\.chat_template_kwargs\.mod: .* no such variable"):
        planned(rows, "sft", template(ask="{{ mood }}"), chat_template_kwargs={"mod": "glad"})


def test_one_file_has_one_format_whichever_row_comes_first(planned):
    plain = [{"prompt": str(number), "completion": "A"} for number in range(501)]
    made = planned([*plain, {"system": "S", "prompt": "Q", "completion": "A"}], "sft", literal=True)
    assert all("as chat turns" in layout for layout in made.summary["layouts"])


def test_plain_strings_become_turns_unless_the_job_keeps_them(planned):
    rows = [{"prompt": "Q", "completion": "A"}]
    assert planned(rows, "sft", template()).texts == [(f"<user>Q{END}<assistant>", f"«A{END}»")]
    for setting in ({"chat_template": "none"}, {"literal": True}):
        assert planned(rows, "sft", template(), **setting).texts == [("Q", f"«A{END}»")]
    assert planned([{"text": "a cat"}], "sft", template()).texts == [("", f"a« cat{END}»")]


def test_a_template_file_whose_end_is_no_token_is_refused_with_the_setting_that_adds_it(job, tmp_path):
    (tmp_path / "own.jinja").write_text(template(end="'<stop>'"))
    made = job("sft", todays_defaults=True, dataset__chat_template="own.jinja")
    with pytest.raises(Refused, match=r"lora.trainable_tokens: \['<stop>'\]"):
        examples_of(made)
    made["lora"]["trainable_tokens"] = ["<stop>"]
    setup = prepare(load_job(made))
    assert setup.load_examples()[0].answers[0][-1] in setup.renderer.stop_ids


def test_an_answer_agrees_with_the_reasoning_that_its_prompt_opens_or_closes(planned):
    made = planned(said(user("Q"), assistant("A")), "sft", HABITS["opens and strips reasoning"])
    assert made.texts == [(f"<user>Q{END}<assistant><think>\n", f"«\n</think>\n\nA{END}»")]
    rows, closed = (
        said(user("Q"), assistant("<think>T</think>A")),
        template(ask="{{ '<think></think>' if not do_think }}"),
    )
    with pytest.raises(Refused, match=r"dataset\.chat_template_kwargs: {do_think: true}"):
        planned(rows, "sft", closed)
    assert (
        planned(rows, "sft", closed, chat_template_kwargs={"do_think": True}).texts[0][1] == f"«<think>T</think>A{END}»"
    )


def test_scored_reasoning_that_a_template_has_no_place_for_opens_the_answer_unless_it_is_ignored(planned):
    rows = said(user("Q"), assistant("A") | {"reasoning_content": "T"})
    assert planned(rows, "sft", template()).texts[0][1] == f"«<think>\nT\n</think>\n\nA{END}»"
    assert planned(rows, "sft", template(), ignore="messages.reasoning_content").texts[0][1] == f"«A{END}»"


@pytest.mark.parametrize(
    ("habit", "prefill", "rest", "opened"),
    [
        ("strips earlier reasoning", "It is", " red", "It is"),
        ("strips earlier reasoning", "<think>So", " yes</think>A", "<think>So"),
        ("opens and strips reasoning", "<think>\nSo", " yes</think>A", "<think>\nSo"),
        ("closes empty reasoning", "It is", " red", "<think>\n</think>It is"),
    ],
)
def test_an_answer_continues_the_turn_that_its_prompt_ends_in(planned, habit, prefill, rest, opened):
    record = {
        "prompt": [user("Q"), assistant(prefill)],
        "chosen": rest,
        "rejected": " no</think>" * ("<" in rest) or " no",
    }
    made = planned([record], template=HABITS[habit])
    assert made.texts[0][:2] == (f"<user>Q{END}<assistant>{opened}", f"«{rest}{END}»")
    (prompt,) = read_prompts(made.job, made.renderer, [{"prompt": record["prompt"]}])
    assert prompt.ids == made.examples[0].prompt.tolist() and prompt.output["prompt"] == record["prompt"]


def long_conversation(exchanges):
    turns = [system("S")]
    for n in range(exchanges):
        turns += [user(f"Q{n}")] * (n % 3 != 2) + [assistant(f"<think>T{n}</think>A{n}") | {"weight": int(n % 5 != 3)}]
        if n % 3 == 1:
            turns += [user("more"), calling("f", {"n": n}), {"role": "tool", "content": f"R{n}"}]
    return said(*turns, user("last"), assistant("<think>U</think>end"))


@pytest.mark.parametrize("habit", [*HABITS, "numbers its turns"])
def test_excerpts_of_a_long_conversation_give_what_the_whole_gives(planned, monkeypatch, habit):
    text = HABITS.get(habit) or template(each="{{ loop.index }}")
    in_excerpts = planned(long_conversation(14), "sft", text, cache=False)
    monkeypatch.setattr(boundary, "EXCERPT_TURNS", 1000)
    whole = planned(long_conversation(14), "sft", text, cache=False)
    assert (in_excerpts.texts, in_excerpts.unused) == (whole.texts, whole.unused)


def test_the_turns_rendered_grow_in_proportion_to_a_conversation(planned, monkeypatch):
    rendered, render = [], Renderer.render
    monkeypatch.setattr(Renderer, "render", lambda *args: rendered.append(len(args[1])) or render(*args))

    def work(exchanges):
        rendered.clear()
        planned(long_conversation(exchanges), "sft", HABITS["strips earlier reasoning"])
        return sum(rendered)

    assert work(80) < 4.8 * work(20)


def test_sft_can_score_prompts_too(planned):
    rows = [*said(user("Q"), assistant("A")), {"prompt": "R", "completion": "B"}]
    whole, apart = ("", f"<«user>Q{END}<assistant>A{END}»"), (f"<user>R{END}<assistant>", f"«B{END}»")
    assert planned(rows, "sft", template(), score_prompts="conversations").texts == [whole, apart]
    assert planned(rows, "sft", template(), score_prompts="always").texts[1] == ("", f"<«user>R{END}<assistant>B{END}»")
