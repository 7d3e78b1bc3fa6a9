"""What one rank does to run a program once, from the model's configuration alone.

A NeuronCore multiplies matrices on one engine, does elementwise work on two others, and reads its memory at a fixed
rate, so all three are counted. tests/xla/test_cost.py holds the counts against the real graphs.
"""

import math
import re
from collections import Counter
from dataclasses import dataclass
from functools import lru_cache
from typing import Literal, NamedTuple

from neuron_po.backends.selection import Choice
from neuron_po.data.pack.format import BatchFormat
from neuron_po.model.describe import families
from neuron_po.model.describe.hf_model import is_within
from neuron_po.model.describe.model_spec import ModelSpec
from neuron_po.model.network.adapter_shard import AdapterShard
from neuron_po.model.network.attention import mean_keys
from neuron_po.model.network.mixture.dispatch import buffer_shape
from neuron_po.model.network.network import last_mlp_skips_tokens
from neuron_po.model.network.sharding import Shard

# One instruction takes a tile of 128 x 512 numbers, and a matmul's multiplies it with one of 128 x 128.
TILE_HEIGHT, TILE_WIDTH = 128, 512

_LOOKED_UP = re.compile(r"embed|\b(wte|wpe|shared)\.|bias")
# Nothing that trains lies before these, so their input needs no gradient.
_OPENS_THE_MODEL = re.compile(r"\.0\.self_attn\.(q|k|v|qkv)_proj")
_ENDS_A_BLOCK = re.compile(r"\.(down_proj|w2)\b")
_CARRIES_STATE = re.compile("linear|conv|mamba")


class _Results(NamedTuple):
    """The elementwise results, casts included, that go with one number of some kind."""

    forward: int
    backward: int


_PER_NORM_INPUT = _Results(9, 13)
_PER_HEAD_COLUMN = _Results(8, 13)
_PER_MLP_COLUMN = _Results(6, 7)
_PER_SCORE = _Results(4, 4)
_PER_SCORE_ACROSS_ROWS = _Results(7, 9)
_PER_ROUTER_CANDIDATE = _Results(14, 0)
_PER_EXPERT_OUTPUT = _Results(1, 3)
_PER_LOGIT = 7
_PER_LOGIT_DRAWN = 100
_PER_UPDATED_NUMBER = 20
_PER_DEQUANTIZED_WEIGHT = {"int8": 4, "nf4": 36, "fp4": 36}
_BYTES_PER_QUANTIZED_WEIGHT = {"int8": 1, "nf4": 0.5, "fp4": 0.5}


@dataclass(frozen=True)
class Cost:
    flops: float = 0.0
    """Of matmuls."""
    elementwise: float = 0.0
    """Results, as if the compiler fused nothing."""
    bytes: float = 0.0
    """The least that must cross to or from the device's memory: as if no activation did."""
    matmul_tiles: float = 0.0

    def __add__(self, other: "Cost") -> "Cost":
        return Cost(*(own + added for own, added in zip(vars(self).values(), vars(other).values(), strict=True)))

    def __rmul__(self, times: float) -> "Cost":
        return Cost(*(times * own for own in vars(self).values()))

    @property
    def instructions(self) -> int:
        """neuronx-cc unrolls a graph into one for each tile."""
        return math.ceil(self.matmul_tiles + self.elementwise / (TILE_HEIGHT * TILE_WIDTH))


def matmul(rows: float, summed: float, columns: float) -> Cost:
    """[rows, summed] @ [summed, columns]. A tile that is partly empty is an instruction all the same."""
    either_way = ((rows, columns), (columns, rows))
    tiles = min(math.ceil(height / TILE_HEIGHT) * math.ceil(width / TILE_WIDTH) for height, width in either_way)
    return Cost(flops=2 * rows * summed * columns, matmul_tiles=tiles * math.ceil(summed / TILE_HEIGHT))


@dataclass(frozen=True)
class BatchSize:
    tokens: int
    keys: float
    """That a query is multiplied with, on average."""
    scored: int
    """The tokens that the head sees."""
    sees_earlier_rows: bool = False


_Tokens = Literal["all", "prompts", "expert blocks", "last MLP", "scored"]


class _Matrix(NamedTuple):
    """A rank's slice of a frozen weight, or one factor of a LoRA."""

    inputs: int
    outputs: int
    backward_products: int
    """One for its input's gradient, and one for its own."""
    is_recomputed: bool
    runs_on: _Tokens
    quantization: str | None = None


