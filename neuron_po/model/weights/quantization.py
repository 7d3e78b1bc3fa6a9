"""Which frozen weights stay small on the device, a rank's slice of their codes, and the bytes that they take."""

import math
import re
from collections import Counter
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

from neuron_po.errors import Refused
from neuron_po.files import digest_json
from neuron_po.model.describe.families import family_of
from neuron_po.model.describe.hf_model import is_within, text_tower
from neuron_po.model.network.experts import known_layouts, routers
from neuron_po.model.weights.codes import BLOCK, NF4_LEVELS, Coded, to_int8, to_nf4
from neuron_po.model.weights.files import take
from neuron_po.model.weights.weights import Weights

if TYPE_CHECKING:
    from neuron_po.model.network.sharding import Shard

# While a layer is widened: its codes and its values in float32, and the result.
_WIDENING_BYTES = 12


@dataclass(frozen=True)
class Quantization:
    kind: str
    """nf4 or int8; fp4 only from a checkpoint that was saved so."""
    names: frozenset[str]
    transposed: frozenset[str]
    """GPT-2's layers hold [in, out]. Their codes are [out, in], as in bitsandbytes."""
    saved: bool
    """Whether the checkpoint holds the codes."""
    dtype: torch.dtype
    """What bitsandbytes would widen them to."""

    def record(self) -> dict[str, str]:
        """All of it that changes a graph."""
        return {"kind": self.kind, "dtype": str(self.dtype), "layers": digest_json(sorted(self.names))[:12]}

    def coded(self, weights: Weights, name: str) -> Coded:
        if not self.saved:
            weight = weights.tensor(name).t() if name in self.transposed else weights.tensor(name)
            return to_int8(weight) if self.kind == "int8" else to_nf4(weight)
        if coded := weights.coded(name):
            return replace(coded, dtype=self.dtype)
        raise Refused(
            f"model: {weights.source} holds {name} in full, and its config.json says that it is quantized. "
            "List its layer there under llm_int8_skip_modules."
        )

    def dequantized(self, weights: Weights, name: str) -> Tensor:
        """The weight that is trained against, in the stock model's layout."""
        weight = self.coded(weights, name).dequantized()
        return weight.t().contiguous() if name in self.transposed else weight

    def _layout(self, shard: "Shard", name: str) -> tuple[list[int], int]:
        """The shape of a rank's codes, and how many scales each row has."""
        whole, shape = shard.model_spec.parameters[name], shard.shape_of(name)
        if name in self.transposed:
            whole, shape = whole[::-1], shape[::-1]
        if self.kind == "int8":
            return shape, 1
        neighbours = math.gcd(BLOCK, whole[-1])
        part = shard.slice_of(name)
        if part and part.dim == len(shape) - 1:
            # Ranks may part a block, at a multiple of their own width or of a head's.
            neighbours = math.gcd(neighbours, shape[-1], shard.head_width)
        return shape, shape[-1] // neighbours

    def read(self, weights: Weights | None, shard: "Shard", name: str) -> Coded:
        """A rank's slice. The whole weight is rounded first, so that the layout changes nothing."""
        shape, scales_per_row = self._layout(shard, name)
        if weights is None:
            levels = None if self.kind == "int8" else torch.tensor(NF4_LEVELS, dtype=torch.float32)
            codes = torch.zeros(shape, dtype=torch.int8 if levels is None else torch.uint8)
            return Coded(codes, torch.zeros(*shape[:-1], scales_per_row, dtype=torch.float32), levels, self.dtype)
        whole, part = self.coded(weights, name), shard.slice_of(name)
        codes, scales = whole.codes, whole.scales
        if part:
            codes = take(codes, codes.dtype, part.entries, part.dim)
        if part and part.dim < len(shape) - 1:
            scales = take(scales, scales.dtype, part.entries, part.dim)
        elif part and self.kind != "int8":
            firsts = part.entries[:: shape[-1] // scales_per_row]
            neighbours = whole.codes.shape[-1] // scales.shape[-1]
            scales = take(scales, scales.dtype, np.floor_divide(firsts, neighbours), part.dim)
        return Coded(codes, scales, whole.levels, self.dtype)

    def held_bytes(self, shard: "Shard", name: str) -> int:
        shape, scales_per_row = self._layout(shard, name)
        row = shape[-1] if self.kind == "int8" else math.ceil(shape[-1] / 2)
        return math.prod(shape[:-1]) * (row + 4 * scales_per_row)


def weight_bytes(shard: "Shard", number: int) -> int:
    """What a rank's frozen weights take at `number` bytes for a wide one, with room to widen the largest layer."""
    quantized = shard.model_spec.quantization
    if quantized is None:
        return number * shard.weight_count()
    counts = [math.prod(shard.shape_of(name)) for name in quantized.names]
    held = sum(quantized.held_bytes(shard, name) for name in quantized.names)
    return number * (shard.weight_count() - sum(counts)) + held + _WIDENING_BYTES * max(counts, default=0)


def choose(model: Any, config: Any, asked: str | None) -> Quantization | None:
    """From the job's `quantization` and the model's configuration alone, since the graphs follow from it."""
    stored = getattr(config, "quantization_config", None) or {}
    saved = _saved_kind(stored)
    if saved and asked not in (None, saved):
        raise Refused(
            f"quantization: the model was saved in {saved}, and {asked} would round it a second time. "
            "Leave the key out, or use the full-precision checkpoint."
        )
    if not (kind := saved or asked):
        return None
    # bitsandbytes leaves experts in full where they are one tensor: in transformers 5, and always in gpt-oss.
    are_fused = family_of(config).interleaved_experts or not (config.transformers_version or "4.").startswith("4.")
    skipped = [*(model._keep_in_fp32_modules or ()), *(stored.get("llm_int8_skip_modules") or ())]
    layers = _layers(model, [*skipped, "experts"] if saved and are_fused else skipped)
    transposed = frozenset(name for name, layer in layers.items() if isinstance(layer, Conv1D))
    if saved and transposed:
        raise Refused(f"model: a {config.model_type} that bitsandbytes saved is not read. Use the full one.")
    dtype = config.dtype if saved in ("nf4", "fp4") else torch.float32
    return Quantization(kind, frozenset(layers), transposed, bool(saved), dtype or torch.float32)


def _saved_kind(stored: dict[str, Any]) -> str | None:
    if stored.get("load_in_4bit"):
        return stored.get("bnb_4bit_quant_type", "fp4")
    return "int8" if stored.get("load_in_8bit") else None


def _layers(model: Any, skipped: list[str]) -> dict[str, nn.Module]:
    """The text tower's linear layers and experts, by their weights' names. The head and the routers stay wide."""
    tower, wide = text_tower(model), routers(model)
    # A wrapper's list may name its layers as the checkpoint does, with another start than here.
    tails = [re.sub(r"^.*\.(?=layers\.)", "", name) for name in skipped]
    # A layer's experts are stacked, so they are all small or all wide.
    tails = [re.sub(r"(?<=\.experts)\..*", "", tail) for tail in tails]
    stacked = tuple(f"{name}." for name in known_layouts(model))
    # Layers that share one weight keep it wide, and so go on sharing it.
    uses = Counter(parameter for _, parameter in model.named_parameters(remove_duplicate=False))
    found = {}
    for owner, module in model.named_modules():
        if not is_within(owner, tower) or any(is_within(owner, router) for router in wide):
            continue
        if module is model.get_output_embeddings() or any(f".{tail}." in f".{owner}." for tail in tails):
            continue
        if isinstance(module, nn.Linear | Conv1D) and _is_plain(module) and uses[module.weight] == 1:
            found[f"{owner}.weight"] = module
        elif f"{owner}." in stacked:
            matrices = [name for name, value in module.named_parameters(recurse=False) if value.ndim == 3]
            found |= {f"{owner}.{name}": module for name in matrices}
    return found


def _is_plain(layer: nn.Module) -> bool:
    """A subclass may compute anything. Falcon's only keeps its bias apart."""
    return type(layer) in (nn.Linear, Conv1D) or type(layer).__name__ == "FalconLinear"
