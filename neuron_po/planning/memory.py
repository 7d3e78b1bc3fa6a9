"""What a training step needs on one core, estimated from the configuration alone."""

import math
from dataclasses import asdict, dataclass
from functools import lru_cache

from neuron_po.backends.eager import head_block, max_unfused_keys
from neuron_po.backends.selection import Choice
from neuron_po.data.pack.format import BatchFormat
from neuron_po.model.describe.families import mlp_width, norms_per_block
from neuron_po.model.describe.model_spec import ModelSpec
from neuron_po.model.network.attention import mean_keys
from neuron_po.model.network.mixture.experts import gathered_weights
from neuron_po.model.network.quantized_layers import weight_bytes
from neuron_po.model.network.sharding import Shard

# The float32 adapter, its gradient and AdamW's two moments. The update makes all four anew before the old ones go.
BYTES_PER_TRAINED_NUMBER = 2 * 4 * 4
# While a token is drawn: the logits, those at the temperature, their exponentials, and those that top-p keeps.
_LOGIT_COPIES = 4


@dataclass(frozen=True)
class Memory:
    """Bytes."""

    weights: int
    adapter_and_optimizer: int
    activations: int
    attention: int
    head: int
    earlier_rows: int
    sampling: int = 0
    reference: int = 0

    @property
    def total(self) -> int:
        return sum(asdict(self).values())


def estimate_memory(
    model_spec: ModelSpec, choice: Choice, tensor: int, format: BatchFormat, checkpointing: bool
) -> Memory:
    config, shard, tokens = model_spec.config, Shard(model_spec, tensor, 0), math.prod(format.shape)
    number = 2 if choice.precision == "bfloat16" else 4
    width, layers = config.hidden_size, config.num_hidden_layers
    mlp = math.ceil(mlp_width(config) / tensor)
    heads = (len(shard.heads) + len(shard.kv_heads)) * shard.head_width
    norms = norms_per_block(config)
    # What a block keeps for its backward pass: each norm's float32 input and its output, query, key, value and
    # attention's output, and the MLP's gate, activation, other half and product.
    block = tokens * (norms * 4 * width + number * (2 * width + 2 * heads + 4 * mlp))
    if model_spec.dropout:
        block += tokens * number * 2 * (5 * width + mlp)
    held = 1 if checkpointing else layers
    softcap = getattr(config, "attn_logit_softcapping", None)
    met = mean_keys(format.tokens) if model_spec.takes_forest else format.tokens
    keys = int(met if softcap else min(met, max_unfused_keys(choice)))
    # Attention's weights and, under a soft cap or in a model's own attention on a chip, the scores that they came from.
    keeps_scores = softcap or (not model_spec.takes_forest and (choice.name == "xla" or choice.chip))
    scores = len(shard.heads) * tokens * keys * (number + (4 if keeps_scores else 0))
    logits = 0 if model_spec.reward else min(head_block(choice), tokens * len(shard.vocabulary))
    # Every row's keys and values, and their float32 gradient before and after a batch; then one layer's scores,
    # weights and their gradients against one earlier row.
    key_values = format.context_rows * tokens * layers * 2 * len(shard.kv_heads) * shard.head_width
    earlier_rows = key_values * (number + 8) + len(shard.heads) * tokens * format.tokens * 16
    return Memory(
        weights=_weight_bytes(model_spec, tensor, number) + number * gathered_weights(config, tokens) // tensor,
        adapter_and_optimizer=BYTES_PER_TRAINED_NUMBER * model_spec.trainable_count,
        # One more block's worth, for the gradients on their way back.
        activations=block * (held + 1) + (layers * tokens * width * number if checkpointing else 0),
        attention=scores * (held + 1) + tokens * format.tokens * number,
        head=logits * (8 + number) + tokens * width * 12,
        earlier_rows=earlier_rows if format.context_rows > 1 else 0,
    )


def sampling_bytes(model_spec: ModelSpec, choice: Choice, tensor: int, slots: int, cached: int, pooled: int) -> int:
    """Each slot's `cached` keys and values, the `pooled` ones of the prompts, and a step's scores and logits."""
    shard, number = Shard(model_spec, tensor, 0), 2 if choice.precision == "bfloat16" else 4
    per_token = model_spec.config.num_hidden_layers * 2 * len(shard.kv_heads) * shard.head_width * number
    per_slot = len(shard.heads) * (cached + pooled) * (number + 4) + len(shard.vocabulary) * _LOGIT_COPIES * 4
    return (slots * cached + pooled) * per_token + slots * per_slot


@lru_cache(maxsize=8)
def _weight_bytes(model_spec: ModelSpec, tensor: int, number: int) -> int:
    """A search asks again for each shape."""
    return weight_bytes(Shard(model_spec, tensor, 0), number)
