"""The machine instructions in a job's largest graph. neuronx-cc unrolls every product into tiles, one for each."""

import math

from neuron_po.data.pack.format import BatchFormat
from neuron_po.model.describe.families import mlp_width
from neuron_po.model.describe.model_spec import ModelSpec
from neuron_po.model.network.attention import mean_keys
from neuron_po.model.network.sharding import Shard

MOST_INSTRUCTIONS = 5_000_000
# The multiplications in one instruction of the tensor engine.
TILE = 128 * 128 * 512


def estimate_instructions(model_spec: ModelSpec, tensor: int, format: BatchFormat, checkpointing: bool) -> int:
    config, shard = model_spec.config, Shard(model_spec, tensor, 0)
    queries, keys = len(shard.heads) * shard.head_width, len(shard.kv_heads) * shard.head_width
    # For each token and layer. A frozen weight is passed forwards and backwards, and again to recompute.
    projections = config.hidden_size * (2 * queries + 2 * keys + 3 * mlp_width(config) / tensor) * (2 + checkpointing)
    # Two products forwards and four backwards; across rows the scores are made once more.
    products = 6 + 2 * checkpointing + (format.context_rows > 1)
    # Across rows, a query meets every key of every row.
    keys_met = format.context_rows * format.tokens if format.context_rows > 1 else mean_keys(format.tokens)
    attention = queries * keys_met * products
    head = 0 if model_spec.reward else 2 * config.hidden_size * len(shard.vocabulary)
    return math.ceil(math.prod(format.shape) * (config.num_hidden_layers * (projections + attention) + head) / TILE)
