"""`generate` and `rank`, and training on what they write."""

from pathlib import Path

import pytest

import neuron_po
from neuron_po import Refused
from neuron_po.generation.resumable import resuming
from tests.evaluation.support import greedy_under, read_rows, reward_under
from tests.support import plain, tiny
from tests.support.data import assistant, examples_of, user
from tests.support.processes import cli

PROMPTS = [row | {"id": number} for number, row in enumerate(tiny.rows(count=6, seed=4))]
ANSWERED = [
    {"prompt": row["prompt"], "id": row["id"], "responses": [" no", "", " yes it is", " no"]} for row in PROMPTS
]


def generate(run, prompts=PROMPTS, **options):
    return neuron_po.generate(run, prompts, **{"n": 3, "max_new_tokens": 4} | options)


def test_a_run_answers_with_its_adapter_and_a_job_without(zoo, trained, job):
    for writer, adapter in ((trained(), trained() / "adapter"), (job(), None)):
        rows, expected = generate(writer, n=1, temperature=0), greedy_under(zoo.model(), adapter)
        assert rows == [
            row | {"responses": [expected(row["prompt"], 4)[0]], "finish_reasons": ["length"]} for row in PROMPTS
        ]


def test_answers_follow_from_the_seed_and_not_from_the_batch(trained):
    rows = generate(trained())
    assert all(len(set(row["responses"])) == 3 for row in rows)
    assert generate(trained(), batch_size=2) == rows != generate(trained(), seed=1)


def test_a_run_that_trained_on_chats_is_asked_in_turns(zoo, trained):
    chats = [
        {"prompt": [user(row["prompt"])]} | {side: [assistant(row[side])] for side in ("chosen", "rejected")}
        for row in PROMPTS
    ]
    run = trained(dataset__train=chats, dataset__eval=None, shape=[1, 96])
    (row,) = generate(run, [{"prompt": "why", "system": "it is"}], n=1, temperature=0)
    (bare,) = generate(run, [{"prompt": "why"}], n=1, temperature=0)
    assert (row["prompt"], bare["prompt"]) == ([{"role": "system", "content": "it is"}, user("why")], [user("why")])
    rendered = plain.tokenizer_of(zoo.model()).apply_chat_template(
        row["prompt"], tokenize=False, add_generation_prompt=True
    )
    assert row["responses"] == [greedy_under(zoo.model(), run / "adapter")(rendered, 4)[0]]


def test_rank_gives_each_answer_its_plain_reward_in_the_rows_order(zoo, trained):
    reward = reward_under(zoo.model(), trained("reward"))
    rows = [row | {"finish_reasons": ["length"] * 4, "ranks": [0, 1, 2, 3]} for row in ANSWERED]
    for given, row in zip(rows, neuron_po.rank(trained("reward"), rows), strict=True):
        assert row.pop("scores") == pytest.approx([reward(row["prompt"], text) for text in row["responses"]], abs=1e-5)
        assert row == {"earlier_ranks": given.pop("ranks")} | given


def test_an_answer_too_long_for_the_reward_model_has_no_score(trained):
    (row,) = neuron_po.rank(trained("reward"), [{"prompt": "why", "responses": [" no", " cat" * 80, " yes"]}])
    assert [score is None for score in row["scores"]] == [False, True, False]


def test_the_commands_make_a_file_that_trains_with_no_stop_token_after_a_cut(zoo, trained, job):
    tiny.write_rows(Path("prompts.jsonl"), PROMPTS)
    cli("generate", trained(), "--prompts", "prompts.jsonl", "--max-new-tokens", 4, "--output", "samples.jsonl")
    cli("rank", trained("reward"), "samples.jsonl", "--output", "ranked.jsonl", "world_size=2")
    ranked = read_rows("ranked.jsonl")
    alone = neuron_po.rank(trained("reward"), "samples.jsonl")
    assert [row["scores"] for row in ranked] == [pytest.approx(row["scores"], abs=1e-5) for row in alone]
    second = job(adapter=str(trained() / "adapter"), dataset__train="ranked.jsonl", dataset__answers=4, shape=[1, 96])
    examples, stop = examples_of(second), plain.tokenizer_of(zoo.model()).eos_token_id
    stopped = sum(answer[-1] == stop for number in examples.train for answer in examples[number].answers)
    assert len(examples.train) == 6 and stopped == sum(row["finish_reasons"].count("stop") for row in ranked)
    assert neuron_po.train(second).steps == 2