class CostModel:
    def __init__(
        self, model_spec: ModelSpec, tensor: int, format: BatchFormat, choice: Choice, checkpointing: bool
    ) -> None:
        self.model_spec, self.config, self.format = model_spec, model_spec.config, format
        self.shard, self.matrices = Shard(model_spec, tensor, 0), _matrices(model_spec, tensor)
        self.checkpointing, self.number_bytes = checkpointing, 2 if choice.precision == "bfloat16" else 4
        self.last_mlp_skips_tokens = last_mlp_skips_tokens(model_spec, choice)

    def fixed_size(self, sees_earlier_rows: bool = False) -> BatchSize:
        format, tokens = self.format, math.prod(self.format.shape)
        if sees_earlier_rows:
            return BatchSize(tokens, format.context_rows * format.tokens, tokens, sees_earlier_rows)
        keys = mean_keys(format.tokens) if self.model_spec.takes_forest else format.tokens
        return BatchSize(tokens, keys, format.rows * format.scored_tokens if format.scored_tokens else tokens)

    def score(self, size: BatchSize) -> Cost:
        weights = (count * self._product(matrix, size) for matrix, count in self.matrices.items())
        elementwise = sum(numbers * results.forward for numbers, results in self._activations(size))
        # Queries by keys, and attention's weights by values.
        return sum(weights, 2 * self._attention_product(size) + self._head(size) + Cost(elementwise=elementwise))

    def accumulate(self, size: BatchSize) -> Cost:
        again = int(self.checkpointing)
        weights = (
            count * (1 + again * matrix.is_recomputed + matrix.backward_products) * self._product(matrix, size)
            for matrix, count in self.matrices.items()
        )
        elementwise = sum(
            numbers * ((1 + again) * results.forward + results.backward) for numbers, results in self._activations(size)
        )
        # Two products forwards and four backwards; across rows the scores are made once more.
        attention = (6 + 2 * again + size.sees_earlier_rows) * self._attention_product(size)
        return sum(weights, attention + self._head(size, gradient=True) + Cost(elementwise=elementwise))

    def decode(self, slots: int, cached: int, pooled: int) -> Cost:
        """One token for each slot, which attends to `cached` tokens of its own and to `pooled` ones that all share."""
        shard, layers = self.shard, self._attending_layers()
        key_heads, group = len(shard.kv_heads), len(shard.heads) / len(shard.kv_heads)
        own_attention = 2 * layers * slots * key_heads * matmul(group, shard.head_width, cached)
        own_scores = layers * slots * len(shard.heads) * cached * _PER_SCORE_ACROSS_ROWS.forward
        key_values = (slots * cached + pooled) * layers * 2 * key_heads * shard.head_width * self.number_bytes
        drawing = slots * len(shard.vocabulary) * _PER_LOGIT_DRAWN
        rest = Cost(elementwise=own_scores + drawing, bytes=key_values)
        return self.score(BatchSize(slots, pooled, slots, sees_earlier_rows=True)) + own_attention + rest

    def update(self) -> Cost:
        """Every rank reads and writes the whole adapter, its gradient and AdamW's two moments, in float32."""
        numbers = self.model_spec.trainable_count
        return Cost(elementwise=_PER_UPDATED_NUMBER * numbers, bytes=2 * 4 * 4 * numbers)

    def _product(self, matrix: _Matrix, size: BatchSize) -> Cost:
        """One pass through a matrix. Each block of the experts' buffer reads, and dequantizes, a matrix of its own."""
        blocks, tokens = 1, float(size.tokens)
        if matrix.runs_on == "prompts":
            tokens /= self.format.answers
        elif matrix.runs_on == "scored" or (matrix.runs_on == "last MLP" and self.last_mlp_skips_tokens):
            tokens = size.scored
        elif matrix.runs_on == "expert blocks":
            choices = size.tokens * families.experts_per_token(self.config)
            blocks, tokens = buffer_shape(choices, families.expert_count(self.config))
        kind, numbers = matrix.quantization or "", matrix.inputs * matrix.outputs
        reading = Cost(
            elementwise=numbers * _PER_DEQUANTIZED_WEIGHT.get(kind, 0),
            bytes=numbers * _BYTES_PER_QUANTIZED_WEIGHT.get(kind, self.number_bytes),
        )
        return blocks * (reading + matmul(tokens, matrix.inputs, matrix.outputs))

    def _activations(self, size: BatchSize) -> list[tuple[float, _Results]]:
        """How many numbers of each kind the blocks make."""
        config, shard = self.config, self.shard
        tokens, queries = config.num_hidden_layers * size.tokens, self._attending_layers() * size.tokens
        norms = tokens * families.norms_per_block(config) + size.tokens
        mlp_columns, routing = tokens * families.mlp_width(config) / shard.size, []
        if experts := families.expert_count(config):
            choices = size.tokens * families.experts_per_token(config)
            blocks, block = buffer_shape(choices, experts)
            mlp_columns *= blocks * block / choices
            chosen = config.num_hidden_layers * choices
            routing = [(chosen * experts, _PER_ROUTER_CANDIDATE), (chosen * config.hidden_size, _PER_EXPERT_OUTPUT)]
        return [
            (norms * config.hidden_size, _PER_NORM_INPUT),
            (queries * (len(shard.heads) + len(shard.kv_heads)) * shard.head_width, _PER_HEAD_COLUMN),
            (queries * len(shard.heads) * size.keys, _PER_SCORE_ACROSS_ROWS if size.sees_earlier_rows else _PER_SCORE),
            (mlp_columns, _PER_MLP_COLUMN),
            *routing,
        ]

    def _attending_layers(self) -> float:
        config = self.config
        if config.is_encoder_decoder:
            # The decoder attends to itself and to the encoder.
            return config.num_hidden_layers * (2 + 1 / self.format.answers)
        kinds = getattr(config, "layer_types", None) or ()
        return config.num_hidden_layers - sum(bool(_CARRIES_STATE.search(str(kind))) for kind in kinds)

    def _attention_product(self, size: BatchSize) -> Cost:
        """One product in each head of each layer that attends."""
        heads = self._attending_layers() * len(self.shard.heads)
        # Within a row the values have a column of ones, which every second product meets.
        ones = Cost(flops=0 if size.sees_earlier_rows else size.tokens * size.keys)
        return heads * (matmul(size.tokens, self.shard.head_width, size.keys) + ones)

    def _head(self, size: BatchSize, gradient: bool = False) -> Cost:
        if self.model_spec.reward or not size.scored:
            return Cost()
        width, columns = self.model_spec.width, len(self.shard.vocabulary)
        product = matmul(size.scored, width, columns) + Cost(bytes=width * columns * self.number_bytes)
        # A LoRA's gradient needs the logits once more.
        passes = 1 + (gradient and any(target.kind == "head" for target in self.model_spec.targets))
        return (passes + gradient) * product + Cost(elementwise=passes * size.scored * columns * _PER_LOGIT)


