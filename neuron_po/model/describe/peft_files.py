"""An adapter's folder as PEFT writes it, and which such adapters a job can continue."""

from pathlib import Path
from typing import Any

from huggingface_hub import snapshot_download
from safetensors import SafetensorError, safe_open

from neuron_po.errors import Refused, first_line, hub_problem
from neuron_po.files import read_settings

ADAPTER_CONFIG, ADAPTER_WEIGHTS = "adapter_config.json", "adapter_model.safetensors"
PREFIX = "base_model.model."
"""PEFT puts this before the name of every tensor that it stores."""
RESUME_PREFIX = f"{PREFIX}neuron_po."
"""Before the trained tensors that a file holds only for its own run. PEFT passes them over."""
RESUME_TOKENS = f"{RESUME_PREFIX}tokens"
TOKENIZER_FILES = ("tokenizer*", "special_tokens_map.json", "added_tokens.json", "chat_template.*")
VALUE_HEAD_FILES = ("value_head.safetensors", "value_head.bin")
"""Where LLaMA-Factory keeps a reward model's head."""
EXTRA_WEIGHT_FILES = ("non_lora_trainables.bin", "new_embeddings.safetensors", "new_embeddings.bin")
"""Where LLaVA and vLLM look for more of an adapter."""
HEAD_MODULES = ("score", "classifier", "pre_classifier")
"""PEFT lists all of these for every classifier's adapter, whichever the model has."""
STORED_HEADS = (*HEAD_MODULES, "v_head")
"""Where a checkpoint may hold a classifier's or a reward model's head."""
# Any other key that is set names a variant of LoRA.
_PLAIN_KEYS = {
    *("r", "lora_alpha", "use_rslora", "rank_pattern", "alpha_pattern", "fan_in_fan_out"),
    *("target_modules", "target_parameters", "exclude_modules", "layers_to_transform", "layers_pattern"),
    *("bias", "modules_to_save", "trainable_token_indices", "ensure_weight_tying"),
    # These say nothing of what a trained adapter computes.
    *("task_type", "peft_type", "peft_version", "auto_mapping", "base_model_name_or_path", "revision"),
    *("inference_mode", "lora_dropout", "megatron_core", "qalora_group_size", "runtime_config", "eva_config"),
    "init_lora_weights",
    # These stay behind when PEFT converts an adapter to plain LoRA.
    *("loftq_config", "corda_config", "astra_config", "lora_ga_config"),
    # Unsloth and ms-swift add these.
    *("unsloth_fixed", "lorap_lr_ratio", "lorap_emb_lr", "lora_dtype"),
}
# The other ways to start a LoRA, such as PiSSA and LoRA-GA, take it out of the base model's weights.
_KEEP_THE_BASE = (None, True, False, "gaussian", "eva", "orthogonal", "mica", "nora")


def adapter_folder(source: str) -> Path:
    folder = Path(source)
    if not folder.is_absolute():
        names = [ADAPTER_CONFIG, ADAPTER_WEIGHTS, "generation_config.json", *TOKENIZER_FILES]
        try:
            folder = Path(snapshot_download(source, allow_patterns=[*names, *VALUE_HEAD_FILES, *EXTRA_WEIGHT_FILES]))
        except Exception as error:  # the Hub's HTTP client differs between versions
            raise Refused(f"adapter: {source} cannot be downloaded: {hub_problem(error)}") from None
    for name in (ADAPTER_CONFIG, ADAPTER_WEIGHTS):
        if not (folder / name).is_file():
            hint = f" Did you mean {folder / 'adapter'}?" if (folder / "adapter").is_dir() else ""
            if (folder / "adapter_model.bin").is_file():
                hint = " Pickled weights (adapter_model.bin) are never loaded."
            raise Refused(f"adapter: {source} has no {name}.{hint}")
    return folder


def tokenizer_source(model: str, adapter: Path | None) -> str:
    return str(adapter) if adapter and (adapter / "tokenizer_config.json").is_file() else model


def stored_config(adapter: Path) -> dict[str, Any]:
    stored = read_settings(adapter / ADAPTER_CONFIG, "adapter")
    if variant := _variant(stored):
        raise Refused(f"adapter: {adapter} uses {variant}, which this job cannot continue. Merge it first.")
    return stored


def _variant(stored: dict[str, Any]) -> str | None:
    """What sets an adapter apart from plain LoRA."""
    if stored.get("peft_type") != "LORA":
        return f"peft_type {stored.get('peft_type')}"
    if (start := stored.get("init_lora_weights")) not in _KEEP_THE_BASE:
        return f"{start}, a method that changes the base model's weights"
    return next((key for key, value in stored.items() if value and key not in _PLAIN_KEYS), None)


def stored_tokens(stored: dict[str, Any]) -> list[int]:
    tokens = stored.get("trainable_token_indices") or []
    return [token for group in tokens.values() for token in group] if isinstance(tokens, dict) else tokens


def trained_tokens(adapter: Path) -> list[int]:
    """Of an adapter that a run saved: the ids whose rows it trained."""
    if listed := stored_tokens(read_settings(adapter / ADAPTER_CONFIG, "adapter")):
        return sorted(set(listed))
    with opened_tensors(adapter) as file:
        return file.get_tensor(RESUME_TOKENS).tolist() if RESUME_TOKENS in file.keys() else []  # noqa: SIM118


def opened_tensors(adapter: Path) -> Any:
    try:
        return safe_open(adapter / ADAPTER_WEIGHTS, "pt")
    except SafetensorError as error:
        raise Refused(f"adapter: {adapter / ADAPTER_WEIGHTS} is damaged or cut off ({first_line(error)}).") from None
