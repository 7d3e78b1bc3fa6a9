"""What goes beside exported weights: the configuration, the tokenizer, and the settings for generation."""

import shutil
from pathlib import Path
from typing import Any

from transformers import GenerationConfig

from neuron_po.data.tokenize.renderer import Renderer
from neuron_po.data.tokenize.tokenizer_files import write_tokenizer
from neuron_po.errors import Refused, first_line
from neuron_po.files import read_settings, write_json
from neuron_po.model.describe.config import CONFIG, local_file, stored_settings
from neuron_po.model.describe.config_compat import TIED, Settings, for_both_versions
from neuron_po.model.describe.families import ZEROES_PAD_ROW
from neuron_po.model.describe.model_spec import ModelSpec
from neuron_po.model.weights.weights import Weights
from neuron_po.runs.folder import GENERATION_CONFIG

BASE_CONFIG = "base_config.json"
# A wrapper's processor reads these, and servers do not start without them.
_PROCESSOR_FILES = ("preprocessor_config.json", "processor_config.json", "video_preprocessor_config.json")
# They describe the base model's files, code or head, and no longer hold.
_OUTDATED_KEYS = (
    *("quantization_config", "auto_map", "transformers_weights", "_name_or_path"),
    *("id2label", "label2id", "num_labels", "problem_type"),
)


def require_exportable(model_spec: ModelSpec, renderer: Renderer, weights: Weights, merged: bool) -> None:
    """Refuse before training what would fail when its result is written."""
    if not model_spec.reward:
        _generation_settings(model_spec, renderer, weights)
    if not merged:
        return
    _processor_files(model_spec)
    for target in model_spec.targets:
        if target.kind == "linear" and (others := weights.sharing(f"{target.module}.weight")[1:]):
            raise Refused(
                f"packaging: {target.module} shares its weight with {others[0]}, so its LoRA cannot be merged. "
                "Set packaging=adapter."
            )


def exported_vocabulary(model_spec: ModelSpec, renderer: Renderer) -> int:
    """A classifier finds a text's end by the pad token, so it needs a row for it. With no head, a row costs nothing."""
    return max(model_spec.config.vocab_size, (renderer.reward_pad_id or 0) + 1 if model_spec.reward else 0)


def _pad_id(model_spec: ModelSpec, renderer: Renderer) -> int:
    """A tokenizer may have been given a pad token that the model has no row for."""
    if model_spec.reward and renderer.reward_pad_id is not None:
        return renderer.reward_pad_id
    own = renderer.tokenizer.pad_token_id
    return own if own < exported_vocabulary(model_spec, renderer) else renderer.tokenizer.eos_token_id


def save_config(model_spec: ModelSpec, renderer: Renderer, weights: Weights, precision: str, folder: Path) -> None:
    """The checkpoint's own config.json, changed only where the merged model differs."""
    settings = {key: value for key, value in for_both_versions(weights.settings).items() if key not in _OUTDATED_KEYS}
    text, tokenizer = settings.get("text_config") or settings, renderer.tokenizer
    vocabulary = exported_vocabulary(model_spec, renderer)
    if vocabulary != model_spec.stored_vocabulary:
        text["vocab_size"] = vocabulary
    # Some models compute with their own pad id: RoBERTa numbers positions from it, and T5 starts its answers with it.
    own_pad = _within(getattr(model_spec.config, "pad_token_id", None), vocabulary)
    new_pad = None if model_spec.config.model_type in ZEROES_PAD_ROW else _pad_id(model_spec, renderer)
    ids: Settings = {
        "pad_token_id": renderer.reward_pad_id if model_spec.reward else next(iter(own_pad), new_pad),
        "eos_token_id": tokenizer.eos_token_id,
    }
    if isinstance(listed := _configured_eos(weights), list):
        ids["eos_token_id"] = list(dict.fromkeys([tokenizer.eos_token_id, *_within(listed, vocabulary)]))
    if (getattr(model_spec.config, "bos_token_id", None) or 0) >= vocabulary:
        ids["bos_token_id"] = next(iter(_within(tokenizer.bos_token_id, vocabulary)), None)
    if len(model_spec.merged_tables) == 2 and weights.sharing(f"{model_spec.head}.weight")[1:]:
        # The adapter has changed the embedding and the head apart.
        ids[TIED] = False
    settings |= ids
    text |= ids
    for part in (settings, *(value for value in settings.values() if isinstance(value, dict))):
        if part is settings or "dtype" in part or "torch_dtype" in part:
            part |= {"dtype": precision, "torch_dtype": precision}
    settings["architectures"] = [model_spec.auto_class._model_mapping[type(model_spec.stock_config)].__name__]
    if model_spec.reward:
        settings |= {"id2label": {"0": "LABEL_0"}, "label2id": {"LABEL_0": 0}}
    write_json(folder / CONFIG, settings)
    for path in _processor_files(model_spec):
        shutil.copyfile(path, folder / path.name)


