"""A small random copy of a model, to try things on when there are no weights. It keeps every layer and option."""

import copy
import math
import re
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from neuron_po.model.describe.hf_model import blocks, skeleton
from neuron_po.model.weights.files import take

VOCABULARY = 64
MOST_NUMBERS = 1 << 28
"""In one parameter of a copy."""

# A pattern for configuration keys, and the most that each may be. No other size depends on these.
_LIMITS = {
    r"vocab_size|(decoder|audio)_vocab_size|vocab_size_per_layer_input|ngram_vocab_size_base": VOCABULARY,
    r"\w*(token|pad|unk|bos|eos|mask)_(id|index)|encoder_hash_byte_group_vocab": VOCABULARY - 1,
    r"unpadded_vocab_size": VOCABULARY - 8,
    r"\w*intermediate_size\w*|\w*ffn_(dim|hidden_size)|d_ff|dff|dim_ff|[nd]_inner|feed_forward_size": 16,
    r"num_local_experts|num_experts|n_routed_experts|moe_num_experts|zero_expert_num": 4,
    r"num_experts_per_tok(en)?|top_k_experts|moe_topk|moe_top_k|moe_k": 2,
    r"n_group|num_expert_group|topk_group": 1,
    # Distances at which attention changes, so that short sequences pass them.
    r"\w*(sliding_window|window_size|window_len)|attention_chunk_size|local_attention|\w*floor(_scale)?": 4,
    r"(mamba_)?chunk_size": 8,
    # Past this many keys, equal tokens tie for a place, and the stock model's own scores depend on the row's length.
    r"keep_window_size": 1 << 20,
}
_POSITIONS = r"max_position_embeddings|n_positions|n_ctx|max_seq_len|max_target_positions"
# Widths that must agree. Each becomes its greatest common divisor with these, so one that divided another still does.
_WIDTHS = {
    r"hidden_size|d_model|n_embd|emb_dim|embedding_dim|word_embed_proj_dim|lru_width|ple_embed_dim|adapter_in_dim": 64,
    r"(\w*attention|n|num|linear_num|index_n|index_num|indexer_n)_heads?|linear_num_(key|value)_heads": 4,
    r"(\w*key_value|\w*kv)_heads|num_query_groups|n_groups": 4,
    r"(\w+_)?head_dim|d_kv|d_head|dim_head|kv_channels|\w*lora_rank|hidden_size_per_layer_input": 16,
    r"qk_head_dim": 32,
    r"rotary_dim|mamba_(n|num)_heads|\w*state_size|mamba_d_state": 8,
    r"mamba_d_head": 16,
}


def smaller_configs(config: Any, positions: int) -> Iterator[dict[str, Any]]:
    """The settings of ever less daring copies. The first with which the stock model runs will do."""
    limited = _changed(config.to_dict(), _LIMITS | {_POSITIONS: positions}, min)
    yield _with_derived_sizes(_changed(limited, _WIDTHS, math.gcd))
    yield limited
    yield config.to_dict()


def _with_derived_sizes(settings: dict[str, Any]) -> dict[str, Any]:
    """A state-space layer's heads must add up to its inner width."""
    if settings.get("mamba_d_ssm"):
        return settings | {"mamba_d_ssm": settings["mamba_n_heads"] * settings["mamba_d_head"]}
    if settings.keys() >= {"expand", "hidden_size", "num_heads", "head_dim"}:
        return settings | {"head_dim": settings["expand"] * settings["hidden_size"] // settings["num_heads"]}
    return settings


def _changed(value: Any, rules: dict[str, int], choose: Any, key: str = "") -> Any:
    if isinstance(value, dict):
        return {name: _changed(inner, rules, choose, str(name)) for name, inner in value.items()}
    if isinstance(value, list | tuple):
        return type(value)(_changed(inner, rules, choose, key) for inner in value)
    sizes = [size for pattern, size in rules.items() if re.fullmatch(pattern, key)]
    # Zero and null switch a feature off, and stay. Of two rules that match, the later is the more particular.
    return choose(value, sizes[-1]) if sizes and type(value) is int and value > 0 else value


class Miniature:
    """A stock model, and its weights as a checkpoint would give them."""

    def __init__(self, config_class: Any, settings: dict[str, Any]) -> None:
        # Some models divide their scales by this, and the copy's scales are near 1.
        neutral = {"initializer_range": 1.0} if "initializer_range" in settings else {}
        self.config = config_class.from_dict(copy.deepcopy(settings | neutral))
        # Its weights are drawn here, whatever the checkpoint's are.
        vars(self.config).pop("quantization_config", None)
        self.model = skeleton(self.config).eval()
        named = list(self.model.named_parameters(remove_duplicate=False))
        largest = max(parameter.numel() for _, parameter in named)
        if largest > MOST_NUMBERS:
            raise ValueError("its sizes cannot be made small")
        # Matrices are overlapping views of one draw, so a copy that stayed large takes the memory of one layer.
        generator = torch.Generator().manual_seed(0)
        width = self.model.get_input_embeddings().embedding_dim
        pool = torch.randn(largest + len(named), generator=generator) / width**0.5
        # At full strength, a deep stack of random layers would magnify rounding until it looked like a fault.
        damped = pool * (2 / max(len(blocks(self.model)), 2)) ** 0.5
        tables = (self.model.get_input_embeddings().weight, self.model.get_output_embeddings().weight)
        drawn: dict[nn.Parameter, nn.Parameter] = {}
        for start, (name, parameter) in enumerate(named):
            is_table = any(parameter is table for table in tables)
            value = (pool if is_table else damped)[start : start + parameter.numel()].view(parameter.shape)
            if parameter.dim() < 2 and not name.endswith("bias"):
                value = value + 1
            module, _, attribute = name.rpartition(".")
            shared = drawn.setdefault(parameter, nn.Parameter(value, requires_grad=False))
            setattr(self.model.get_submodule(module), attribute, shared)
        self._tensors = self.model.state_dict()
        self.shapes = {name: list(tensor.shape) for name, tensor in self._tensors.items()}

    def read(self, name: str, dtype: torch.dtype, index: np.ndarray | None = None, dim: int = 0) -> Tensor:
        tensor = self._tensors[name]
        return tensor.to(dtype) if index is None else take(tensor, dtype, index, dim)
