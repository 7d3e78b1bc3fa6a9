"""A classifier that the engine cannot run, such as DeBERTa: plain transformers, on the first rank's CPU."""

import functools
import math
from pathlib import Path
from typing import Any

import torch
from transformers import AutoModelForSequenceClassification, AutoTokenizer

from neuron_po.distributed.ranks import Ranks
from neuron_po.errors import Refused, first_line
from neuron_po.files import digest_files, digest_json
from neuron_po.model.describe.config import stored_settings
from neuron_po.model.weights.files import Checkpoint
from neuron_po.rewards.base import Record, RewardFailed, Scores, as_completion

# Attention's memory grows with the square of the length, and relative positions set no limit of their own.
MAX_TOKENS = 8192


class HostClassifier:
    is_function = False

    def __init__(self, source: str, ranks: Ranks) -> None:
        self.source, self.ranks, self.name = source, ranks, Path(source).name
        identity = None
        if ranks.is_main:
            # This also refuses a model that has only pickled weights.
            identity = digest_json([digest_files(Checkpoint(source).files), stored_settings(source)])
            self.tokenizer, self.model = _load(source)
        self.identity = ranks.share(identity)

    def score(self, records: list[Record], where: list[str], state: dict[str, Any]) -> Scores:
        values = None
        if self.ranks.is_main:
            values = [[self._score(record["prompt"], answer) for answer in record["responses"]] for record in records]
        scores = Scores(self.ranks.share(values))
        for place, rewards in zip(where, scores.values, strict=True):
            if not all(reward is None or math.isfinite(reward) for reward in rewards):
                raise RewardFailed(f"The reward model {self.source} gave {place} a reward that is not finite.")
        return scores

    @torch.inference_mode()
    def _score(self, prompt: Any, answer: Any) -> float | None:
        """One answer at a time: a CPU gains little from a batch, and nothing is padded."""
        inputs = self._encode(prompt, answer)
        if inputs["input_ids"].shape[1] > self._max_tokens:
            return None
        return self.model(**inputs).logits.item()

    def _encode(self, prompt: Any, answer: Any) -> Any:
        if self.tokenizer.chat_template:
            turns = [{"role": "user", "content": prompt}] if isinstance(prompt, str) else prompt
            text = self.tokenizer.apply_chat_template([*turns, *as_completion(turns, answer)], tokenize=False)
            return self.tokenizer(text, add_special_tokens=False, return_tensors="pt", verbose=False)
        # A cross-encoder is trained on a pair of texts. In lists, since an empty second text would count as none.
        return self.tokenizer([_as_text(prompt)], [_as_text(answer)], return_tensors="pt", verbose=False)

    @functools.cached_property
    def _max_tokens(self) -> int:
        config = self.model.config
        limits = [MAX_TOKENS, self.tokenizer.model_max_length]
        if getattr(config, "position_biased_input", True) and hasattr(config, "max_position_embeddings"):
            # RoBERTa's positions start after its padding id.
            table = getattr(getattr(self.model.base_model, "embeddings", None), "position_embeddings", None)
            padding = getattr(table, "padding_idx", None)
            limits.append(config.max_position_embeddings - (0 if padding is None else padding + 1))
        return min(limits)


def _load(source: str) -> tuple[Any, Any]:
    try:
        # The model's own class, which knows whether it takes segment ids.
        tokenizer = AutoTokenizer.from_pretrained(source, trust_remote_code=False)
        model, found = AutoModelForSequenceClassification.from_pretrained(
            source, dtype=torch.float32, use_safetensors=True, trust_remote_code=False, output_loading_info=True
        )
    except Exception as error:  # transformers raises all kinds
        raise Refused(f"reward: {source} cannot be loaded as a classifier: {first_line(error)}") from None
    if found["missing_keys"]:
        raise Refused(f"reward: {source} has no trained {min(found['missing_keys'])}, so its rewards would be random.")
    return tokenizer, model.eval()


def _as_text(value: Any) -> str:
    """A conversation is its turns' texts, with an empty line between."""
    if isinstance(value, list):
        return "\n\n".join(map(_as_text, value))
    return _as_text(value.get("content") or value.get("text") or "") if isinstance(value, dict) else value
