"""A block is one graph under torch.compile. tests/sweeps/families.py holds every family that shards to this."""

from tests.support.whole_blocks import count_graphs


def test_a_quantized_mixtures_block_has_no_graph_break(zoo):
    model = zoo.model("qwen3_moe", num_hidden_layers=1, router_aux_loss_coef=0.0)
    assert count_graphs(model, quantization="int8") == 1
