"""Whatever the trees, rows and ranks, a step's loss and gradient are those of plain sequences."""

import numpy as np
import pytest
import torch

from neuron_po.backends.eager import Backend
from neuron_po.backends.selection import Choice
from neuron_po.data.pack.batches import build_chain
from neuron_po.data.pack.format import BatchFormat
from neuron_po.engine.optimizer import AdamStep, OptimizerState, adamw
from neuron_po.model.network.earlier_rows import AttentionSettings, attend_across_rows
from tests.support import trees
from tests.support.processes import call


@pytest.mark.parametrize("name", trees.CASES)
def test_random_trees_match_plain_sequences(job, zoo, name):
    trees.check_against_plain([trees.case(job, zoo, name)], seeds=range(4))


def test_random_trees_match_at_tensor_and_data_parallel_two(job, zoo):
    jobs = [trees.case(job, zoo, name, tensor_parallel_size=2) for name in trees.CASES]
    call(trees.check_against_plain, jobs, (0, 1), ranks=4)


def test_the_drawn_trees_hold_every_hard_case():
    examples = [example for seed in range(4) for example in trees.draw_step(seed, 2).examples]
    texts = [[[*one.prompt, *trees.unmarked(answer)] for answer in one.answers] for one in examples]
    assert any(first == second for first, second in texts)
    assert any(first == second[: len(first)] != second for first, second in texts)
    assert any(len(one.prompt) < trees.ROW < len(one.prompt) + len(one.answers[0]) for one in examples)
    assert any(one.size > 2 * trees.ROW for one in examples) and any(one.size <= trees.ROW for one in examples)


def test_a_loss_on_the_host_meets_the_same_dropout_masks(job, zoo):
    trees.check_dropout(trees.case(job, zoo, "pairs", lora__dropout=0.3))


@pytest.mark.parametrize(("window", "softcap", "dropout"), [(None, None, 0.0), (3, 0.7, 0.4)])
def test_attention_across_rows_has_the_gradient_of_its_values(window, softcap, dropout, monkeypatch):
    monkeypatch.setattr(torch.Tensor, "float", torch.Tensor.double)
    example = trees.Example(np.arange(3), [np.arange(5, 9), np.arange(9, 12)])
    chain = build_chain(BatchFormat(1, 3, context_rows=3), [example], [[0]], length=3)
    tokens = [torch.from_numpy(batch.tokens) for batch in reversed(chain.batches)]
    settings = AttentionSettings(0.6, window, softcap, dropout, Backend(Choice("cpu", "test", "float32")))

    def attend(query, *rows):
        torch.manual_seed(0)
        return attend_across_rows(query, list(rows), tokens, settings)

    torch.manual_seed(1)
    inputs = [torch.randn(1, heads, 3, 2, dtype=torch.float64, requires_grad=True) for heads in (2, *[1] * 6)]
    assert torch.autograd.gradcheck(attend, inputs, fast_mode=True)


def test_the_update_is_torchs_adamw_after_clipping():
    parameter = torch.nn.Parameter(torch.tensor([1.0, -2.0, 3.0]))
    optimizer = torch.optim.AdamW([parameter], 0.1, (0.8, 0.9), 1e-3, weight_decay=0.2)
    state = OptimizerState(parameter.detach().clone(), *torch.zeros(3, 3))
    for step, gradient in enumerate(torch.tensor([[3.0, 0.0, -4.0], [0.1, 0.2, 0.3]]), 1):
        parameter.grad = gradient.clone()
        expected_norm = torch.nn.utils.clip_grad_norm_([parameter], 2.0)
        optimizer.step()
        numbers = torch.tensor(AdamStep.of(step, 0.1, (0.8, 0.9), 1e-3, weight_decay=0.2, max_norm=2.0))
        state, norm = adamw(state._replace(gradient=gradient), numbers)
        torch.testing.assert_close((state.adapter, norm[0]), (parameter.detach(), expected_norm))
