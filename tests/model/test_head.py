"""The head, which never holds the logits whole, against the whole logits."""

from types import SimpleNamespace

import pytest
import torch

from neuron_po.model.describe.packing_mode import Logits
from neuron_po.model.network.heads import LanguageHead
from neuron_po.model.network.layers import Lora, Vocabulary
from neuron_po.model.network.sharding import Shard
from neuron_po.model.weights.files import take
from tests.support import parity

TOKENS, WIDTH, SIZE, RANK = 9, 8, 601, 3
CONFIG = SimpleNamespace(model_type="llama", vocab_size=SIZE, hidden_size=WIDTH, num_attention_heads=2)


@pytest.mark.parametrize("ranks", [1, 2])
@pytest.mark.parametrize(
    ("softcap", "has_bias", "has_lora", "trained"),
    [(None, False, False, []), (None, False, False, [5, 600]), (3.0, True, True, [5, 600]), (None, False, True, [])],
)
def test_figures_and_gradients_are_those_of_the_whole_logits(ranks, softcap, has_bias, has_lora, trained):
    torch.manual_seed(0)
    weight, bias = torch.randn(SIZE, WIDTH), torch.randn(SIZE) * has_bias
    shapes = (TOKENS, WIDTH), (len(trained), WIDTH), (RANK, WIDTH), (SIZE, RANK)
    leaves = hidden, rows, a, b = [torch.randn(shape, requires_grad=True) for shape in shapes]
    table, direction = weight.index_put((torch.tensor(trained).long(),), rows), torch.randn(TOKENS)
    untempered = 0.5 * (hidden @ (table + 0.25 * has_lora * b @ a).t() + bias)
    untempered = softcap * torch.tanh(untempered / softcap) if softcap else untempered
    logits = 1.5 * untempered
    targets = torch.cat([logits[:3].argmax(1), torch.tensor([5, 600, 0, 300, 301, 5])])
    logps = logits.log_softmax(1)
    figures = [logps[range(TOKENS), targets], -(logps.exp() * logps).sum(1), logits.argmax(1) == targets]
    expected = torch.stack([*figures, logits.mean(1), (2 * logps).logsumexp(1)], 1)
    expected_gradients = torch.autograd.grad(expected[:, 0], leaves, direction)

    def work(backend):
        shard = Shard(SimpleNamespace(config=CONFIG, tokens=trained), ranks, backend.mesh.rank)
        vocabulary, index = Vocabulary(shard, backend), shard.vocabulary
        lora = Lora(SimpleNamespace(inputs=WIDTH, scaling=0.25), None, backend)
        lora.lend(a if has_lora else None, b[index.clip(0)], 0.0)
        own, own_bias = take(weight, weight.dtype, index, 0), take(bias, bias.dtype, index, 0) if has_bias else None
        row_sum = own[vocabulary.live_on_host].sum(0)
        head = LanguageHead(own, own_bias, row_sum, lora, vocabulary, Logits(0.5, softcap), 1, backend)
        arguments = hidden, targets, rows if trained else None, True, torch.tensor([1.5])
        with torch.no_grad():
            scored, bare = head(*arguments), head(*arguments, statistics=False)
        values = head(*arguments)
        grad_hidden, *others = torch.autograd.grad(values[:, 0], leaves, direction, materialize_grads=True)
        gradients = (grad_hidden, *(backend.all_reduce(gradient, "tensor") for gradient in others))
        return values, scored, bare, gradients, head.all_logits(hidden, arguments[2])

    results = parity.on_ranks(ranks, work)
    values, scored, bare, gradients, _ = results[0]
    wanted = (expected, expected, expected * torch.tensor([1, 0, 1, 0, 1]), expected_gradients)
    torch.testing.assert_close((values, scored, bare, gradients), wanted, atol=2e-5, rtol=1e-5)
    whole = torch.cat([result[-1] for result in results], 1)
    torch.testing.assert_close(whole[:, :SIZE], untempered)
    assert (whole[:, SIZE:] < -1e8).all()