@pytest.mark.parametrize("command", ["generate", "rank"])
def test_a_stopped_file_is_continued_to_the_unbroken_one(trained, command):
    def write(**options):
        if command == "generate":
            return generate(trained(), output="out.jsonl", **options)
        return neuron_po.rank(trained("reward"), ANSWERED, output="out.jsonl", **options)

    path = Path(write()["output"])
    whole = path.read_bytes()
    expected, lines = read_rows(path), whole.splitlines(keepends=True)
    path.write_bytes(b"".join(lines[:2]) + lines[2][:9])
    assert write()["resumed"] == 2
    assert read_rows(path) == [
        row | {"scores": pytest.approx(row["scores"], abs=1e-5)} if "scores" in row else row for row in expected
    ]
    assert write()["resumed"] == 6
    path.write_bytes(b"".join(lines[1:]))
    with pytest.raises(Refused, match=r"line 1 of .* was not made from this input"):
        write()
    assert write(overwrite=True)["resumed"] == 0 and path.read_bytes() == whole


def test_a_file_is_not_continued_when_its_rows_would_be_read_otherwise(trained):
    generate(trained(), output="samples.jsonl")
    neuron_po.rank(trained("reward"), ANSWERED, output="ranked.jsonl")
    with pytest.raises(Refused, match=r"another dataset\.chat_template_kwargs"):
        generate(trained(), output="samples.jsonl", overrides="dataset.chat_template_kwargs.enable_thinking=false")
    with pytest.raises(Refused, match="another reward"):
        neuron_po.rank(trained("reward"), ANSWERED, output="ranked.jsonl", overrides="dataset.overlong=truncate")


def test_a_round_is_made_of_a_sources_training_split_and_evaluated_on_its_test_split(trained):
    Path("splits").mkdir()
    rows = [row | {"scores": [0, 1, 2, 0]} for row in ANSWERED]
    tiny.write_rows(Path("splits/train.jsonl"), rows[:2])
    tiny.write_rows(Path("splits/test.jsonl"), rows[2:])
    assert [row["id"] for row in generate(trained(), "splits")] == [0, 1]
    assert [row["id"] for row in neuron_po.rank(trained("reward"), "splits")] == [0, 1]
    assert neuron_po.evaluate(trained(), data="splits")["runs"][0]["sets"]["splits"]["examples"] == 4


def test_no_file_is_lost_to_the_output(trained):
    source = tiny.write_rows(Path("rows.jsonl"), ANSWERED)
    Path("link.jsonl").symlink_to(source)
    Path("notes.jsonl").write_text("mine")
    generate(trained(), output="begun.jsonl")
    before = {path: path.read_bytes() for path in Path().glob("*.jsonl")}
    for call, words in (
        (lambda: generate(trained(), source, output="link.jsonl", overwrite=True), "the data itself"),
        (lambda: neuron_po.rank(trained("reward"), source, output=source, overwrite=True), "the data itself"),
        (lambda: generate(trained(), output="notes.jsonl"), "did not write it"),
        (lambda: generate(trained(), output="begun.jsonl", temperature=0.5), "another temperature"),
        (lambda: generate(trained("sft", dataset__eval=None), output="begun.jsonl"), "another model"),
    ):
        with pytest.raises(Refused, match=words):
            call()
    assert before == {path: path.read_bytes() for path in Path().glob("*.jsonl")}


def test_a_second_writer_is_refused():
    with resuming(Path("out.jsonl"), {}, False), pytest.raises(Refused, match="another command is writing"):
        resuming(Path("out.jsonl"), {}, True).__enter__()


def test_the_wrong_kind_of_run_or_rows_is_refused(trained):
    for call, words in (
        (lambda: generate(trained("reward")), "writes no text"),
        (lambda: generate(trained(), temperature=0), "-n 1"),
        (lambda: generate(trained(), output="out.csv"), "JSON Lines"),
        (lambda: generate(trained(), [*PROMPTS, {"id": 6}], output="out.jsonl"), "record 6"),
        (lambda: neuron_po.rank(trained(), ANSWERED), "needs a reward model"),
        (lambda: neuron_po.rank(trained("reward"), PROMPTS), "list of answers"),
    ):
        with pytest.raises(Refused, match=words):
            call()
    assert not Path("out.jsonl").exists()
