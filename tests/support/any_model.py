"""A tiny random checkpoint of any model type, made from that type's default configuration."""

import copy
import re

import torch
from transformers import AutoConfig

from neuron_po.model.describe.hf_model import auto_class
from neuron_po.model.probe.miniature import VOCABULARY, smaller_configs

_HEADS = {"head_dim": 16}
_DECODER = {"is_decoder": True}
_CAUSAL_BART = {"is_decoder": True, "is_encoder_decoder": False, "decoder_layers": 2}
_ENCODERS = """bert bert-generation big_bird camembert data2vec-text electra ernie megatron-bert reformer rembert
    roberta roberta-prelayernorm roc_bert roformer xlm-roberta xlm-roberta-xl xmod"""
_BARTS = "bart bigbird_pegasus blenderbot blenderbot-small marian mbart mvp pegasus plbart trocr whisper"
_FOUR_EXPERTS = {"n_routed_experts": 4, "n_shared_experts": 1, "num_experts_per_tok": 2}
# What a type needs besides its defaults to be a causal model that runs, with a layer of each kind.
SETTINGS = {
    **dict.fromkeys(_ENCODERS.split(), _DECODER),
    **dict.fromkeys(_BARTS.split(), _CAUSAL_BART),
    **dict.fromkeys(("hunyuan_v1_dense", "ministral"), _HEADS),
    **dict.fromkeys(("deepseek_v2", "dots1"), _FOUR_EXPERTS | {"first_k_dense_replace": 1}),
    "bamba": {"num_hidden_layers": 2, "attn_layer_indices": [1]},
    "gpt_neo": {"num_layers": 2, "attention_types": [[["global", "local"], 1]]},
    "granitemoehybrid": {"num_hidden_layers": 2, "layer_types": ["mamba", "attention"]},
    "hunyuan_v1_moe": _HEADS | {"num_experts": 4, "moe_topk": 2},
    "jamba": {"num_hidden_layers": 2, "attn_layer_period": 2, "attn_layer_offset": 1},
    "lfm2": {"num_hidden_layers": 2, "layer_types": ["conv", "full_attention"], "block_multiple_of": 8},
    "lfm2_moe": {"num_hidden_layers": 2, "layer_types": ["conv", "full_attention"], "num_dense_layers": 1},
    "nemotron": {"num_key_value_heads": 2},
    "t5": {"num_layers": 2, "decoder_start_token_id": 0, "d_ff": 32},
    "xlm": {"causal": True},
    "xmod": _DECODER | {"default_language": "en_XX"},
}
_DEPTHS = ("num_hidden_layers", "n_layer", "n_layers", "num_layers", "depth", "num_blocks")
_SHARING = {"num_kv_shared_layers": 0}


def save(model_type, folder, tokenizer, **changes):
    """Raises whatever transformers raises if the type cannot be built and run."""
    config = AutoConfig.for_model(model_type, **copy.deepcopy(SETTINGS.get(model_type, {})) | changes)
    small = _with_vocabulary(next(smaller_configs(config, positions=512)), len(tokenizer) + 8)
    try:
        model = _built(type(config), _shallow(small))
    except Exception:
        model = _built(type(config), small)
    model.save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return str(folder)


@torch.no_grad()
def _built(config_class, settings):
    config = config_class.from_dict(copy.deepcopy(settings))
    torch.manual_seed(0)
    model = auto_class(config).from_config(config, attn_implementation="eager", dtype=torch.float32).eval()
    # Biases and norms too: at their usual zeros and ones, a wrong one would not show.
    for parameter in model.parameters():
        parameter.add_(torch.randn_like(parameter) * 0.05)
    for name, buffer in model.state_dict().items():
        if name.endswith(("correction_bias", "expert_bias", "layer_scalar")):
            buffer.add_(torch.rand_like(buffer) * 0.1)
    ids = torch.arange(5, 14)[None]
    model(input_ids=ids, use_cache=False, **({"decoder_input_ids": ids} if config.is_encoder_decoder else {}))
    return model


def _with_vocabulary(settings, size):
    def changed(key, value):
        if isinstance(value, dict):
            return _with_vocabulary(value, size)
        if isinstance(value, int) and re.fullmatch(r"(unpadded_|decoder_)?vocab_size(_per_layer_input)?", key):
            return value + size - VOCABULARY
        return value

    return {key: changed(str(key), value) for key, value in settings.items()}


def _shallow(settings):
    """Keep the first layer of each kind and the last, in every tower."""
    settings = {key: _shallow(value) if isinstance(value, dict) else value for key, value in settings.items()}
    key = next((key for key in _DEPTHS if isinstance(settings.get(key), int)), None)
    if key is None or (depth := settings[key]) <= 2:
        return settings
    lists = {name: value for name, value in settings.items() if isinstance(value, list) and len(value) == depth}
    overrides = {int(layer): value for layer, value in (settings.get("per_layer_config") or {}).items()}
    kinds = [repr([value[layer] for value in lists.values()]) for layer in range(depth)]
    kept = sorted({0, depth - 1, *map(kinds.index, kinds)})[-6:]
    settings |= {key: len(kept)} | {name: [value[layer] for layer in kept] for name, value in lists.items()}
    if overrides:
        settings["per_layer_config"] = {new: overrides[old] for new, old in enumerate(kept) if old in overrides}
    for name in ("first_k_dense_replace", "num_dense_layers"):
        if settings.get(name):
            settings[name] = 1
    return settings | {name: value for name, value in _SHARING.items() if name in settings}
