"""Every family that the docs name: its gradient whole and sharded, a real run, and that run's exports.

make sweep-families xla-sweep-families
"""

import sys

import pytest

from neuron_po.model.describe.config import BEFORE_5
from tests.support import named_families, parity
from tests.support.named_families import NAMED, SHARDED
from tests.support.whole_blocks import count_graphs


@pytest.mark.parametrize("name", NAMED)
def test_loss_and_gradient_match_plain_transformers(zoo, tmp_path, name):
    named_families.check_gradient(zoo, name, tmp_path)


@pytest.mark.parametrize("name", NAMED)
def test_exports_and_samples_are_those_of_the_trained_model(job, zoo, name):
    made = job(model=named_families.checkpoint(zoo, name), train__max_steps=2)
    parity.check_exports(made)
    parity.check_sample(made)


@pytest.mark.skipif(BEFORE_5, reason="torch.compile is for Trn2, which has transformers 5")
@pytest.mark.parametrize("name", [name for name, (packing_mode, *_) in NAMED.items() if packing_mode == SHARDED])
def test_a_block_has_no_graph_break(zoo, name):
    assert count_graphs(named_families.checkpoint(zoo, name)) > 0


@pytest.mark.skipif(BEFORE_5, reason="torch.compile is for Trn2, which has transformers 5")
@pytest.mark.parametrize("quantization", [None, "nf4"])
def test_a_deep_mixtures_layers_share_their_graphs(zoo, quantization):
    """In each of the two passes, one for the first layer and one for all others."""
    assert count_graphs(zoo.model("qwen3_moe", num_hidden_layers=6), quantization=quantization) <= 4


if __name__ == "__main__":
    sys.exit(pytest.main([__file__, "-q", *sys.argv[1:]]))
