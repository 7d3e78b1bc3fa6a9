"""One config.json that transformers 4.57 and 5 read alike.

transformers 5 reads what 4 wrote. 4.57 ignores the keys that 5 brought in, and silently takes its defaults instead.
"""

from typing import Any

Settings = dict[str, Any]
"""The contents of a config.json."""

TIED = "tie_word_embeddings"
FULL, SLIDING = "full_attention", "sliding_attention"
# Families with a RoPE for each kind of layer: 4.57's key for the base of the sliding layers, which it never scales.
_SLIDING_BASE = {
    "gemma3_text": "rope_local_base_freq",
    "gemma3n_text": "rope_local_base_freq",
    "modernbert-decoder": "local_rope_theta",
    "olmo3": "rope_theta",
}
_NEOX_KEYS = {"rope_theta": "rotary_emb_base", "partial_rotary_factor": "rotary_pct"}
# By family: a key, and the name under which 4.57 looks for it.
_OLD_KEYS = {
    "gpt_neox": _NEOX_KEYS,
    "gpt_neox_japanese": _NEOX_KEYS,
    "modernbert-decoder": {"rope_theta": "global_rope_theta"},
    "qwen3_moe": {"num_local_experts": "num_experts"},
    "t5": {"scale_decoder_outputs": TIED},
}
# Hybrids whose kinds of layer 4.57 knows by other names.
_OLD_LAYER_TYPES = {"linear_attention": "mamba", FULL: "attention"}
_LAYER_LISTS = {"granitemoehybrid": "layer_types", "zamba": "layers_block_type", "zamba2": "layers_block_type"}
# By family: what 4.57 has built in, and 5 takes from the file.
_BUILT_IN: dict[str, Settings] = {
    "gemma": {"use_bidirectional_attention": False},
    "gemma2": {"use_bidirectional_attention": False},
    "gpt_oss": {"swiglu_alpha": 1.702, "swiglu_limit": 7.0},
}
# Their `layer_types` choose each layer's window in 5 alone.
_ONE_KIND_OF_LAYER = ("qwen2_moe",)
_BESIDE_SCALING = ("rope_theta", "partial_rotary_factor")


def for_both_versions(settings: Settings) -> Settings:
    """The same model, with each setting also under the name that the other version looks for."""
    family = settings.get("model_type", "")
    both = {key: _portable_value(value) for key, value in settings.items()}
    if not lost_before_5(settings):
        both |= _old_rope(settings)
    if family == "olmo3" and "rope_theta" in settings and not settings.get("rope_parameters"):
        # From `rope_theta`, 5 takes the full layers' base only.
        plain = {"rope_type": "default", "rope_theta": settings["rope_theta"]}
        both["rope_parameters"] = {FULL: plain, SLIDING: dict(plain)}
    for key, old_key in _OLD_KEYS.get(family, {}).items():
        if key in both and _saved_by_5(settings):
            both[old_key] = both[key]
    if (tied := _stated_tie(settings)) is not None:
        both |= {TIED: tied, "text_config": both["text_config"] | {TIED: tied}}
    if (key := _LAYER_LISTS.get(family, "")) and both.get(key):
        both[key] = [_OLD_LAYER_TYPES.get(kind, kind) for kind in both[key]]
    return both


def lost_before_5(settings: Settings) -> str | None:
    """A setting that transformers 4.57 has no way to honour, if there is one."""
    family, rope = settings.get("model_type", ""), settings.get("rope_parameters") or {}
    for key, built_in in _BUILT_IN.get(family, {}).items():
        if settings.get(key) not in (None, built_in):
            return f"{key}: {settings[key]}"
    if family in _ONE_KIND_OF_LAYER and SLIDING in (settings.get("layer_types") or ()):
        return "layer_types with sliding layers"
    if _by_kind_of_layer(rope) and not _fits_old_keys(family, rope):
        return "rope_parameters that differ by kind of layer"
    if family == "phi3" and (factors := [key for key in ("factor", "attention_factor") if rope.get(key)]):
        return f"rope_parameters.{factors[0]}"
    return lost_before_5(text) if (text := settings.get("text_config")) else None


def rope_is_misread_before_5(settings: Settings) -> bool:
    """Where it finds none of its own keys, 4.57 takes a base of 10,000 and no scaling for most families."""
    text = settings.get("text_config") or settings
    in_4, meant = {"rope_theta": 10_000, "rope_scaling": None} | text, for_both_versions(text)
    return any(meant.get(key, in_4[key]) != in_4[key] for key in ("rope_theta", "rope_scaling"))


def _stated_tie(settings: Settings) -> bool | None:
    """Whether a wrapper's head is its embedding. 4.57 asks the text tower's settings, and 5 the wrapper's."""
    if not (text := settings.get("text_config")):
        return None
    by_4 = str(settings.get("transformers_version")).startswith("4.")
    parts = (text, settings) if by_4 else (settings, text)
    return next((part[TIED] for part in parts if part.get(TIED) is not None), None)


def _saved_by_5(settings: Settings) -> bool:
    return "rope_parameters" in settings or "scale_decoder_outputs" in settings


def _portable_value(value: Any) -> Any:
    if isinstance(value, list):
        return [_portable_value(item) for item in value]
    if not isinstance(value, dict):
        return value
    # 5 writes infinity as {"__float__": "Infinity"}. Any other object may be a part's own configuration.
    return float(value["__float__"]) if "__float__" in value else for_both_versions(value)


def _by_kind_of_layer(rope: Settings) -> bool:
    return any(isinstance(value, dict) for value in rope.values())


def _rope_type(rope: Settings) -> str:
    return rope.get("rope_type") or rope.get("type") or "default"


def _fits_old_keys(family: str, rope: Settings) -> bool:
    full, sliding = rope.get(FULL) or {}, rope.get(SLIDING) or {}
    if family not in _SLIDING_BASE or _rope_type(sliding) != "default":
        return False
    one_base = _SLIDING_BASE[family] == "rope_theta" and full and sliding
    return not one_base or full.get("rope_theta") == sliding.get("rope_theta")


def _old_rope(settings: Settings) -> Settings:
    """4.57's keys for the RoPE that 5 reads from these settings."""
    family, rope, scaling = (
        settings.get("model_type", ""),
        settings.get("rope_parameters"),
        settings.get("rope_scaling"),
    )
    if not rope:
        return {}
    old = {}
    if _by_kind_of_layer(rope):
        if base := (rope.get(SLIDING) or {}).get("rope_theta"):
            old[_SLIDING_BASE[family]] = base
        rope = (rope.get(FULL) or {}) | (scaling or {})
    elif scaling:
        # Where a file has both, 5 goes by `rope_scaling`. A base that stands only in the new key still holds.
        rope = {key: rope[key] for key in _BESIDE_SCALING if key in rope and key not in settings} | scaling
    old |= {key: rope[key] for key in _BESIDE_SCALING if key in rope}
    scaling = {key: value for key, value in rope.items() if key not in _BESIDE_SCALING}
    if _rope_type(rope) == "default" and scaling.keys() <= {"rope_type", "type"}:
        return old | {"rope_scaling": None}
    if family == "phi3" and _rope_type(rope) == "longrope":
        # 4.57 insists on exactly these three keys.
        scaling = {"type": "longrope", "short_factor": rope["short_factor"], "long_factor": rope["long_factor"]}
    return old | {"rope_scaling": scaling}
