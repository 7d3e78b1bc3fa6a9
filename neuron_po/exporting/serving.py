"""The vLLM commands that serve an export, and what of an export a server cannot load.

Read against vLLM 0.36 (config/lora.py, config/model.py, lora/) and AWS's pages on its vllm-neuron plugin.
"""

import math
import shlex
from dataclasses import dataclass

from neuron_po.exporting.files import BASE_CONFIG
from neuron_po.model.describe.config import stored_settings
from neuron_po.model.describe.config_compat import lost_before_5, rope_is_misread_before_5
from neuron_po.model.describe.model_spec import ModelSpec
from neuron_po.model.weights.adapter_files import whole_parameters

VLLM_RANKS = (16, 32, 64, 128, 256, 320, 512)
"""What `--max-lora-rank` takes, from its default up."""
# It reads one LoRA for all of a layer's experts in these, and one for each expert in any other.
_VLLM_STACKS_EXPERTS = ("gpt_oss", "qwen3_5_moe_text", "qwen3_vl_moe_text")
_SERVED_TOKENS, _SERVED_SEQUENCES = 2048, 4
_USE_MERGED = "Serve the merged model, which `neuron-po export` writes."


@dataclass(frozen=True)
class NeuronPlugin:
    """A line of vllm-neuron. It implements each family anew, so it serves few."""

    label: str
    families: tuple[str, ...]
    adapter_families: tuple[str, ...]
    cores: tuple[int, ...]
    """The sizes to choose from for tensor parallelism."""
    weight_gib_per_core: int
    """Three quarters of a core's memory. The rest is for keys and values."""
    flags: tuple[str, ...]


_NEURON_PLUGINS = (
    # Its adapters go through a JSON file of their own and NxD Inference's settings, not through vLLM's flags.
    NeuronPlugin(
        label="trn1, with vllm-neuron 0.4 on SDK 2.28",
        families=("llama", "qwen2", "qwen3"),
        adapter_families=(),
        cores=(2, 8, 32),
        weight_gib_per_core=12,
        flags=("--no-enable-prefix-caching",),
    ),
    NeuronPlugin(
        label="Trn2 or Trn3, with vllm-neuron 0.32",
        families=("llama", "qwen3", "gpt_oss"),
        adapter_families=("llama",),
        cores=(4, 8, 16, 32, 64),
        weight_gib_per_core=18,
        flags=("--max-num-batched-tokens", str(_SERVED_TOKENS)),
    ),
)


def _highest_rank(model_spec: ModelSpec) -> int:
    return max((target.rank for target in model_spec.targets), default=0)


def _rank_limit(model_spec: ModelSpec) -> int | None:
    return next((limit for limit in VLLM_RANKS if limit >= _highest_rank(model_spec)), None)


def _why_not_in_vllm(model_spec: ModelSpec, merged: bool) -> str | None:
    if model_spec.stock_config.is_encoder_decoder:
        return f"vLLM does not serve {model_spec.config.model_type}, an encoder-decoder. Load it with transformers."
    if merged:
        return None
    if model_spec.tokens:
        return f"vLLM cannot load an adapter with trained token rows; this has {len(model_spec.tokens)}. {_USE_MERGED}"
    if reason := _layout_not_in_vllm(model_spec):
        return f"vLLM {reason}. {_USE_MERGED}"
    if (quantized := model_spec.quantization) and not quantized.saved:
        return f"the adapter was trained on {quantized.kind} weights, and scores otherwise on full ones. {_USE_MERGED}"
    if _rank_limit(model_spec) is None:
        rank = _highest_rank(model_spec)
        return f"vLLM cannot load a LoRA of rank {rank}: its limit is {VLLM_RANKS[-1]}. {_USE_MERGED}"
    return None