def base_is_misread(model_spec: ModelSpec) -> bool:
    """Whether the base model's own config.json means another model to one of the two versions."""
    settings = stored_settings(model_spec.source)
    return for_both_versions(settings) != settings


def save_base_config(model_spec: ModelSpec, folder: Path) -> None:
    """For an adapter whose base is misread: the configuration to load that base with.

    Under a name of its own, since transformers takes an adapter beside a config.json for a whole model.
    """
    if base_is_misread(model_spec):
        write_json(folder / BASE_CONFIG, for_both_versions(stored_settings(model_spec.source)))


def _processor_files(model_spec: ModelSpec) -> list[Path]:
    names = _PROCESSOR_FILES if model_spec.stock_config.get_text_config() is not model_spec.stock_config else ()
    return [path for name in names if (path := local_file(model_spec.source, name, optional=True))]


def save_tokenizer(model_spec: ModelSpec, renderer: Renderer, weights: Weights, folder: Path) -> None:
    """The tokenizer with its template, and the ids that end an answer."""
    write_tokenizer(renderer.tokenizer, _pad_id(model_spec, renderer), folder)
    if not model_spec.reward:
        write_json(folder / GENERATION_CONFIG, _generation_settings(model_spec, renderer, weights))


def _generation_settings(model_spec: ModelSpec, renderer: Renderer, weights: Weights) -> Settings:
    own, vocabulary = local_file(weights.source, GENERATION_CONFIG, optional=True), model_spec.config.vocab_size
    settings = read_settings(own, "model") if own else {}
    settings.pop("_from_model_config", None)
    try:
        stop_ids = renderer.stop_ids + _within(
            settings.get("eos_token_id") if own else _configured_eos(weights), vocabulary
        )
        settings |= {"eos_token_id": list(dict.fromkeys(stop_ids)), "pad_token_id": _pad_id(model_spec, renderer)}
        if not _within(settings.get("bos_token_id"), vocabulary):
            settings.pop("bos_token_id", None)
        if (start := getattr(model_spec.config, "decoder_start_token_id", None)) is not None:
            settings.setdefault("decoder_start_token_id", start)
        GenerationConfig(**settings)
    except (ValueError, TypeError, AttributeError) as error:
        raise Refused(f"model: {own} cannot be used ({first_line(error)}). Mend it, or remove it.") from None
    return settings


def _configured_eos(weights: Weights) -> Any:
    """What config.json stops at, which holds where there is no generation_config.json."""
    return weights.settings.get("eos_token_id", (weights.settings.get("text_config") or {}).get("eos_token_id"))


def _within(ids: Any, vocabulary: int) -> list[int]:
    """Of one id, several or none, those that have a row."""
    listed = ids if isinstance(ids, list) else [] if ids is None else [ids]
    return [number for number in listed if 0 <= number < vocabulary]
