"""`rank` with each kind of reward. The expected scores come from plain transformers."""

from pathlib import Path

import pytest
import torch
from transformers import AutoConfig, AutoModelForSequenceClassification, AutoTokenizer

import neuron_po
from neuron_po import Refused
from tests.evaluation.support import read_rows
from tests.support import tiny
from tests.support.data import assistant, user
from tests.support.processes import cli

ANSWERS = [" no", "", " yes it is", " no", *(" cat" * count for count in range(1, 70, 9))]
RECORDS = [
    {"question": "why", "truth": " no", "responses": ANSWERS},
    {"question": "it is", "truth": None, "responses": [" yes"]},
]


def classifier(zoo, family, tokenizer="base", name="scorer", **changes):
    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_attention_heads": 2, "num_hidden_layers": 1}
    settings = {"vocab_size": 320, "num_labels": 1, "initializer_range": 0.5, "pad_token_id": 0} | changes
    torch.manual_seed(0)
    model = AutoModelForSequenceClassification.from_config(AutoConfig.for_model(family, **sizes, **settings)).eval()
    model.save_pretrained(name)
    zoo.tokenizer(tokenizer).save_pretrained(name)
    return torch.no_grad()(lambda **inputs: model(**inputs).logits.item()), AutoTokenizer.from_pretrained(name)


def scores(reward, records=RECORDS, **options):
    return [record["scores"] for record in neuron_po.rank(reward, records, **options)]


def is_right(completions, truth, **kwargs):
    return [None if right is None else answer == right for answer, right in zip(completions, truth, strict=True)]


@pytest.mark.parametrize(("family", "most"), [("deberta-v2", 24), ("roberta", 23)])
def test_an_encoder_reads_a_pair_of_texts_and_scores_nothing_past_its_positions(zoo, family, most):
    reward, tokenizer = classifier(zoo, family, max_position_embeddings=24)
    pairs = [tokenizer(["why"], [answer], return_tensors="pt") for answer in ANSWERS]
    expected = [reward(**pair) if pair.input_ids.shape[1] <= most else None for pair in pairs]
    assert None in expected and len(set(expected)) > 4
    assert scores("scorer")[0] == pytest.approx(expected)
    # An answer that the model could not score has no sum either.
    summed = [{"source": "scorer", "weight": 2}, is_right]
    expected = [value and 2 * value + (answer == " no") for value, answer in zip(expected, ANSWERS, strict=True)]
    assert scores(summed)[0] == pytest.approx(expected)


def test_a_published_decoder_scores_every_answer_through_its_template_on_two_ranks(zoo):
    reward, tokenizer = classifier(zoo, "llama", "bpe")
    chats = [tokenizer.apply_chat_template([user("why"), assistant(text)], tokenize=False) for text in ANSWERS]
    expected = [reward(input_ids=tokenizer(chat, return_tensors="pt").input_ids) for chat in chats]
    Path("job.yaml").write_text("{type: reward, model: scorer, precision: float32, shape: [1, 32]}")
    assert scores("job.yaml")[0] == pytest.approx(expected, abs=1e-4)
    Path("check.py").write_text("def says_no(completions): return [text == ' no' for text in completions]")
    source = tiny.write_rows(Path("answers.jsonl"), RECORDS)
    cli("rank", "[scorer, 'check.py:says_no']", source, "--output", "out.jsonl", "precision=float32", "world_size=2")
    found = read_rows("out.jsonl")[0]["scores"]
    assert found == pytest.approx([a + (b == " no") for a, b in zip(expected, ANSWERS, strict=True)], abs=1e-4)


def test_what_is_no_reward_is_refused_by_name(zoo):
    classifier(zoo, "bert", num_labels=3)
    for reward, overrides, message in [
        ("scorer", (), "has 3 labels"),
        (zoo.model(), (), "is a LlamaForCausalLM"),
        ("./nowhere", (), "is no function"),
        (is_right, "shape=[1,64]", "shape: .* has no effect"),
    ]:
        with pytest.raises(Refused, match=message):
            scores(reward, overrides=overrides)


def test_a_function_sees_the_columns_and_a_file_is_continued_only_under_the_same_scores():
    source, factor = tiny.write_rows(Path("answers.jsonl"), RECORDS), 1

    def scaled(prompts, question, **columns):
        assert prompts == question
        return [value and value * factor for value in is_right(**columns)]

    assert neuron_po.rank(scaled, source, output="out.jsonl")["unscored"] == 1
    right = [float(answer == " no") for answer in ANSWERS]
    assert read_rows("out.jsonl") == [RECORDS[0] | {"scores": right}, RECORDS[1] | {"scores": [None]}]
    assert neuron_po.rank(scaled, source, output="out.jsonl")["resumed"] == 2
    factor = 2
    with pytest.raises(Refused, match=r"another reward: .*line 1 scored"):
        neuron_po.rank(scaled, source, output="out.jsonl")
