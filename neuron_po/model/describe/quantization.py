"""Which frozen weights stay quantized on the device."""

import re
from collections import Counter
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn
from transformers.pytorch_utils import Conv1D

from neuron_po.errors import Refused
from neuron_po.files import digest_json
from neuron_po.model.describe.families import family_of
from neuron_po.model.describe.hf_model import is_within, text_tower
from neuron_po.model.describe.mixtures import known_layouts, routers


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
    """What bitsandbytes would dequantize them to."""

    def record(self) -> dict[str, str]:
        """All of it that changes a graph."""
        return {"kind": self.kind, "dtype": str(self.dtype), "layers": digest_json(sorted(self.names))[:12]}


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
    """The text tower's linear layers and experts, by their weights' names, without the head and the routers."""
    tower, all_routers = text_tower(model), routers(model)
    # A wrapper's list may name its layers as the checkpoint does, with another start than here.
    tails = [re.sub(r"^.*\.(?=layers\.)", "", name) for name in skipped]
    # A layer's experts are stacked, so they are quantized all or none.
    tails = [re.sub(r"(?<=\.experts)\..*", "", tail) for tail in tails]
    stacked = tuple(f"{name}." for name in known_layouts(model))
    # Layers that share one weight are not quantized, so that they go on sharing it.
    uses = Counter(parameter for _, parameter in model.named_parameters(remove_duplicate=False))
    found = {}
    for owner, module in model.named_modules():
        if not is_within(owner, tower) or any(is_within(owner, router) for router in all_routers):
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
