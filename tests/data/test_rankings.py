"""Records with several answers, a winner or a weight; groups; and prompts to generate from."""

import json

import pytest

from neuron_po import Refused
from neuron_po.data.cutting import LengthLimits
from neuron_po.data.examples import load_examples
from neuron_po.data.prompts import prompt_ids, read_prompts
from tests.support.data import assistant, user


def words(made):
    return [[answer.strip("«»\n").removesuffix("<|im_end|>") for answer in answers] for _, *answers in made.texts]


Q = {"prompt": "Q"}
BEST_FIRST = {
    "in order": Q | {"responses": ["A", "B", "C"]},
    "scores": Q | {"responses": ["C", "A", "B"], "scores": [-1, 7, 2.5]},
    "ranks": Q | {"responses": ["C", "A", "B"], "ranks": [3, 1, 2]},
    "ultrafeedback": {
        "instruction": "Q",
        "completions": [
            {"response": text, "overall_score": score} for text, score in zip("CAB", (1, 9, 5), strict=True)
        ],
    },
    "distilabel": {"instruction": "Q", "generations": ["B", "C", "A"], "ratings": [3, 1, 5]},
    "nemo-rl": {
        "context": [user("Q")],
        "completions": [{"rank": "ABC".index(text), "completion": [assistant(text)]} for text in "CAB"],
    },
    "ernie": {"src": ["Q"], "tgt": [], "response": [["C"], ["A"], ["B"]], "sort": [0, 2, 1]},
    "llama-factory": {"instruction": "Q", "input": "", "output": ["A", "B", "C"]},
    "several rejected": {
        "messages": [user("Q"), assistant("A")],
        "rejected_response": [assistant("B"), assistant("C")],
    },
    "a score for each column": Q
    | {f"response_{m}": t for m, t in zip("abc", "CAB", strict=True)}
    | {"score_a": 1, "score_b": 3, "score_c": 2},
}


@pytest.mark.parametrize("layout", BEST_FIRST)
def test_answers_come_best_first(planned, layout):
    made = planned([BEST_FIRST[layout]])
    assert words(made) == [["A", "B", "C"]] and made.unused == {}
    assert made.examples.ranks.tolist() == [[0, 1, 1 if layout == "several rejected" else 2]]


@pytest.mark.parametrize(
    ("marks", "verdicts"),
    [
        (("_0", "_1"), [{"better_response_id": 0}, {"better_response_id": 1}]),
        (("_a", "_b"), [{"winner": "model_a"}, {"winner": "model_b"}, {"winner": "tie (bothbad)"}]),
        (("1", "2"), [{"overall_preference": -2}, {"overall_preference": 1}, {"overall_preference": 0}]),
    ],
)
def test_a_winner_column_orders_two_answers_and_a_tie_is_dropped(planned, marks, verdicts):
    made = planned([Q | {f"response{marks[0]}": "A", f"response{marks[1]}": "B"} | verdict for verdict in verdicts])
    assert words(made) == [["A", "B"], ["B", "A"]] and made.examples.places.tolist() == [[0, 1], [1, 0]]
    assert made.summary["dropped"] == ({"tied answers": 1} if verdicts[2:] else {})


def test_an_uncertain_direction_is_asked_for(planned):
    record = Q | {"responses": ["A", "B"], "quality": [1, 2]}
    with pytest.raises(Refused, match="scores: quality"):
        planned([record])
    assert words(planned([record], columns={"scores": "quality"})) == [["B", "A"]]
    assert words(planned([record], columns={"ranks": "quality"})) == [["A", "B"]]
    record = Q | {"response_0": "A", "response_1": "B", "winner": "x"}
    with pytest.raises(Refused, match=r"dataset\.winners"):
        planned([record])
    assert words(planned([record], winners={"x": "response_1", "y": "response_0"})) == [["B", "A"]]


@pytest.mark.parametrize(
    ("record", "path"),
    [
        ({"responses": ["B", "A"], "quality": ["1", "5"]}, "quality"),
        ({"responses": ["B", "A", "C"], "quality": [1, 5, None]}, "quality"),
        ({"responses": ["B", "A"], "meta": {"judged": [1, 5]}}, "meta.judged"),
        ({"responses": [{"text": "B", "by": {"x": 1}}, {"text": "A", "by": {"x": 5}}]}, "responses.by.x"),
    ],
)
def test_numbers_anywhere_beside_a_list_are_asked_about_and_the_hint_works(planned, record, path):
    with pytest.raises(Refused, match=f"scores: {path}"):
        planned([Q | record])
    assert words(planned([Q | record], columns={"scores": path})) == [["A", "B"]]


@pytest.mark.parametrize("column", ["winner", "best", "chosen_idx", "label"])
def test_a_column_that_picks_from_a_list_is_asked_about_and_the_hint_works(planned, column):
    records = [Q | {"responses": ["B", "A"], column: 1}]
    for columns in ({}, {"winner": column}):
        with pytest.raises(Refused, match=rf"(?s)winner: {column}.*: responses\.0, \w+: responses\.1"):
            planned(records, columns=columns)
    winners = {0: "responses.0", 1: "responses.1"}
    columns = {} if column == "winner" else {"winner": column}
    assert words(planned(records, columns=columns, winners=winners)) == [["A", "B"]]


