"""A tokenizer's files, read and written so that transformers 4.57 and 5 give the same tokens.

A class such as LlamaTokenizer rebuilds parts of tokenizer.json from settings, and each version does so in its own
way. The class that takes tokenizer.json as it is behaves alike in both.
"""

import json
from pathlib import Path
from typing import Any

import transformers
from tokenizers import Tokenizer
from transformers import AutoTokenizer, PreTrainedTokenizerFast
from transformers.models.auto.tokenization_auto import get_tokenizer_config
from transformers.utils import cached_file

from neuron_po.errors import Refused, first_line
from neuron_po.files import read_json, write_json

TOKENIZER, TOKENIZER_CONFIG = "tokenizer.json", "tokenizer_config.json"
MODEL_INPUTS = ["input_ids", "attention_mask"]
# What these say is in tokenizer.json already, or concerns one version or one machine.
_LEFT_OUT = (
    *("add_bos_token", "add_eos_token", "added_tokens_decoder", "legacy", "from_slow", "auto_map"),
    *("backend", "is_local", "local_files_only", "model_specific_special_tokens", "fix_mistral_regex"),
)


def load_tokenizer(source: str) -> Any:
    try:
        settings = get_tokenizer_config(source)
        if transformers.__version__.startswith("4.") and _saved_by_5(settings):
            return _as_5_saved_it(source, settings)
        return AutoTokenizer.from_pretrained(source, trust_remote_code=False)
    except Exception as error:  # the tokenizers library raises plain Exceptions
        raise Refused(f"The tokenizer of {source} cannot be loaded: {first_line(error)}") from None


def _saved_by_5(settings: dict[str, Any]) -> bool:
    return (
        "backend" in settings
        or settings.get("tokenizer_class") == "TokenizersBackend"
        or isinstance(settings.get("extra_special_tokens"), list)
    )


def _as_5_saved_it(source: str, settings: dict[str, Any]) -> Any:
    """transformers 5 leaves out the settings that 4.57's classes go by, such as whether to add a BOS."""
    special = _special_tokens(settings)
    tokenizer = PreTrainedTokenizerFast.from_pretrained(source, model_input_names=MODEL_INPUTS, **special)
    # Even this class overwrites `add_prefix_space`.
    tokenizer.backend_tokenizer.pre_tokenizer = Tokenizer.from_file(cached_file(source, TOKENIZER)).pre_tokenizer
    return tokenizer


def _special_tokens(settings: dict[str, Any]) -> dict[str, Any]:
    """In 4.57's spelling, which 5 reads too: the tokens that have names, and a list of those that have none."""
    extra = settings.get("extra_special_tokens") or {}
    named = (settings.get("model_specific_special_tokens") or {}) | (extra if isinstance(extra, dict) else {})
    listed = extra if isinstance(extra, list) else settings.get("additional_special_tokens") or []
    return {"extra_special_tokens": named, "additional_special_tokens": listed}


def write_tokenizer(tokenizer: Any, pad_id: int, folder: Path) -> None:
    written = [Path(path) for path in tokenizer.save_pretrained(folder)]
    settings = read_json(folder / TOKENIZER_CONFIG)
    special = {key: tokens for key, tokens in _special_tokens(settings).items() if tokens}
    pre_tokenizer = json.loads(tokenizer.backend_tokenizer.to_str())["pre_tokenizer"] or {}
    settings = {key: value for key, value in settings.items() if key not in (*_LEFT_OUT, "extra_special_tokens")}
    settings |= special | {
        "tokenizer_class": "PreTrainedTokenizerFast",
        "pad_token": tokenizer.convert_ids_to_tokens(pad_id),
        "add_prefix_space": pre_tokenizer.get("add_prefix_space", False),
        # The class that is left behind had its own defaults for these.
        "model_input_names": MODEL_INPUTS,
        "padding_side": tokenizer.padding_side,
    }
    write_json(folder / TOKENIZER_CONFIG, dict(sorted(settings.items())))
    for path in written:
        # The slow tokenizer's files, and a second list of special tokens that would win over the first.
        if path.name not in (TOKENIZER, TOKENIZER_CONFIG) and path.suffix != ".jinja":
            path.unlink(missing_ok=True)
