"""Tensor parallelism: which entries of each dimension a rank holds.

A block's attention and its MLP are each f(x) = down(g(up(x))), where g treats heads or columns apart. So

    f(x) = sum over ranks r of down[:, part r] @ g(up[part r, :] @ x)

A part is an index vector, with -1 for padding that reads as zeros. Every rank's vectors have the same length.
"""

import math
from typing import NamedTuple

import numpy as np

from neuron_po.model.describe.families import family_of, head_sizes
from neuron_po.model.describe.hf_model import is_within
from neuron_po.model.describe.lora import LoraTarget
from neuron_po.model.describe.mixtures import GATE_UP
from neuron_po.model.describe.model_spec import ModelSpec

PADDING = -1
QUERY, KEY, HEADS, MLP, MLP_PAIRS = "query", "key", "heads", "mlp", "mlp pairs"

# For a layer or parameter of a block: the dimension that is cut, and the segments that lie along it.
_Cuts = dict[str, tuple[int, list[str]]]
_LAYERS: _Cuts = {
    "q_proj": (0, [QUERY]),
    "k_proj": (0, [KEY]),
    "v_proj": (0, [KEY]),
    "qkv_proj": (0, [QUERY, KEY, KEY]),
    "o_proj": (1, [QUERY]),
    "sinks": (0, [HEADS]),
    "gate_proj": (0, [MLP]),
    "up_proj": (0, [MLP]),
    "gate_up_proj": (0, [MLP, MLP]),
    "down_proj": (1, [MLP]),
    "w1": (0, [MLP]),
    "w3": (0, [MLP]),
    "w2": (1, [MLP]),
    # Each expert's width is cut, so that every rank has the same work whatever the routing.
    "experts.gate_up_proj": (1, [MLP, MLP]),
    "experts.down_proj": (2, [MLP]),
}
_NORMS_ACROSS_HEADS: _Cuts = {"q_norm": (0, [QUERY]), "k_norm": (0, [KEY])}
_INTERLEAVED_EXPERTS: _Cuts = {
    "experts.gate_up_proj": (2, [MLP_PAIRS]),
    "experts.gate_up_proj_bias": (1, [MLP_PAIRS]),
    "experts.down_proj": (1, [MLP]),
}
# These are added to a result that is then summed over ranks, so only the first rank has them.
_ADDED_ONCE = (".o_proj.bias", ".down_proj.bias", ".down_proj_bias")


class Slice(NamedTuple):
    dim: int
    entries: np.ndarray


class Shard:
    def __init__(self, model_spec: ModelSpec, size: int, rank: int) -> None:
        self.model_spec, self.size, self.rank = model_spec, size, rank
        self.all_heads, self.all_kv_heads, self.head_width = head_sizes(model_spec.config)
        # Where ranks outnumber key-value heads, each of those is copied, and its copies share out its query heads.
        # With 9 query heads, 3 key-value heads and 8 ranks there are 2 copies, of 2 query heads each:
        #   rank       0     1     2     3     4     5     6     7
        #   kv_heads   0     0     1     1     2     2    -1    -1
        #   heads     0 1  2 -1   3 4  5 -1   6 7  8 -1  -1 -1 -1 -1
        self.copies = max(1, size // self.all_kv_heads)
        group = self.all_heads // self.all_kv_heads
        heads_per_copy = math.ceil(group / self.copies)
        copy = self._part(self.all_kv_heads * self.copies)
        self.kv_heads = copy // self.copies
        index_in_group = (copy % self.copies * heads_per_copy)[:, None] + np.arange(heads_per_copy)
        exists = (copy[:, None] != PADDING) & (index_in_group < group)
        self.heads = np.where(exists, self.kv_heads[:, None] * group + index_in_group, PADDING).ravel()
        self.vocabulary = self._part(model_spec.config.vocab_size)
        family = family_of(model_spec.config)
        self._cuts = _LAYERS | (_NORMS_ACROSS_HEADS if family.norm_across_heads else {})
        self._cuts |= _INTERLEAVED_EXPERTS if family.interleaved_experts else {}
        self._slices: dict[tuple[str, str, tuple[int, ...]], Slice | None] = {}

    def _part(self, total: int) -> np.ndarray:
        """This rank's stretch of range(total)."""
        each = math.ceil(total / self.size)
        index = np.arange(self.rank * each, (self.rank + 1) * each)
        return np.where(index < total, index, PADDING)

    def _segment(self, kind: str, length: int) -> tuple[np.ndarray, int]:
        """This rank's part of a segment, and the segment's whole length. An MLP's segments have the given length."""
        if kind == QUERY:
            return _columns_of(self.heads, self.head_width), self.all_heads * self.head_width
        if kind == KEY:
            return _columns_of(self.kv_heads, self.head_width), self.all_kv_heads * self.head_width
        if kind == HEADS:
            return self.heads, self.all_heads
        if kind == MLP_PAIRS:
            return _columns_of(self._part(length // 2), 2), length
        return self._part(length), length

    def slice_of(self, parameter: str) -> Slice | None:
        """None where this rank has the whole parameter."""
        owner = parameter.removesuffix(".weight").removesuffix(".bias")
        if owner in (self.model_spec.embedding, self.model_spec.head):
            return Slice(0, self.vocabulary)
        if self.size == 1:
            return None
        shape = self.model_spec.parameters[parameter]
        if parameter.endswith(_ADDED_ONCE):
            return Slice(0, np.arange(shape[0]) if self.rank == 0 else np.full(shape[0], PADDING))
        *_, parent, name = owner.split(".")
        # Every block is cut alike.
        if (key := (parent, name, shape)) not in self._slices:
            self._slices[key] = self._cut(*key)
        return self._slices[key]

    def slice_of_lora(self, target: LoraTarget) -> Slice | None:
        """Along 0 where its outputs are cut, and along 1 where its inputs are."""
        if self.size == 1 or not (is_within(target.module, self.model_spec.tower) or target.kind == "head"):
            return None
        if target.kind == "embedding":
            return Slice(1, self.vocabulary)
        if not target.experts:
            return self.slice_of(f"{target.module}.weight")
        if target.projection == GATE_UP and family_of(self.model_spec.config).interleaved_experts:
            return Slice(0, self._segment(MLP_PAIRS, target.outputs)[0])
        return self._cut("", target.projection, (target.outputs, target.inputs))

    def _cut(self, parent: str, name: str, shape: tuple[int, ...]) -> Slice | None:
        if not (cut := self._cuts.get(f"{parent}.{name}") or self._cuts.get(name)):
            return None
        dim, kinds = cut
        parts, start = [], 0
        for kind in kinds:
            part, length = self._segment(kind, shape[dim] // len(kinds))
            parts.append(np.where(part == PADDING, PADDING, start + part))
            start += length
        return Slice(dim, np.concatenate(parts))

    def shape_of(self, parameter: str) -> list[int]:
        shape = list(self.model_spec.parameters[parameter])
        if part := self.slice_of(parameter):
            shape[part.dim] = len(part.entries)
        return shape

    def weight_count(self) -> int:
        """The frozen numbers that this rank holds."""
        return sum(math.prod(self.shape_of(name)) for name in self.model_spec.parameters if self.model_spec.holds(name))


def _columns_of(units: np.ndarray, width: int) -> np.ndarray:
    """From heads to their columns: with a width of 2, [3, -1] becomes [6, 7, -1, -1]."""
    columns = units[:, None] * width + np.arange(width)
    return np.where(units[:, None] == PADDING, PADDING, columns).ravel()