@lru_cache(maxsize=8)
def _matrices(model_spec: ModelSpec, tensor: int) -> Counter[_Matrix]:
    """Those between the embedding and the head. A layer's experts count as one."""
    shard, config, quantized = Shard(model_spec, tensor, 0), model_spec.config, model_spec.quantization
    found: Counter[_Matrix] = Counter()

    def runs_on(name: str) -> _Tokens:
        if ".experts." in name:
            return "expert blocks"
        if config.is_encoder_decoder and "encoder." in name:
            return "prompts"
        return "last MLP" if f".{config.num_hidden_layers - 1}.mlp." in name else "all"

    for name, shape in model_spec.parameters.items():
        if len(shape) < 2 or _LOOKED_UP.search(name) or name.startswith(f"{model_spec.head}."):
            continue
        # transformers 4 lists the experts, and 5 stacks them.
        if re.search(r"\.experts\.[1-9]", name):
            continue
        is_expert, dimensions = ".experts." in name, shard.shape_of(name)
        outputs, *summed = dimensions[-2:] if is_expert else dimensions
        backward = bool(model_spec.tokens) or not _OPENS_THE_MODEL.search(name)
        # No gradient needs a block's last product again, unless a norm follows it.
        is_last = _ENDS_A_BLOCK.search(name) and families.norms_per_block(config) == 2
        kind = quantized.kind if quantized and name in quantized.names else None
        found[_Matrix(math.prod(summed), outputs, backward, not is_last, runs_on(name), kind)] += 1
    shapes = AdapterShard(shard, lambda tensor: tensor).shapes
    for target in model_spec.targets:
        if target.kind == "head" or is_within(target.module, model_spec.tower):
            tokens: _Tokens = "scored" if target.kind == "head" else runs_on(target.module)
            # An embedding's A is looked up.
            for factor in (target.b,) if target.kind == "embedding" else (target.a, target.b):
                outputs, inputs = shapes[factor][-2:]
                found[_Matrix(inputs, outputs, 2, True, tokens)] += 1
    return found
