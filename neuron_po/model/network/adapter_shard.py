"""The part of the adapter that one rank's layers read. It is cut from the whole once a step, and not once a batch."""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from neuron_po.model.network.sharding import PADDING, Shard, Slice
from neuron_po.model.weights.adapter import unflatten


class _Cut(NamedTuple):
    dim: int
    entries: Tensor
    live: Tensor
    """0 for padding, shaped to multiply the part."""

    @classmethod
    def of(cls, part: Slice, put: Callable[[Tensor], Tensor]) -> "_Cut":
        live = torch.from_numpy(part.entries != PADDING).float().unsqueeze(1 - part.dim)
        # Counted from the end, since experts have a dimension more.
        return cls(part.dim - 2, put(torch.from_numpy(part.entries.clip(0))), put(live))


class AdapterShard:
    """Where a layer's outputs are cut, so are the rows of its B; where its inputs are, the columns of its A.

    Tensors on the device choose the part, so all ranks trace one graph.
    """

    def __init__(self, shard: Shard, put: Callable[[Tensor], Tensor]) -> None:
        model_spec = shard.model_spec
        self.whole_shapes = model_spec.trainable()
        self.shapes = dict(self.whole_shapes)
        self.cuts: dict[str, _Cut] = {}
        distinct: dict[tuple[int, bytes], _Cut] = {}
        for target in model_spec.targets:
            if part := shard.slice_of_lora(target):
                name = target.a if part.dim else target.b
                shape = list(self.shapes[name])
                shape[part.dim - 2] = len(part.entries)
                self.shapes[name] = tuple(shape)
                # Every block is cut alike.
                if (key := (part.dim, part.entries.tobytes())) not in distinct:
                    distinct[key] = _Cut.of(part, put)
                self.cuts[name] = distinct[key]

    def part_of(self, whole: Tensor) -> Tensor:
        """From one flat buffer to another."""
        if not self.cuts:
            return whole
        tensors = unflatten(self.whole_shapes, whole)
        for name, cut in self.cuts.items():
            tensors[name] = tensors[name].index_select(tensors[name].dim() + cut.dim, cut.entries) * cut.live
        return torch.cat([tensor.flatten() for tensor in tensors.values()])

    def as_whole(self, gradient: Tensor) -> Tensor:
        """The transpose of `part_of`: the whole adapter's gradient, with zeros where other ranks have theirs."""
        if not self.cuts:
            return gradient
        tensors = unflatten(self.shapes, gradient)
        for name, cut in self.cuts.items():
            zeros = gradient.new_zeros(self.whole_shapes[name])
            tensors[name] = zeros.index_add(zeros.dim() + cut.dim, cut.entries, tensors[name] * cut.live)
        return torch.cat([tensor.flatten() for tensor in tensors.values()])
