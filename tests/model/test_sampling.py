"""Batched answers against transformers' plain generation, and draws against the model's probabilities."""

from pathlib import Path

import pytest
import torch
from transformers import AutoModelForCausalLM, AutoModelForSeq2SeqLM

import neuron_po
from neuron_po.generation.sampling import Request, Sampler, Sampling
from neuron_po.model.weights.adapter import start_values
from neuron_po.model.weights.weights import Weights
from neuron_po.planning.setup import describe_model
from tests.support import named_families, plain

pytestmark = pytest.mark.both_stacks
PROMPTS = [[5, 9, 40, 41, 77, 12], [30, 31], [8, 100, 7, 7], [60, 61]]


def sampler_of(model):
    job = neuron_po.load_job({"type": "sft", "model": str(model)})
    chat, model_spec = describe_model(job, "2025-01-01")
    weights = Weights(job.model)
    return Sampler(model_spec, chat, weights, start_values(model_spec, weights, 0), "float32")


@pytest.mark.parametrize("family", ["llama", "flan_t5", "lfm2"])
def test_a_batch_gives_each_prompt_the_answer_that_it_gets_alone(zoo, family):
    model = zoo.model() if family == "llama" else named_families.checkpoint(zoo, family)
    sampler, has_encoder = sampler_of(model), family == "flan_t5"
    stock = (AutoModelForSeq2SeqLM if has_encoder else AutoModelForCausalLM).from_pretrained(Path(model))
    written = sampler.write([Request(prompt) for prompt in PROMPTS], Sampling(6))
    for prompt, found in zip(PROMPTS, written, strict=True):
        ids = torch.tensor([prompt])
        output = stock.generate(ids, attention_mask=torch.ones_like(ids), max_new_tokens=6, decoder_start_token_id=0)
        expected = output[0, 1 if has_encoder else len(prompt) :]
        assert found.text == sampler.renderer.tokenizer.decode(expected, skip_special_tokens=True)


def test_draws_follow_the_models_probabilities_at_the_temperature(zoo):
    sampler, count = sampler_of(zoo.model()), 2000
    written = sampler.write([Request(PROMPTS[1], seed) for seed in range(count)], Sampling(1, temperature=0.2))
    with torch.no_grad():
        chances = (plain.load(zoo.model())(torch.tensor([PROMPTS[1]])).logits[0, -1] / 0.2).softmax(0)
    texts = [sampler.renderer.tokenizer.decode([token], skip_special_tokens=True) for token in range(len(chances))]
    for token in chances.topk(3).indices:
        expected = sum(chance for chance, text in zip(chances.tolist(), texts, strict=True) if text == texts[token])
        drawn = sum(one.text == texts[token] for one in written) / count
        assert drawn == pytest.approx(expected, abs=4 * (expected / count) ** 0.5)


def test_a_narrow_top_p_is_greedy(zoo):
    sampler, requests = sampler_of(zoo.model()), [Request(prompt, seed) for seed, prompt in enumerate(PROMPTS)]
    assert sampler.write(requests, Sampling(4, temperature=1, top_p=1e-6)) == sampler.write(requests, Sampling(4))


def test_an_answer_ends_at_a_stop_token_or_is_marked(zoo):
    sampler = sampler_of(zoo.model(max_position_embeddings=8))
    assert [one[1:] for one in sampler.write([Request(PROMPTS[0]), Request([5] * 8)], Sampling(5))] == [
        ("length", 2),
        ("length", 0),
    ]
    with torch.no_grad():
        sampler.renderer.stop_ids.append(int(sampler.model(torch.tensor([PROMPTS[0]])).logits[0, -1].argmax()))
    assert sampler.write([Request(PROMPTS[0])], Sampling(5)) == [("", "stop", 0)]


def test_a_continued_text_keeps_the_space_that_opens_its_answer(zoo):
    sampler = sampler_of(zoo.model(tokenizer="pieces"))
    prompt, whole = (sampler.renderer.tokenizer(text).input_ids for text in ("the cat", "the cat sat"))
    assert sampler._decode(Request(prompt, continues_text=True), whole[len(prompt) :]).text == " sat"
