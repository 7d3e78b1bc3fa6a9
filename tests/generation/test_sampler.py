"""Sampling on the engine, against an obvious loop in plain transformers and PEFT."""

import numpy as np
import pytest
import torch

import neuron_po
from neuron_po.backends.eager import Backend
from neuron_po.backends.selection import Choice
from neuron_po.data.examples import Example
from neuron_po.engine.draws import DrawSettings, TokenDrawer
from neuron_po.engine.programs import COLUMNS
from neuron_po.engine.sampler import Answer
from neuron_po.job.on_policy import Rollout
from tests.support import named_families
from tests.support.processes import call
from tests.support.sampling import PROMPTS, check_sampling, nucleus


def adapted(job, zoo, family, **changes):
    model = zoo.model(family) if family in ("llama", "mistral", "gemma2") else named_families.checkpoint(zoo, family)
    return job(
        model=str(model), adapter=zoo.adapter(model) if family in ("llama", "mistral", "gemma2") else None, **changes
    )


@pytest.mark.both_stacks
@pytest.mark.parametrize("family", ["llama", "gemma2", "gpt_oss", "flan_t5", "lfm2"])
def test_answers_are_those_of_the_obvious_loop(job, zoo, family):
    check_sampling(adapted(job, zoo, family))


def test_fixed_shapes_give_the_same_answers(job, zoo, monkeypatch):
    """The path of a compiled backend, run eagerly: a pool of few rows that is reused, and reads every few steps."""
    start = Backend.start
    monkeypatch.setattr(
        Backend, "start", lambda self, *given: start(self, *given) or setattr(self, "skips_padding", False)
    )
    check_sampling(adapted(job, zoo, "mistral", shape=[1, 16], context=32), adapted(job, zoo, "llama", shape=[2, 32]))


def test_ranks_give_the_same_answers(job, zoo):
    call(check_sampling, adapted(job, zoo, "gemma2", tensor_parallel_size=2), ranks=4)


@pytest.mark.parametrize(("temperature", "top_p"), [(1.0, 1.0), (0.5, 1.0), (1.3, 0.7)])
def test_frequencies_follow_the_softmax(temperature, top_p):
    logits, count = torch.randn(700, generator=torch.Generator().manual_seed(0)) * 2.5, 4000
    uniform = torch.from_numpy(np.random.RandomState(0).random_sample(count)).float()
    draw = TokenDrawer(len(logits), Backend(Choice("cpu", "a test", "float32")))
    drawn = draw(logits.expand(count, -1), uniform, torch.tensor(DrawSettings.of(temperature, top_p)), top_p < 1)
    chances = nucleus((logits / temperature).softmax(0), top_p)
    frequencies = drawn.ids.bincount(minlength=len(logits)) / count
    assert not frequencies[chances == 0].any()
    assert ((frequencies - chances).abs() <= 4 * (chances / count).sqrt() + 2 / count).all()
    entropy = torch.distributions.Categorical(logits=logits / temperature).entropy()
    torch.testing.assert_close(drawn.values, torch.stack([logits.log_softmax(0)[drawn.ids], entropy.expand(count)], 1))


def test_the_extreme_uniform_numbers_draw_tokens_that_are_kept():
    logits = torch.tensor([-9.0, 1.0, 1.0, -9.0]).expand(2, -1)
    draw = TokenDrawer(4, Backend(Choice("cpu", "a test", "float32")))
    assert draw(logits, torch.tensor([0.0, 1.0]), torch.tensor(DrawSettings.of(1, 0.9)), True).ids.tolist() == [1, 2]


def test_the_samplers_log_probabilities_are_the_trainers_and_slots_stay_busy(job, zoo):
    with neuron_po.Learner(adapted(job, zoo, "llama", lora__trainable_tokens=list(range(80, 200)))) as learner:
        learner.state = learner.engine.load(learner.model.adapter * 1.5)
        learner.model.renderer.stop_ids.extend(range(100, 300, 7))
        prompts = PROMPTS * 8
        found = learner.complete(prompts, range(len(prompts)), Rollout(max_new_tokens=30, slots=5))
        examples = [Example(np.array(ids), [np.array(one.token_ids)]) for ids, one in zip(prompts, found, strict=True)]
        scored = learner.passes.score_all(learner.state, examples, "", tokens=30).sums[:, 0, COLUMNS:]
        use = learner.engine.sampler.use
    for one, expected in zip(found, scored, strict=True):
        assert one.logprobs == pytest.approx(expected[: len(one.logprobs)], abs=1e-5)
    assert len({len(one.token_ids) for one in found}) > 10 and use.working == use.total > 0


def test_an_answer_ends_at_a_stop_string_or_the_models_last_position(job, zoo):
    with neuron_po.Learner(job(model=zoo.model(max_position_embeddings=24))) as learner:
        (whole,) = learner.complete([PROMPTS[0]], [0], Rollout(max_new_tokens=99))
        assert (len(whole.token_ids), whole.finish_reason) == (24 - 9, "length")
        stop = learner.model.renderer.tokenizer.decode(whole.token_ids[4:6])
        (stopped,) = learner.complete([PROMPTS[0]], [0], Rollout(stop=["never", stop]))
        assert (stopped.text, stopped.finish_reason) == (whole.text.partition(stop)[0], "stop")
        assert stopped.token_ids == whole.token_ids[:6]
        assert learner.sample([" cat" * 30], n=2) == [{"prompt": " cat" * 30, "responses": [], "finish_reasons": []}]


def test_the_text_keeps_special_tokens_and_an_opening_space(job, zoo):
    with neuron_po.Learner(job(model=zoo.model(tokenizer="pieces"))) as learner:
        tokenizer = learner.model.renderer.tokenizer
        prompt, whole = (tokenizer(text).input_ids for text in ("the cat", "the cat sat"))
        answer = Answer(tuple(prompt), None, [*whole[len(prompt) :], tokenizer.bos_token_id, tokenizer.eos_token_id])
        assert learner._completer._completion(answer, [], True).text == f" sat{tokenizer.bos_token}"
