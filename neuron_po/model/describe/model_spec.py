"""All that is known of a model and its adapter without reading weights."""

import copy
from collections.abc import Sequence
from functools import cached_property
from pathlib import Path
from typing import Any, Protocol

import torch
from peft import LoraConfig
from torch import nn
from transformers import AutoModelForSequenceClassification

from neuron_po.errors import Refused, first_line
from neuron_po.model.describe import families, hf_model, lora
from neuron_po.model.describe.hf_model import skeleton
from neuron_po.model.describe.mixtures import balancing_coefficient
from neuron_po.model.describe.packing_mode import PackingMode
from neuron_po.model.describe.peft_files import LAYOUT_KEYS, adapter_tokens, stored_config
from neuron_po.model.describe.quantization import choose

REWARD_HEAD = "base_model.model.score.weight"


class Tokens(Protocol):
    @property
    def tokenizer(self) -> Any: ...
    @property
    def trained(self) -> Sequence[int]:
        """Ids whose embedding rows are to train."""

    @property
    def added(self) -> Sequence[int]:
        """Ids that the model's own tokenizer lacks."""


def rows_name(module: str) -> str:
    return f"base_model.model.{module}.token_adapter.trainable_tokens_delta"


class ModelSpec:
    def __init__(
        self,
        source: str,
        config: Any,
        adapter: Path | None,
        settings: lora.LoraSettings | None,
        renderer: Tokens | None,
        reward: bool,
        quantization: str | None = None,
    ) -> None:
        """With neither `adapter` nor `settings`, the model has no LoRA."""
        self.source, self.adapter, self.reward = source, adapter, reward
        self.stock_config = copy.deepcopy(config)
        self.config = families.text_config(self.stock_config)
        """The text tower's, where the model wraps one."""
        if hf_model.auto_class(config) is None or not hasattr(self.config, "vocab_size"):
            raise self.refusal("transformers has no language model of this type")
        stored = stored_config(adapter, reward) if adapter else {}
        self.stored_vocabulary: int = self.config.vocab_size
        adapters_own = adapter_tokens(adapter, self.stored_vocabulary) if adapter else []
        self.tokens = sorted({*(renderer.trained if renderer else ()), *adapters_own})
        """Ids whose embedding rows train."""
        self.new_tokens = renderer.added if renderer else ()
        if renderer and self.tokens and self.tokens[-1] >= self.stored_vocabulary:
            self.config.vocab_size = max(len(renderer.tokenizer), self.tokens[-1] + 1)
        try:
            model = self.stock()
        except Exception as error:  # each model checks its configuration in its own way
            raise self.refusal(f"transformers cannot build it ({first_line(error)})") from None
        self._describe(model)
        self.quantization = choose(model, config, quantization)
        if reward:
            self._require_classifier()
        if self.tokens and config.is_encoder_decoder:
            raise Refused("lora.trainable_tokens: an encoder-decoder's token rows cannot train. Set it to [].")
        self.dropout = settings.dropout if settings else 0.0
        self.lora: LoraConfig | None = None
        self.targets: list[lora.LoraTarget] = []
        if adapter:
            layout = {key: stored[key] for key in LAYOUT_KEYS if key in stored}
            self.lora = LoraConfig(**layout, lora_dropout=self.dropout)
        elif settings:
            self.lora = lora.new_config(model, settings)
        if self.lora:
            self.targets = lora.inject(model, self.lora, "adapter" if adapter else "lora.target_modules")

    def stock(self, attention: str = "eager", dtype: torch.dtype = torch.float32) -> Any:
        """The whole stock model, with no adapter and no weights."""
        return skeleton(self.stock_config, attention, dtype)

    def refusal(self, reason: str) -> Refused:
        return Refused(f"model: {self.source} ({self.stock_config.model_type}) is not supported: {reason}.")

    def _describe(self, model: Any) -> None:
        table, head = model.get_input_embeddings(), model.get_output_embeddings()
        if not isinstance(table, nn.Embedding) or not isinstance(head, nn.Linear):
            raise self.refusal("it does not have one token embedding and one linear head")
        names = {module: name for name, module in model.named_modules()}
        self.prefix: str = model.base_model_prefix
        self.embedding, self.head, self.tower = names[table], names[head], hf_model.text_tower(model)
        self.width: int = table.embedding_dim
        self._has_attention_interface = bool(model.get_submodule(self.tower)._supports_attention_backend)
        state = {
            name: tensor
            for name, tensor in model.state_dict(keep_vars=True).items()
            if hf_model.is_within(name, self.tower) or hf_model.is_within(name, self.head)
        }
        self.parameters = {name: tuple(value.shape) for name, value in state.items() if value.is_meta}
        """The shape of every weight that text passes through."""
        self.buffers = [name for name, value in state.items() if not value.is_meta]
        """Tensors that have a default, which a checkpoint may replace."""
        self.ties = _ties({name: state[name] for name in self.parameters}, f"{self.embedding}.weight")
        """For a parameter that is another under a second name, the other."""
        if not getattr(self.config, "scale_decoder_outputs", True):
            # T5 v1.1 has a head of its own, although transformers 5 calls it tied.
            self.ties.pop(f"{self.head}.weight", None)
        self.tied = f"{self.head}.weight" in self.ties
        self.router_aux_loss_coef = balancing_coefficient(model)
        """The model's own weight for its load balancing loss; None if it has no such loss."""

    def _require_classifier(self) -> None:
        """A reward model is exported as transformers' classifier, so that must be the trunk and one row."""
        if type(self.stock_config) in AutoModelForSequenceClassification._model_mapping:
            score = getattr(skeleton(self.stock_config, auto=AutoModelForSequenceClassification), "score", None)
            if isinstance(score, nn.Linear) and score.bias is None and score.in_features == self.width:
                return
        kind = self.stock_config.model_type
        raise Refused(f"type: transformers has no {kind} classifier with a linear head to export a reward model as.")

    @cached_property
    def packing_mode(self) -> PackingMode:
        # The probe runs a small copy, which has a spec of its own.
        from neuron_po.model.probe.probe import packing_mode_of

        return packing_mode_of(self)

    @property
    def takes_forest(self) -> bool:
        """Whether attention.py's attention takes the place of the model's own."""
        return self._has_attention_interface and self.packing_mode.rows == "trees"

    @property
    def shardable(self) -> bool:
        return self.packing_mode.shards

    @property
    def longest_sequence(self) -> int | None:
        return families.longest_sequence(self.config)

    @property
    def auto_class(self) -> Any:
        """The class that loads an export."""
        return AutoModelForSequenceClassification if self.reward else hf_model.auto_class(self.stock_config)

    @property
    def task_type(self) -> str:
        """PEFT's name for what the adapter is for."""
        if self.reward:
            return "SEQ_CLS"
        return "SEQ_2_SEQ_LM" if self.stock_config.is_encoder_decoder else "CAUSAL_LM"

    @property
    def tables(self) -> list[str]:
        """The embedding, and the head where that is a matrix of its own."""
        return [self.embedding] if self.tied or self.reward else [self.embedding, self.head]

    def holds(self, parameter: str) -> bool:
        """False where another parameter or a reward head takes its place."""
        return parameter not in self.ties and not (self.reward and hf_model.is_within(parameter, self.head))

    def stored_shapes(self) -> dict[str, list[int]]:
        """What the checkpoint must hold."""
        shapes = {name: list(shape) for name, shape in self.parameters.items() if self.holds(name)}
        for name, shape in shapes.items():
            if name.rpartition(".")[0] in (self.embedding, self.head):
                shape[0] -= self.config.vocab_size - self.stored_vocabulary
        return shapes

    def trainable(self) -> dict[str, tuple[int, int]]:
        """The shape of every trained tensor, under PEFT's name for it, in the order of the flat buffer."""
        shapes: dict[str, tuple[int, int]] = {}
        for target in self.targets:
            shapes |= {target.a: (target.rank, target.inputs), target.b: (target.outputs, target.rank)}
        if self.tokens:
            shapes |= {rows_name(table): (len(self.tokens), self.width) for table in self.tables}
        return shapes | ({REWARD_HEAD: (1, self.width)} if self.reward else {})

    @property
    def trainable_count(self) -> int:
        return sum(rows * columns for rows, columns in self.trainable().values())

    def public_config(self) -> dict[str, Any]:
        """The text tower's configuration, without anything that names the model or the machine."""
        known = set(type(self.config)().to_dict()) | {"head_dim", "sliding_window"}
        names = {"transformers_version", "architectures", "dtype", "torch_dtype", "id2label", "label2id"}
        config = self.config.to_diff_dict()
        public = {key: config[key] for key in known - names if key in config and not key.startswith("_")}
        if quantized := self.quantization:
            public["quantization"] = quantized.record()
        return public | ({"wrapper": self.stock_config.model_type} if self.tower else {})


def _ties(parameters: dict[str, torch.Tensor], embedding: str) -> dict[str, str]:
    """Of a tensor's names, the embedding's is the main one, or else the first."""
    main = {parameters[embedding]: embedding}
    for name, tensor in parameters.items():
        main.setdefault(tensor, name)
    return {name: main[tensor] for name, tensor in parameters.items() if main[tensor] != name}
