"""Mixtures of experts: no dropped token, fixed shapes, and the routers' auxiliary loss."""

import pytest
import torch

from neuron_po.backends.eager import Backend
from neuron_po.backends.selection import Choice
from neuron_po.model.network.mixture.dispatch import buffer_shape, top_k
from neuron_po.model.network.mixture.experts import Experts, StackedWeight
from neuron_po.model.probe.operators import lacking_on_neuron
from tests.support import any_model, named_families, parity

TOKENS, EXPERTS, K = 37, 6, 2


def routings():
    draw = torch.Generator().manual_seed(0)
    yield torch.rand(TOKENS, EXPERTS, generator=draw).argsort(1)[:, :K]
    yield torch.tensor([[5, 0]]).expand(TOKENS, K)
    # With blocks of 8, each expert but the first opens a block for its last token: the most padding there can be.
    yield torch.tensor([[0, 1 + min(token // 9, 4)] for token in range(TOKENS)])


@pytest.mark.parametrize("chosen", list(routings()), ids=["even", "all to two", "ragged"])
def test_blocks_equal_all_experts_on_all_tokens(chosen):
    torch.manual_seed(0)
    up, down, backend = torch.randn(EXPERTS, 8, 5), torch.randn(EXPERTS, 5, 8), Backend(Choice("cpu", "", "float32"))
    up_bias, down_bias = torch.randn(EXPERTS, 5), torch.randn(EXPERTS, 8)
    inputs = hidden, weights = torch.randn(TOKENS, 8, requires_grad=True), torch.rand(TOKENS, K, requires_grad=True)
    experts = Experts(EXPERTS, StackedWeight(up, backend), StackedWeight(down, backend), torch.tanh, up_bias, down_bias)
    of_all = torch.tanh(hidden @ up + up_bias[:, None]) @ down + down_bias[:, None]
    expected = torch.einsum("te,etw->tw", torch.zeros(TOKENS, EXPERTS).scatter(1, chosen, weights), of_all)
    output, direction = experts(hidden, chosen, weights), torch.randn(TOKENS, 8)
    torch.testing.assert_close(output, expected)
    torch.testing.assert_close(*(torch.autograd.grad(result, inputs, direction) for result in (output, expected)))


@pytest.mark.parametrize(("choices", "experts"), [(2048 * 8, 128), (2048 * 2, 8), (2048 * 4, 32), (5, 64), (1000, 7)])
def test_the_buffer_is_at_most_twice_the_choices(choices, experts):
    blocks, block = buffer_shape(choices, experts)
    assert choices <= blocks * block <= 2 * choices


@pytest.mark.parametrize("options", [{}, {"dim": 0}, {"largest": False}])
def test_top_k_equals_torchs(options):
    values = torch.randn(9, 7, generator=torch.Generator().manual_seed(0))
    torch.testing.assert_close(tuple(top_k(values, 3, **options)), tuple(values.topk(3, **options)))


def test_top_k_never_chooses_one_place_twice():
    values = torch.tensor([[1.0, 1, 1], [-torch.inf, 0, -torch.inf], [torch.nan] * 3])
    assert top_k(values, 3).indices.tolist() == [[0, 1, 2], [1, 0, 2], [0, 1, 2]]


@pytest.mark.both_stacks
@pytest.mark.parametrize("name", ["mixtral", "olmoe"])
def test_a_mixture_matches_whole_and_sharded(zoo, tmp_path, name):
    named_families.check_gradient(zoo, name, tmp_path)


@pytest.mark.both_stacks
@pytest.mark.parametrize(("name", "ranks"), [("qwen3_moe", 2), ("olmoe", 1)])
def test_the_auxiliary_loss_counts_a_shared_token_for_each_sequence(zoo, tmp_path, name, ranks):
    model = named_families.checkpoint(zoo, name)
    expected = parity.plain(model, tmp_path, aux=True)
    parity.ours(parity.model_spec_of(model, tmp_path), ranks, checkpointing=True, aux=True).assert_close(expected)


@pytest.mark.both_stacks
def test_a_mixtures_exports_give_the_trained_scores(job, zoo):
    parity.check_exports(job(model=zoo.model("mixtral"), train__max_steps=1))


def test_operators_that_neuron_lacks_are_named(zoo, tmp_path):
    assert lacking_on_neuron(parity.model_spec_of(named_families.checkpoint(zoo, "olmoe"))) == []
    hybrid = any_model.save("qwen3_5_text", tmp_path, zoo.tokenizer("bpe"))
    assert lacking_on_neuron(parity.model_spec_of(hybrid)) == ["linalg_solve_triangular (triangular-solve)"]
