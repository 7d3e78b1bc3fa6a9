"""A tokenizer's files, read and written so that transformers 4.57 and 5 give the same tokens.

A class such as LlamaTokenizer rebuilds parts of tokenizer.json from settings, and each version does so in its own
way. The class that takes tokenizer.json as it is behaves alike in both.
"""

import json
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import transformers
from tokenizers import Tokenizer
from transformers import AutoTokenizer, PreTrainedTokenizerFast
from transformers.models.auto.tokenization_auto import get_tokenizer_config, tokenizer_class_from_name
from transformers.utils import cached_file

from neuron_po.errors import Refused, hub_problem
from neuron_po.files import read_json, read_settings, write_json

TOKENIZER, TOKENIZER_CONFIG = "tokenizer.json", "tokenizer_config.json"
MODEL_INPUTS = ["input_ids", "attention_mask"]
# What these say is in tokenizer.json already, or concerns one version or one machine.
_LEFT_OUT = (
    *("add_bos_token", "add_eos_token", "added_tokens_decoder", "legacy", "from_slow", "auto_map"),
    *("backend", "is_local", "local_files_only", "model_specific_special_tokens", "fix_mistral_regex"),
)


def load_tokenizer(source: str, as_published: bool = True) -> Any:
    """Without `as_published`, or with no tokenizer.json, it is what the installed transformers builds."""
    try:
        settings = get_tokenizer_config(source)
        published = model_file(source, TOKENIZER)
        if published and (as_published or (transformers.__version__.startswith("4.") and _saved_by_5(settings))):
            return _as_published(source, published, settings)
        return AutoTokenizer.from_pretrained(source, trust_remote_code=False)
    except Exception as error:  # the tokenizers library raises plain Exceptions
        raise Refused(f"The tokenizer of {source} cannot be loaded: {hub_problem(error)}") from None


def model_file(source: str, name: str) -> Path | None:
    """From a folder or the Hub."""
    found = cached_file(
        source, name, _raise_exceptions_for_missing_entries=False, _raise_exceptions_for_connection_errors=False
    )
    return Path(found) if found else None


def model_settings(source: str, name: str) -> dict[str, Any] | None:
    return read_settings(path, "model") if (path := model_file(source, name)) else None


def template_in(path: Path, key: str) -> Any:
    """A Jinja file, or a JSON file that holds one under `chat_template`."""
    if path.suffix.lower() != ".json":
        return path.read_text(encoding="utf-8-sig")
    template = read_settings(path, key).get("chat_template")
    if isinstance(template, list):
        return {one["name"]: one["template"] for one in template}
    if not isinstance(template, str):
        raise Refused(f"{key}: {path} has no `chat_template`.")
    return template


def declared_stops(folders: list[str], vocabulary: int) -> tuple[list[int], list[str]]:
    """The ids and the strings at which transformers ends an answer."""
    ids, strings = list[int](), list[str]()
    for folder in folders:
        name = "generation_config.json"
        if (settings := model_settings(folder, name)) is None:
            settings = model_settings(folder, name := "config.json") or {}
            settings = (settings.get("text_config") or {}) | settings
        for key, kind, found in (("eos_token_id", int, ids), ("stop_strings", str, strings)):
            given = settings.get(key)
            listed = given if isinstance(given, list) else [] if given is None else [given]
            if not all(type(stop) is kind for stop in listed):
                raise Refused(f"model: `{key}` in {folder}/{name} cannot be used. Mend it, or remove it.")
            found += listed
    return [number for number in ids if 0 <= number < vocabulary], strings


def _saved_by_5(settings: dict[str, Any]) -> bool:
    return (
        "backend" in settings
        or settings.get("tokenizer_class") == "TokenizersBackend"
        or isinstance(settings.get("extra_special_tokens"), list)
    )


def _as_published(source: str, published: Path, settings: dict[str, Any]) -> Any:
    options = {"model_input_names": MODEL_INPUTS, **_special_tokens(settings)}
    if not settings.get("eos_token"):
        # An old folder leaves its special tokens to the defaults of its model's class.
        named = AutoTokenizer.from_pretrained(source, trust_remote_code=False).special_tokens_map
        options |= {name: token for name, token in named.items() if isinstance(token, str)}
    with _quiet():
        if own_class := tokenizer_class_from_name(str(settings.get("tokenizer_class")).removesuffix("Fast") + "Fast"):
            options["padding_side"] = settings.get("padding_side", own_class.padding_side)
        tokenizer = PreTrainedTokenizerFast.from_pretrained(source, **options)
    # Even this class overwrites `add_prefix_space`.
    steps = read_json(published) | {"model": {"type": "BPE", "vocab": {}, "merges": []}, "added_tokens": []}
    tokenizer.backend_tokenizer.pre_tokenizer = Tokenizer.from_str(json.dumps(steps)).pre_tokenizer
    return tokenizer


@contextmanager
def _quiet() -> Iterator[None]:
    """transformers warns that the class is not the one that the folder names."""
    level = transformers.logging.get_verbosity()
    transformers.logging.set_verbosity_error()
    try:
        yield
    finally:
        transformers.logging.set_verbosity(level)


def _special_tokens(settings: dict[str, Any]) -> dict[str, Any]:
    """In 4.57's spelling, which 5 reads too: the tokens that have names, and a list of those that have none."""
    extra = settings.get("extra_special_tokens") or {}
    named = (settings.get("model_specific_special_tokens") or {}) | (extra if isinstance(extra, dict) else {})
    listed = extra if isinstance(extra, list) else settings.get("additional_special_tokens") or []
    return {"extra_special_tokens": named} | ({"additional_special_tokens": listed} if listed else {})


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
