"""What sets the tested families apart, and what any model's configuration says under one name or another."""

import re
from dataclasses import dataclass
from typing import Any, NamedTuple


class ExpertNames(NamedTuple):
    """An expert's projections are `<mixture>.experts.<number>.<gate, up or down>`."""

    mixture: str
    gate: str
    up: str
    down: str


QWEN_EXPERTS = ExpertNames("mlp", "gate_proj", "up_proj", "down_proj")
MIXTRAL_EXPERTS = ExpertNames("block_sparse_moe", "w1", "w3", "w2")


@dataclass(frozen=True)
class Family:
    """A family that is tested packed and sharded. The defaults describe Llama; sharding.py names the layers."""

    norms_per_block: int = 2
    norm_across_heads: bool = False
    """Queries and keys are normalised over all heads at once, which needs a sum over ranks."""
    interleaved_experts: bool = False
    """An expert's weights are stored [in, out], with the gate's and the up projection's columns alternating."""
    expert_names: ExpertNames | None = None
    """Where transformers 4.57 has a module for each expert."""


FAMILIES = {
    "llama": Family(),
    "mistral": Family(),
    "ministral": Family(),
    "ministral3": Family(),
    "qwen2": Family(),
    "qwen3": Family(),
    "granite": Family(),
    "phi3": Family(),
    "smollm3": Family(),
    "gemma2": Family(norms_per_block=4),
    "gemma3_text": Family(norms_per_block=4),
    "olmo2": Family(norms_per_block=4, norm_across_heads=True),
    "olmo3": Family(norms_per_block=4, norm_across_heads=True),
    "mixtral": Family(expert_names=MIXTRAL_EXPERTS),
    "qwen3_moe": Family(expert_names=QWEN_EXPERTS),
    "gpt_oss": Family(interleaved_experts=True),
}

# PEFT refuses a LoRA on `out_proj` in these, whose fused kernels would pass it by.
FUSED_OUT_PROJ = ("falcon_h1", "falcon_mamba", "mamba", "mamba2", "nemotron_h")

# These number their positions from just past the padding token's id.
POSITIONS_AFTER_PADDING = "roberta|camembert|data2vec-text|xmod"

# transformers zeroes the padding token's row as it loads these, so an export must not give them a pad id.
ZEROES_PAD_ROW = ("youtu",)

EXPERT_COUNTS = ("num_local_experts", "num_experts", "n_routed_experts", "moe_num_experts")
EXPERTS_PER_TOKEN = ("num_experts_per_tok", "num_experts_per_token", "top_k_experts", "moe_topk", "moe_k")
MLP_WIDTHS = ("intermediate_size", "ffn_dim", "d_ff", "n_inner", "ffn_hidden_size")


def text_config(config: Any) -> Any:
    """The configuration of a wrapper's text tower. Any other model's is its own."""
    return config if config.is_encoder_decoder else config.get_text_config(decoder=True)


def family_of(config: Any) -> Family:
    return FAMILIES.get(config.model_type, Family())


def _largest(config: Any, *names: str) -> int:
    """The first of these sizes that the configuration has, at its largest where layers differ; else 0."""
    layers = config.per_layer_config if getattr(config, "is_heterogeneous", False) else [config]
    for name in names:
        values = [getattr(layer, name, None) for layer in layers]
        sizes = [size for value in values for size in (value if isinstance(value, list | tuple) else [value])]
        if largest := max((size for size in sizes if isinstance(size, int)), default=0):
            return largest
    return 0


def head_sizes(config: Any) -> tuple[int, int, int]:
    """Query heads, key-value heads, and a head's width. A model without attention counts as one wide head."""
    heads = _largest(config, "num_attention_heads") or 1
    width = _largest(config, "head_dim", "d_kv") or config.hidden_size // heads
    return heads, _largest(config, "num_key_value_heads") or heads, width


def sliding_window(config: Any) -> int | None:
    return _largest(config, "sliding_window") or None


def norms_per_block(config: Any) -> int:
    return family_of(config).norms_per_block


def expert_count(config: Any) -> int:
    """0 for a dense model."""
    count = _largest(config, *EXPERT_COUNTS)
    return count if count > 1 else 0


def experts_per_token(config: Any) -> int:
    return _largest(config, *EXPERTS_PER_TOKEN) or 1


def expert_width(config: Any) -> int:
    return _largest(config, "moe_intermediate_size", *MLP_WIDTHS)


def mlp_width(config: Any) -> int:
    """The width that one token passes through: in a mixture, that of all its experts."""
    if expert_count(config):
        return experts_per_token(config) * expert_width(config)
    return _largest(config, *MLP_WIDTHS) or 4 * config.hidden_size


def logit_scale(config: Any) -> float:
    """In a tested family. The probe measures any other model's."""
    return 1 / (getattr(config, "logits_scaling", None) or 1.0)


def scored_vocabulary(config: Any) -> int:
    """Some models cut the padding off their logits."""
    return min(config.vocab_size, getattr(config, "unpadded_vocab_size", None) or config.vocab_size)


def is_causal(config: Any) -> bool:
    return getattr(config, "is_causal", True) and not getattr(config, "use_bidirectional_attention", False)


def why_not_packed(config: Any) -> str | None:
    """A reason that the configuration itself states. The probe finds the others."""
    kinds = set(getattr(config, "layer_types", None) or ())
    if stateful := sorted(kind for kind in kinds if re.search("linear|conv|mamba|hybrid", kind)):
        return f"its {' and '.join(stateful)} layers carry state along a row"
    if _largest(config, "index_topk", "index_topk_blocks", "indexer_budget", "index_pool_size", "keep_window_size"):
        return "its attention chooses a few keys from the whole row"
    return None


def decoder_start(config: Any) -> int:
    """The token that an encoder-decoder's answer follows. T5's is its padding."""
    start = getattr(config, "decoder_start_token_id", None)
    return (config.pad_token_id or 0) if start is None else start


def longest_sequence(config: Any) -> int | None:
    """The model's positions or, where RoPE changes with a sequence's length, the length up to which it does not."""
    limits = [_largest(config, "max_position_embeddings", "max_seq_len", "max_target_positions")]
    if re.search(POSITIONS_AFTER_PADDING, config.model_type):
        limits[0] -= (config.pad_token_id or 0) + 1
    rope = getattr(config, "rope_parameters", None) or getattr(config, "rope_scaling", None) or {}
    for settings in [rope, *(value for value in rope.values() if isinstance(value, dict))]:
        if settings.get("rope_type", settings.get("type")) == "longrope":
            original = "original_max_position_embeddings"
            limits += [_largest(config, original), settings.get(original) or 0]
    return min(filter(None, limits), default=None)
