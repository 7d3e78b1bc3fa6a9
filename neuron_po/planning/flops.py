"""The FLOPs of the matrix products that one rank runs for a batch, from the model's configuration alone.

A product with a weight costs 2 FLOPs for each of its numbers and each token. A frozen weight is passed once more on
the way back, for its input's gradient; a LoRA twice more, for its own gradient too.
"""

import math
import re
from dataclasses import dataclass

from neuron_po.data.pack.format import BatchFormat
from neuron_po.model.describe import families
from neuron_po.model.describe.model_spec import ModelSpec
from neuron_po.model.network.attention import mean_keys
from neuron_po.model.network.dispatch import buffer_shape
from neuron_po.model.network.sharding import Shard

_LOOKED_UP = re.compile(r"embed|\b(wte|wpe|shared)\.|bias")
# Nothing that trains lies before these, so their input needs no gradient.
_OPENS_THE_MODEL = re.compile(r"\.0\.self_attn\.(q|k|v|qkv)_proj")
_ENDS_A_BLOCK = re.compile(r"\.(down_proj|w2)\b")
_CARRIES_STATE = re.compile("linear|conv|mamba")


@dataclass(frozen=True)
class BatchSize:
    tokens: int
    keys: float
    """That a query is multiplied with, on average."""
    scored: int
    """The tokens that the head sees."""
    sees_earlier_rows: bool = False


@dataclass
class _PerToken:
    """FLOPs in the forward pass alone, and in the forward and backward passes together."""

    forward: float = 0.0
    with_gradient: float = 0.0

    def add(self, numbers: float, passes: int) -> None:
        self.forward += 2 * numbers
        self.with_gradient += 2 * numbers * passes


class FlopCounter:
    def __init__(self, model_spec: ModelSpec, tensor: int, checkpointing: bool, answers: int) -> None:
        self.model_spec, self.config, self.checkpointing = model_spec, model_spec.config, checkpointing
        self.shard, self.answers = Shard(model_spec, tensor, 0), answers
        self.dense, self.expert = _PerToken(), _PerToken()
        self.attending = self._attending_layers()
        self._count_frozen()
        self._count_lora()

    def fixed_size(self, format: BatchFormat, sees_earlier_rows: bool = False) -> BatchSize:
        tokens, keys = (
            math.prod(format.shape),
            mean_keys(format.tokens) if self.model_spec.takes_forest else format.tokens,
        )
        if sees_earlier_rows:
            keys = format.context_rows * format.tokens
        return BatchSize(tokens, keys, tokens, sees_earlier_rows)

    def forward(self, size: BatchSize) -> float:
        weights = size.tokens * self.dense.forward + self._expert_slots(size) * self.expert.forward
        # Queries by keys, and attention's weights by values.
        return weights + 2 * self._attention_product(size) + self._head_product(size)

    def with_gradient(self, size: BatchSize) -> float:
        weights = size.tokens * self.dense.with_gradient + self._expert_slots(size) * self.expert.with_gradient
        # Two products forwards and four backwards; across rows the scores are made once more.
        products = 6 + 2 * self.checkpointing + size.sees_earlier_rows
        return weights + products * self._attention_product(size) + 2 * self._head_product(size)

    def _count_frozen(self) -> None:
        model_spec = self.model_spec
        for name, shape in model_spec.parameters.items():
            if len(shape) < 2 or _LOOKED_UP.search(name) or name.startswith(f"{model_spec.head}."):
                continue
            numbers = math.prod(self.shard.shape_of(name))
            backward = bool(model_spec.tokens) or not _OPENS_THE_MODEL.search(name)
            passes = 1 + backward + self._is_recomputed(name)
            if ".experts." in name:
                self.expert.add(numbers / families.expert_count(self.config), passes)
            else:
                self.dense.add(numbers * self._share_of_tokens(name), passes)

    def _count_lora(self) -> None:
        for target in self.model_spec.targets:
            if (name := f"{target.module}.weight") in self.model_spec.parameters:
                numbers = target.rank * sum(self.shard.shape_of(name))
                self.dense.add(numbers * self._share_of_tokens(name), 3 + self.checkpointing)

    def _is_recomputed(self, name: str) -> bool:
        """No gradient needs a block's last product again, unless a norm follows it."""
        is_last = _ENDS_A_BLOCK.search(name) and families.norms_per_block(self.config) == 2
        return self.checkpointing and not is_last

    def _share_of_tokens(self, name: str) -> float:
        """An encoder sees a prompt once for all its answers."""
        return 1 / self.answers if self.config.is_encoder_decoder and "encoder." in name else 1

    def _expert_slots(self, size: BatchSize) -> int:
        if not (experts := families.expert_count(self.config)):
            return 0
        return math.prod(buffer_shape(size.tokens * families.experts_per_token(self.config), experts))

    def _attending_layers(self) -> float:
        config = self.config
        if config.is_encoder_decoder:
            # The decoder attends to itself and to the encoder.
            return config.num_hidden_layers * (2 + 1 / self.answers)
        kinds = getattr(config, "layer_types", None) or ()
        return config.num_hidden_layers - sum(bool(_CARRIES_STATE.search(str(kind))) for kind in kinds)

    def _attention_product(self, size: BatchSize) -> float:
        """One product in each layer that attends."""
        return 2 * self.attending * size.tokens * size.keys * len(self.shard.heads) * self.shard.head_width

    def _head_product(self, size: BatchSize) -> float:
        return 0 if self.model_spec.reward else 2 * size.scored * self.model_spec.width * len(self.shard.vocabulary)