@pytest.mark.parametrize(
    ("more", "message"), [({"labels": ["bad", "good"]}, "'labels' may"), ({"finish_reasons": ["stop"] * 2}, "rank")]
)
def test_a_list_that_is_judged_in_words_or_not_at_all_is_not_taken_as_ordered(planned, more, message):
    records = [Q | {"responses": ["A", "B"]} | more]
    with pytest.raises(Refused, match=message):
        planned(records)
    assert words(planned(records, columns={"responses": "responses"})) == [["A", "B"]]


def test_a_list_of_one_answer_is_dropped(planned):
    made = planned([Q | {"output": ["A", "B"]}, Q | {"output": ["A"]}])
    assert words(made) == [["A", "B"]] and made.summary["dropped"] == {"only one answer": 1}


def test_lists_in_cells_are_turns_in_an_arena_table_and_text_in_a_pair(planned):
    asked, first, second = '["b", "a"]', '["a", "b"]', '["b", "c"]'
    assert words(planned([{"prompt": asked, "chosen": first, "rejected": second}])) == [[first, second]]
    arena = {"prompt": asked, "response_a": first, "response_b": second, "winner": "model_a"}
    chats = {
        side: [user("b"), assistant(one), user("a"), assistant(two)]
        for side, (one, two) in (("chosen", "ab"), ("rejected", "bc"))
    }
    assert planned([arena]).texts == planned([chats]).texts


def test_conversations_as_bare_texts_are_not_taken_for_several_answers(planned):
    with pytest.raises(Refused, match="give each its role"):
        planned([{"chosen": ["Hi", "Hello"], "rejected": ["Hi", "Go away"]}])


def test_of_too_many_answers_the_best_the_worst_and_a_spread_stay(planned):
    made = planned([Q | {"responses": list("ABCDEFG")}, Q | {"responses": ["A", "B"]}], answers=3)
    assert words(made) == [["A", "D", "G"], ["A", "B"]] and "dataset.answers=7" in made.warnings
    assert made.summary["rankings"] == {"answers": 5, "pairs": 4, "answers_left_out": 4}


def test_a_list_of_two_is_the_same_data_as_a_pair(planned):
    pair, listed = Q | {"chosen": "A", "rejected": "B"}, Q | {"responses": ["B", "A"], "scores": [0, 1]}
    assert planned([pair]).examples.digest() == planned([listed]).examples.digest()


def test_ties_and_weights_change_the_datas_identity(planned):
    record = Q | {"responses": ["A", "B", "C"], "scores": [2, 1, 0]}
    made = [planned([record | change], answers=3).examples for change in ({}, {"scores": [2, 1, 1]}, {"weight": 2})]
    assert len({examples.digest() for examples in made}) == 3
    assert [examples.weights.tolist() for examples in made] == [[1], [1], [2]]


def test_kto_makes_labels_of_scores_only_at_a_threshold(planned):
    records = [Q | {"responses": ["A", "B", "C"], "scores": [3, 5, 4]}]
    with pytest.raises(Refused, match=r"dataset\.threshold"):
        planned(records, "kto")
    assert planned(records, "kto", threshold=4).examples.values.tolist() == [0, 1, 1]


@pytest.mark.parametrize("prompt", ["Q", [user("Q")]])
def test_an_answer_that_was_cut_off_has_no_stop_token(planned, prompt):
    record = {"prompt": prompt, "responses": ["A", "B"], "scores": [0, 1], "finish_reasons": ["length", "stop"]}
    made = planned([record, record | {"responses": [], "scores": [], "finish_reasons": []}])
    ((_, finished, unfinished),) = made.texts
    assert finished.startswith("«B<|im_end|>") and unfinished == "«A»"
    assert made.summary["dropped"] == {"no answer to train on": 1}


def test_a_group_stays_on_one_side_under_any_template(planned):
    records = [{"prompt": str(number), "completion": "A", "user": {"id": number % 10}} for number in range(50)]
    held = [
        planned(records, "sft", eval=0.2, split_by="user.id", chat_template=template).examples.eval.tolist()
        for template in ("none", "model")
    ]
    assert held[0] == held[1] and len(held[0]) == 5 * len({number % 10 for number in held[0]}) > 0


def test_a_generated_record_trains_on_the_prompt_that_it_was_drawn_from(planned):
    asked = {"system": "S", "history": [["H", "I"]], "question": "Q", "context": "C", "topic": "trees"}
    records = [asked | {"chosen": "A", "rejected": "B"}, {"question": "R", "chosen": "A", "rejected": "B"}]
    made = planned(records)
    trained = [made.examples[number].prompt.tolist() for number in (0, 1)]
    prompts = list(read_prompts(made.job, made.renderer, records))
    assert [prompt.ids for prompt in prompts] == trained and prompts[0].output["topic"] == "trees"
    assert [prompt.hash for prompt in prompts] == made.examples.entries["prompt_hash"].tolist()
    assert prompt_ids(made.job, made.renderer, [user("R")]) == trained[1]
    answers = {"responses": ["", "X", "X"], "finish_reasons": ["stop"] * 3}
    written = json.loads(json.dumps([prompt.output | answers for prompt in prompts]))
    each = load_examples(made.job, made.renderer, LengthLimits.of(made.job, 512), written, each_answer=True)
    assert [each[number].prompt.tolist() for number in each.train] == [ids for ids in trained for _ in range(3)]
    assert each.places[:, 0].tolist() == [0, 1, 2] * 2
