"""Random steps of token ids, taken by the engine and by plain transformers and PEFT, one sequence at a time."""

from dataclasses import dataclass
from itertools import permutations

import numpy as np
import torch
from peft import get_peft_model_state_dict
from torch.nn.functional import logsigmoid

import neuron_po
from neuron_po.backends.opening import open_backend
from neuron_po.data.examples import Example, unmarked
from neuron_po.distributed.ranks import Ranks
from neuron_po.learner.device import Device
from neuron_po.learner.learner import Learner
from neuron_po.learner.minibatch import Minibatch
from neuron_po.learner.open import Model
from neuron_po.learner.own_loss import on_first_rank, plain_loss
from neuron_po.model.weights.adapter import unflatten
from neuron_po.planning.setup import prepare
from tests.support import plain

BETA, BASELINE = 0.1, 0.3
ROW, CONTEXT = 16, 64


@dataclass
class Step:
    examples: list
    ranks: np.ndarray
    labels: np.ndarray
    weights: np.ndarray


def draw_step(seed, answers, count=6, context=CONTEXT):
    """Deep and wide trees: a text goes on from any point of an earlier one, and may add nothing to it."""
    draw, texts = np.random.RandomState(seed), [np.zeros(0, int)]

    def grown(earlier, most):
        stem = earlier[draw.randint(len(earlier))]
        stem = stem[: draw.choice([len(stem), draw.randint(len(stem) + 1)])]
        added = draw.randint(3, 200, size=draw.choice([0, 2, 5, 20]) if len(stem) else draw.choice([1, 3, 14]))
        return np.concatenate([stem, added])[:most]

    examples, ranks = [], np.full((count, answers), -1)
    for number in range(count):
        prompt, own = grown(texts, context // draw.choice([2, 16])), [np.zeros(0, int)]
        for _ in range(draw.randint(min(answers, 2), answers + 1)):
            own.append(grown(own, (context - len(prompt)) // answers))
        texts.append(np.concatenate([prompt, own[-1]]))
        # Some tokens are only context, as a tool's result is.
        marked = [np.where((draw.rand(len(one)) < 0.2) & (np.arange(len(one)) > 0), ~one, one) for one in own[1:]]
        examples.append(Example(prompt, marked))
        ranks[number, : len(marked)] = np.cumsum([0, 1, *draw.randint(2, size=answers)])[: len(marked)]
    return Step(examples, ranks, draw.randint(2, size=count).astype(float), draw.choice([0.5, 1, 2], size=count))


def spread(answers):
    """Couples a step's examples."""
    margin = answers.log_ratio[:, 0] - answers.log_ratio[:, 1]
    return torch.logsumexp(-0.2 * margin, 0), {"widest": margin.max()}


def mean_margin_loss(answers):
    """The sigmoid loss of pairs, as a user would write it."""
    losses = -logsigmoid(BETA * (answers.log_ratio[:, 0] - answers.log_ratio[:, 1]))
    return (losses * answers.weights).sum() / answers.weights.sum()


def open_learner(job, backend=None, ranks=None):
    setup, ranks = prepare(neuron_po.load_job(job), planning=backend is not None), ranks or Ranks()
    if backend is None:
        backend = open_backend(setup.job, setup.choice)
        backend.start(ranks, setup.layout)
    model = Model(setup.job)
    model.setup = setup
    return Learner.on(model, Device(backend, ranks, None), trains=True)


def take_step(learner, step, reference, function=None):
    """The loss, and the gradient of all ranks together."""
    learner.state.gradient, learner._minibatches = None, 0
    # The reference scores are made up, so the policy must not stand in for them.
    learner.has_moved = True
    batch = Minibatch(step.examples, None, step.ranks, step.labels, step.weights, reference=reference[..., None])
    if learner.objective.needs_baseline:
        scores = learner.passes.score_all(learner.state, step.examples, "").sums[:, 0, 0]
        batch.mismatched, batch.mismatched_reference = [step.examples], scores - BASELINE
    loss = learner.backward(batch, function and on_first_rank(plain_loss(function), learner.ranks)).outcome().loss
    own = torch.zeros(len(learner.state.shard)) if learner.state.gradient is None else learner.state.gradient.cpu()
    gradient = learner.engine._shard_on_host.as_whole(own)
    return loss, torch.from_numpy(learner.ranks.sum(gradient.numpy())).float()


def _plain_score(model, head, prompt, answer):
    if head is not None:
        ids = torch.tensor([[*prompt, *unmarked(answer)]])
        return model.base_model.model.model(ids).last_hidden_state[0, -1] @ head[0]
    return plain.token_logps(model, prompt.tolist(), unmarked(answer).tolist())[answer >= 0].sum()


def _plain_example(name, scores, ranks, label):
    pairs = [(i, j) for i, j in permutations(range(len(scores)), 2) if ranks[i] < ranks[j]]
    if name in ("sigmoid", "bradley_terry"):
        margin, scale = (0, BETA) if name == "sigmoid" else (label, 1)
        return sum(-logsigmoid(scale * (scores[i] - scores[j]) - margin) for i, j in pairs) / len(pairs)
    if name == "plackett_luce":
        choices = [[i, *(j for first, j in pairs if first == i)] for i in range(len(scores))]
        return -sum(torch.stack([BETA * scores[n] for n in among]).log_softmax(0)[0] for among in choices)
    return 1 - torch.sigmoid(BETA * (scores[0] - BASELINE) * (1 if label else -1))


def plain_step(job, learner, step):
    """A reference near the policy's scores, and the loss and gradient against it."""
    name, shapes = learner.objective.losses[0], learner.engine.spec.model_spec.trainable()
    model, head_name = plain.load(job["model"], job["adapter"], trainable=True), "base_model.model.score.weight"
    head = unflatten(shapes, learner.state.weights.cpu()).get(head_name)
    head = None if head is None else head.clone().requires_grad_()
    scores = [[_plain_score(model, head, one.prompt, answer) for answer in one.answers] for one in step.examples]
    reference, draw = np.zeros(step.ranks.shape), np.random.RandomState(0)
    for row, own in zip(reference, scores, strict=True):
        row[: len(own)] = [(score.item() + 3 * draw.randn()) * learner.objective.needs_reference for score in own]
    ratios = [[score - row[n] for n, score in enumerate(own)] for row, own in zip(reference, scores, strict=True)]
    if name == "function":
        loss = torch.logsumexp(torch.stack([-0.2 * (own[0] - own[1]) for own in ratios]), 0)
    elif name == "nll":
        tokens = [(one.answers[0] >= 0).sum() for one in step.examples]
        loss = -sum(own[0] * weight for own, weight in zip(scores, step.weights, strict=True)) / (step.weights @ tokens)
    else:
        losses = map(_plain_example, [name] * len(ratios), ratios, step.ranks, step.labels)
        loss = sum(one * weight for one, weight in zip(losses, step.weights, strict=True)) / step.weights.sum()
    loss.backward()
    gradients = {name: parameter.grad for name, parameter in model.named_parameters() if parameter.requires_grad}
    gradients = get_peft_model_state_dict(model, gradients, save_embedding_layers=False)
    gradients[head_name] = None if head is None else head.grad
    return reference, loss.item(), torch.cat([gradients[name].flatten() for name in shapes])


def assert_same_step(found, loss, gradient):
    assert abs(found[0] - loss) <= 1e-5 * max(abs(loss), 1)
    assert (found[1] - gradient).norm() <= 1e-5 * gradient.norm() + 1e-6


def check_against_plain(jobs, seeds=(0, 1, 2)):
    """On whatever backend and ranks this process has."""
    for job in jobs:
        learner = open_learner(job)
        for seed in seeds:
            step = draw_step(seed, learner.engine.format.answers)
            reference, *expected = plain_step(job, learner, step)
            assert_same_step(
                take_step(learner, step, reference, spread if "function" in job["loss"] else None), *expected
            )


def check_dropout(job):
    """A loss taken on the host, after a pass of its own, must meet the masks that the gradient's pass does."""
    step, results = draw_step(3, 2), []
    for loss, function in (({}, None), ({"function": "python"}, mean_margin_loss)):
        learner = open_learner(job | {"loss": loss})
        reference = learner.passes.score_all(learner.state, step.examples, "").sums[..., 0]
        results.append(take_step(learner, step, reference, function))
    assert abs(results[0][0] - np.log(2)) > 1e-3
    assert_same_step(results[1], *results[0])


CASES = {
    "pairs": ("dpo", "mistral", {}),
    "rankings": ("dpo", "llama", {"dataset__answers": 8, "shape": [2, ROW]}),
    "plackett_luce": ("dpo", "llama", {"dataset__answers": 4, "loss": {"type": "plackett_luce"}}),
    "coupled": ("dpo", "qwen2", {"loss": {"function": "python"}, "train__gradient_checkpointing": True}),
    "kto": ("kto", "gemma2", {"shape": [2, ROW]}),
    "reward": ("reward", "llama", {"dataset__answers": 3}),
    "sft": ("sft", "llama", {"train__gradient_checkpointing": True}),
    "one row": ("dpo", "gemma2", {"shape": [2, CONTEXT]}),
}


def case(job, zoo, name, **more):
    objective, family, changes = CASES[name]
    model = zoo.model(family)
    settings = {"loss": {}, "shape": [1, ROW], "context": CONTEXT} | changes | more
    return job(objective, model=model, adapter=zoo.adapter(model), **settings)
