"""The sampler against an obvious loop: one sequence, the whole model for each token, and a cumulative sum."""

import numpy as np
import pytest
import torch

import neuron_po
from neuron_po.job.on_policy import Rollout
from tests.support.parity import load_plain

_draw = np.random.RandomState(0).randint
_OPENING = _draw(70, 300, 9).tolist()
# With a shared opening, one that is a prefix of others, a single token, and one that is longer than a row of 16.
PROMPTS = [_OPENING + _draw(70, 300, size).tolist() for size in (0, 1, 4, 20)] + [[77], _draw(70, 300, 12).tolist()]


@torch.no_grad()
def plain_answer(model, prompt, seed, rollout, stop_ids):
    ids, logps = [], []
    for uniform in np.random.RandomState(seed).random_sample(rollout.max_new_tokens):
        if model.config.is_encoder_decoder:
            logits = model(input_ids=torch.tensor([prompt]), labels=torch.tensor([[*ids, 0]])).logits[0, -1]
        else:
            logits = model(input_ids=torch.tensor([prompt + ids]), use_cache=False).logits[0, -1]
        if rollout.temperature == 0:
            ids.append(int(logits.argmax()))
        else:
            chances = nucleus((logits.double() / rollout.temperature).softmax(0), rollout.top_p)
            ids.append(int((chances.cumsum(0) <= uniform).sum()))
        logps.append(float(logits.log_softmax(0)[ids[-1]]))
        if ids[-1] in stop_ids:
            break
    return ids, logps


def nucleus(chances, top_p):
    ordered, order = chances.sort(descending=True)
    kept = chances.index_fill(0, order[ordered.cumsum(0) - ordered >= top_p], 0)
    return kept / kept.sum()


def check_sampling(*jobs, settings=({"temperature": 0}, {"temperature": 0.7, "top_p": 0.8}), lock_step=False):
    """On whatever backend and ranks this process has. Frequent stop ids make the answers end at different times."""
    for job in jobs:
        model, prompts = load_plain(job["model"], job.get("adapter")), PROMPTS * 2
        with neuron_po.Learner(job) as learner:
            stop_ids = learner.model.renderer.stop_ids
            stop_ids += range(100, 300, 5)
            if lock_step:
                learner._completer._greatest = lambda number, ranks=learner.ranks: int(ranks.gather(number).max())
            for changes in settings:
                rollout = Rollout(**{"max_new_tokens": 7, "slots": 3} | job.get("rollout", {}) | changes)
                found = learner.complete(prompts, range(len(prompts)), rollout)
                for seed, (prompt, answer) in enumerate(zip(prompts, found, strict=True)):
                    ids, logps = plain_answer(model, prompt, seed, rollout, stop_ids)
                    assert answer.token_ids == ids, (seed, changes, answer.token_ids, ids)
                    assert answer.logprobs == pytest.approx(logps, abs=1e-5)
                    assert answer.finish_reason == ("stop" if ids[-1] in stop_ids else "length")