def _layout_not_in_vllm(model_spec: ModelSpec) -> str | None:
    if whole := whole_parameters(model_spec):
        return f"cannot load an adapter that holds whole weights, such as {whole[0]}"
    if model_spec.table_targets or model_spec.router_targets:
        return "loads a LoRA on the embedding, the head or a router only for some models"
    if model_spec.lora and not all(math.isclose(one.scaling, model_spec.lora.scaling) for one in model_spec.targets):
        return "gives all layers one scaling, and this adapter has several"
    experts = [target for target in model_spec.targets if target.experts]
    by_expert = any(target.is_stored_by_expert for target in experts)
    layers = {target.module.rpartition(".")[0] for target in experts}
    if len(experts) != len(layers) * (3 if by_expert else 2):
        return "needs a LoRA on all of an expert's projections"
    if experts and by_expert == (model_spec.config.model_type in _VLLM_STACKS_EXPERTS):
        return "expects this model's experts in another form than the adapter has"
    return None


def vllm_commands(model_spec: ModelSpec, merged: bool, precision: str, folder: str, base: str) -> dict[str, str]:
    """For each kind of machine that can serve the export in `folder`. An adapter goes on top of `base`."""
    # A reward adapter needs a base model that is a classifier already.
    if _why_not_in_vllm(model_spec, merged) or (model_spec.reward and not merged):
        return {}
    serve = ["vllm", "serve", *([folder] if merged else _with_adapter(model_spec, folder, base))]
    if model_spec.reward:
        # Or the reward would go through a sigmoid.
        serve += ["--runner", "pooling", "--pooler-config", '{"use_activation": false}']
    if merged and precision == "float32":
        # Or vLLM would round it to the nearest 16 bits, and most of a small update away.
        serve += ["--dtype", "float32"]
    commands = {"a GPU": serve}
    if not model_spec.reward and not (merged and precision == "float32"):
        for plugin in _NEURON_PLUGINS:
            if model_spec.stock_config.model_type in (plugin.families if merged else plugin.adapter_families):
                commands[plugin.label] = serve + _neuron_flags(model_spec, plugin)
    return {machine: shlex.join(words) for machine, words in commands.items()}


def _with_adapter(model_spec: ModelSpec, folder: str, base: str) -> list[str]:
    lora = ["--enable-lora", "--lora-modules", f"tuned={folder}", "--max-lora-rank", str(_rank_limit(model_spec))]
    # Or vLLM would take the template and the stop tokens from the base model.
    return [base, *lora, "--tokenizer", folder, "--generation-config", folder]


def _neuron_flags(model_spec: ModelSpec, plugin: NeuronPlugin) -> list[str]:
    """Neuron compiles for fixed sizes, so they must be named."""
    gib = 2 * sum(math.prod(shape) for shape in model_spec.stored_shapes().values()) / 2**30
    cores = next((size for size in plugin.cores if size * plugin.weight_gib_per_core >= gib), plugin.cores[-1])
    tokens = min(_SERVED_TOKENS, model_spec.longest_sequence or _SERVED_TOKENS)
    sizes = {"--tensor-parallel-size": cores, "--max-model-len": tokens, "--max-num-seqs": _SERVED_SEQUENCES}
    return [*(str(word) for pair in sizes.items() for word in pair), *plugin.flags]


def serving_warnings(model_spec: ModelSpec, merged: bool) -> list[str]:
    """What would surprise someone who serves this export."""
    found = [_why_not_in_vllm(model_spec, merged), _misread_before_5(model_spec, merged)]
    if not merged and not found[0] and (limit := _rank_limit(model_spec)) != VLLM_RANKS[0]:
        found.append(
            f"vLLM loads this adapter, of rank {_highest_rank(model_spec)}, only with --max-lora-rank {limit}."
        )
    return [warning for warning in found if warning]


def _misread_before_5(model_spec: ModelSpec, merged: bool) -> str | None:
    settings = stored_settings(model_spec.source)
    if lost := lost_before_5(settings):
        return f"transformers 4 would misread this model, which has {lost}. Load it with transformers 5."
    if not merged and rope_is_misread_before_5(settings):
        return (
            "transformers 4 would misread the RoPE of this adapter's base model, which 5 saved. "
            f"Load the base with the adapter's {BASE_CONFIG}, as the model card does."
        )
    return None
