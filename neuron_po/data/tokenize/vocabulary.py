"""What a job changes in its tokenizer: the chat template, and the tokens that it adds or names."""

import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from neuron_po.data.tokenize.tokenizer_files import template_in
from neuron_po.errors import Refused, first_line

# Each template's special tokens. The last ends a turn; Zephyr and Alpaca use the model's own EOS.
TEMPLATE_TOKENS = {
    "chatml": ["<|im_start|>", "<|im_end|>"],
    "llama_3": ["<|start_header_id|>", "<|end_header_id|>", "<|eot_id|>"],
    "zephyr": [],
    "gemma": ["<start_of_turn>", "<end_of_turn>"],
    "phi_3": ["<|system|>", "<|user|>", "<|assistant|>", "<|end|>"],
    "alpaca": [],
}


def set_special_tokens(tokenizer: Any, tokens: Mapping[Any, str]) -> None:
    opens_with_bos = "bos_token" in tokens and tokenizer("a").input_ids[0] == tokenizer.bos_token_id
    for name, token in tokens.items():
        if tokenizer.backend_tokenizer.token_to_id(token) is None:
            raise Refused(f"dataset.special_tokens.{name}: {token!r} is not in the vocabulary.")
        if name == "bos_token" and opens_with_bos and token != tokenizer.bos_token:
            raise Refused(f"dataset.special_tokens.{name}: tokenizer.json opens every text with {tokenizer.bos_token}.")
        setattr(tokenizer, name, token)


def set_template(tokenizer: Any, choice: str, adds_bos: bool) -> tuple[str | None, list[int]]:
    """Return the template's name, and those of its tokens that the model cannot have learned."""
    had_template = tokenizer.chat_template is not None
    if choice == "model" and not had_template:
        raise Refused(f"dataset.chat_template: the model has none. Use one of {', '.join(TEMPLATE_TOKENS)}.")
    if choice in ("auto", "model", "none"):
        return "model" if had_template and choice != "none" else None, []
    if choice not in TEMPLATE_TOKENS:
        try:
            tokenizer.chat_template = template_in(Path(choice), "dataset.chat_template")
        except (OSError, UnicodeDecodeError) as error:
            names = ", ".join(("auto", "model", "none", *TEMPLATE_TOKENS))
            raise Refused(f"dataset.chat_template: use {names} or a Jinja file ({first_line(error)}).") from None
        return os.path.basename(choice), []
    text = (Path(__file__).parent / "templates" / f"{choice}.jinja").read_text(encoding="utf-8")
    tokenizer.chat_template = "{{- bos_token -}}\n" * adds_bos + text
    tokens = TEMPLATE_TOKENS[choice] or [tokenizer.eos_token]
    vocabulary = tokenizer.get_vocab()
    tokenizer.add_tokens([token for token in tokens if token not in vocabulary], special_tokens=True)
    tokenizer.eos_token = tokens[-1]
    return choice, [] if had_template else tokenizer.convert_tokens_to_ids(tokens)


def token_id(tokenizer: Any, token: str | int) -> int:
    if isinstance(token, int) and token < len(tokenizer):
        return token
    if isinstance(token, str) and token not in tokenizer.get_vocab() and token in str(tokenizer.chat_template):
        tokenizer.add_tokens([token], special_tokens=True)
    if token not in (vocabulary := tokenizer.get_vocab()):
        raise Refused(f"lora.trainable_tokens: {token!r} is in neither the vocabulary nor the chat template.")
    return vocabulary[token]
