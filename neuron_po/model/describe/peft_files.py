"""An adapter's folder as PEFT writes it, and which such adapters a job can continue."""

from pathlib import Path
from typing import Any

from huggingface_hub import snapshot_download
from safetensors import SafetensorError, safe_open

from neuron_po.errors import Refused, first_line, hub_problem
from neuron_po.model.describe.config import read_settings

ADAPTER_CONFIG, ADAPTER_WEIGHTS = "adapter_config.json", "adapter_model.safetensors"
TOKENIZER_FILES = ("tokenizer*", "special_tokens_map.json", "added_tokens.json", "chat_template.*")
LAYOUT_KEYS = (
    *("r", "lora_alpha", "target_modules", "exclude_modules", "use_rslora", "rank_pattern", "alpha_pattern"),
    *("layers_to_transform", "layers_pattern", "fan_in_fan_out"),
)
HEAD_MODULES = ("score", "classifier", "pre_classifier")
"""PEFT lists all of these for every classifier's adapter, whichever the model has."""
STORED_HEADS = (*HEAD_MODULES, "v_head")
"""Where a checkpoint may hold a classifier's or a reward model's head."""
# Keys that say nothing of what a trained adapter computes. Any other that is set names a variant of LoRA.
_HARMLESS_KEYS = {
    *("task_type", "peft_type", "peft_version", "auto_mapping", "base_model_name_or_path", "revision"),
    *("inference_mode", "lora_dropout", "megatron_core", "qalora_group_size", "runtime_config", "eva_config"),
    *("ensure_weight_tying", "bias", "modules_to_save", "init_lora_weights", "trainable_token_indices"),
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
        try:
            folder = Path(
                snapshot_download(
                    source, allow_patterns=[ADAPTER_CONFIG, ADAPTER_WEIGHTS, "generation_config.json", *TOKENIZER_FILES]
                )
            )
        except Exception as error:  # the Hub's HTTP client differs between versions
            raise Refused(f"adapter: {source} cannot be downloaded: {hub_problem(error)}") from None
    for name in (ADAPTER_CONFIG, ADAPTER_WEIGHTS):
        if not (folder / name).is_file():
            hint = f" Did you mean {folder / 'adapter'}?" if (folder / "adapter").is_dir() else ""
            raise Refused(f"adapter: {source} has no {name}.{hint}")
    return folder


def tokenizer_source(model: str, adapter: Path | None) -> str:
    return str(adapter) if adapter and (adapter / "tokenizer_config.json").is_file() else model


def stored_config(adapter: Path, reward: bool) -> dict[str, Any]:
    stored = read_settings(adapter / ADAPTER_CONFIG, "adapter")
    if variant := _variant(stored, reward):
        raise Refused(f"adapter: {adapter} uses {variant}, which this job cannot continue. Merge it first.")
    return stored


def _variant(stored: dict[str, Any], reward: bool) -> str | None:
    """What sets an adapter apart from plain LoRA."""
    if stored.get("peft_type") != "LORA":
        return f"peft_type {stored.get('peft_type')}"
    if (start := stored.get("init_lora_weights")) not in _KEEP_THE_BASE:
        return f"{start}, a method that changes the base model's weights"
    if stored.get("bias", "none") != "none":
        return "trained biases"
    if saved := set(stored.get("modules_to_save") or ()) - set(HEAD_MODULES if reward else ()):
        return f"modules_to_save ({', '.join(sorted(saved))})"
    return next((key for key, value in stored.items() if value and key not in {*LAYOUT_KEYS, *_HARMLESS_KEYS}), None)


def stored_tokens(stored: dict[str, Any]) -> list[int]:
    tokens = stored.get("trainable_token_indices") or []
    return [token for group in tokens.values() for token in group] if isinstance(tokens, dict) else tokens


def adapter_tokens(adapter: Path, vocabulary: int) -> list[int]:
    """The ids whose rows an adapter brings: those that it trained, and those past the base model's `vocabulary`."""
    with opened_tensors(adapter) as file:
        names = file.keys()
        sizes = [file.get_slice(name).get_shape()[0] for name in names if is_base_weight(name)]
    listed = stored_tokens(read_settings(adapter / ADAPTER_CONFIG, "adapter"))
    return [*listed, *range(vocabulary, max(sizes, default=0))]


def is_base_weight(name: str) -> bool:
    """PEFT saves the base model's whole embedding and head with an adapter once they have been resized."""
    return name.endswith(".weight") and ".lora_" not in name and name.split(".")[-2] not in HEAD_MODULES


def opened_tensors(adapter: Path) -> Any:
    try:
        return safe_open(adapter / ADAPTER_WEIGHTS, "pt")
    except SafetensorError as error:
        raise Refused(f"adapter: {adapter / ADAPTER_WEIGHTS} is damaged or cut off ({first_line(error)}).") from None
