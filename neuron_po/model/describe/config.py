"""A model's config.json, and the way to its other files."""

import json
import tempfile
from pathlib import Path
from typing import Any

import transformers
from huggingface_hub import hf_hub_download
from huggingface_hub.errors import EntryNotFoundError, LocalEntryNotFoundError
from transformers import AutoConfig

from neuron_po.errors import Refused, first_line, hub_problem
from neuron_po.files import read_settings
from neuron_po.model.describe.config_compat import TIED, Settings, for_both_versions, lost_before_5

CONFIG = "config.json"
BEFORE_5 = transformers.__version__.startswith("4.")


def load_config(source: str) -> Any:
    settings = stored_settings(source)
    if BEFORE_5 and (lost := lost_before_5(settings)):
        raise Refused(
            f"model: {source} has {lost}, which transformers {transformers.__version__} cannot honour. "
            "It needs transformers 5."
        )
    quantized = settings.get("quantization_config") or {}
    if (method := quantized.get("quant_method", "bitsandbytes")) not in ("bitsandbytes", "mxfp4"):
        raise Refused(
            f"model: {source} is quantized with {method}, which is not supported. Use the full-precision checkpoint, "
            "with quantization=nf4 or int8 to keep it small."
        )
    try:
        config = _parsed(for_both_versions(settings))
    except Exception as error:  # a configuration's own checks raise all kinds
        raise Refused(f"model: {source} cannot be loaded: {first_line(error)}") from None
    config.name_or_path = source
    if settings.get("text_config") and hasattr(text := config.get_text_config(decoder=True), TIED):
        # Where the file is silent, 5 calls a Mistral 3 tied, and unties it only once it has read the weights.
        setattr(config, TIED, getattr(text, TIED))
    return config


def local_file(source: str, name: str, optional: bool = False, revision: str | None = None) -> Path | None:
    """None if the folder or Hub repo has no such file. Asked for by name, since a mirror may not list a repo."""
    if Path(source).is_absolute():
        return Path(source) / name if (Path(source) / name).is_file() else None
    try:
        return Path(hf_hub_download(source, name, revision=revision))
    except Exception as error:  # the Hub's HTTP client differs between versions
        # Offline, a file that is not in the cache may or may not exist.
        if isinstance(error, EntryNotFoundError) and (optional or not isinstance(error, LocalEntryNotFoundError)):
            return None
        raise Refused(f"model: {name} of {source} cannot be downloaded: {hub_problem(error)}") from None


def stored_settings(source: str) -> Settings:
    path = local_file(source, CONFIG)
    if path is None:
        is_adapter = local_file(source, "adapter_config.json", optional=True)
        hint = " It is an adapter: give it as `adapter`." if is_adapter else ""
        raise Refused(f"model: there is no {CONFIG} in {source}.{hint}")
    return read_settings(path, "model")


def _parsed(settings: Settings) -> Any:
    # Through a file, since only `from_pretrained` knows that, say, a Mistral with `layer_types` is a Ministral.
    with tempfile.TemporaryDirectory() as folder:
        (Path(folder) / CONFIG).write_text(json.dumps(settings), encoding="utf-8")
        return AutoConfig.from_pretrained(folder, trust_remote_code=False)
