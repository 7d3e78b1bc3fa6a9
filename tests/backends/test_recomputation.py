from contextlib import nullcontext

import pytest
import torch
from torch.multiprocessing.reductions import StorageWeakRef
from torch.nn.functional import gelu, silu

from neuron_po.backends.recomputation import recomputing_activations

pytestmark = pytest.mark.both_stacks


def gated_mlp(activation, keeping):
    """The gradients, and which of the activation and the product were still held before the backward pass."""
    torch.manual_seed(0)
    leaves = gate, up, down = [torch.randn(shape, requires_grad=True) for shape in ((2, 3, 8), (2, 3, 8), (8, 4))]
    with keeping:
        active = activation(gate)
        product = active * up
        flat = product.view(6, 8)
        loss = (flat @ down).square().sum()
    storages = [StorageWeakRef(tensor.untyped_storage()) for tensor in (active, product)]
    del active, product, flat
    held = [not storage.expired() for storage in storages]
    return torch.autograd.grad(loss, leaves), held


@pytest.mark.parametrize("activation", [silu, gelu, lambda gate: gelu(gate, approximate="tanh")])
def test_a_gated_mlp_holds_two_tensors_fewer_and_has_the_same_gradients(activation):
    plain, held_plainly = gated_mlp(activation, nullcontext())
    recomputed, held = gated_mlp(activation, recomputing_activations())
    assert held_plainly == [True, True] and held == [False, False]
    assert all(map(torch.equal, plain, recomputed))


@pytest.mark.parametrize(
    "made",
    [
        lambda x: (x * x).t(),
        lambda x: (x * x)[1:],
        lambda x: x * torch.arange(4.0),
        lambda x: (x + 1).mul_(x),
        lambda x: silu(x + 1, inplace=True),
        lambda x: (x * x).add_(1),
        lambda x: (x * x).view(16).mul_(x.view(16)),
    ],
)
def test_views_and_changes_in_place_keep_their_gradients(made):
    x = torch.randn(4, 4, generator=torch.Generator().manual_seed(0), requires_grad=True)
    with recomputing_activations():
        loss = made(x).sin().sum()
    assert torch.equal(*torch.autograd.grad(loss, x), *torch.autograd.grad(made(x).sin().sum(), x))


def test_changing_a_kept_tensor_is_still_an_error():
    with recomputing_activations():
        kept = torch.ones(2, requires_grad=True) + 1
        loss = kept.sin().sum()
    kept.add_(1)
    with pytest.raises(RuntimeError, match="changed in place"):
        loss.backward()
