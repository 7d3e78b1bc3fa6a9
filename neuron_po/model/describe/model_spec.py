"""All that is known of a model and its adapter without reading weights."""

import copy
import math
from collections.abc import Sequence
from pathlib import Path
from typing import Any, Protocol

import torch
from torch import nn
from transformers import AutoModelForSequenceClassification

from neuron_po.errors import Refused, first_line
from neuron_po.model.describe import families, hf_model, lora
from neuron_po.model.describe.accounting import require_files_used
from neuron_po.model.describe.config_compat import TIED
from neuron_po.model.describe.hf_model import skeleton
from neuron_po.model.describe.lora import LoraSize, LoraTarget
from neuron_po.model.describe.lora_choice import LoraSettings, named_tables, new_targets
from neuron_po.model.describe.mixtures import balancing_coefficient, routed_parts
from neuron_po.model.describe.packing_mode import PackingMode
from neuron_po.model.describe.peft_config import peft_layout
from neuron_po.model.describe.peft_files import PREFIX, stored_tokens
from neuron_po.model.describe.quantization import choose
from neuron_po.model.describe.start_adapter import StartAdapter

REWARD_HEAD = f"{PREFIX}score.weight"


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
    return f"{PREFIX}{module}.token_adapter.trainable_tokens_delta"


class ModelSpec:
    packing_mode: PackingMode
    """Set by `with_packing_mode`, which may have to try a small copy of the model."""

    def __init__(
        self,
        source: str,
        config: Any,
        adapter: Path | None,
        settings: LoraSettings | None,
        renderer: Tokens | None,
        reward: bool,
        quantization: str | None = None,
        ignored: Sequence[str] = (),
    ) -> None:
        """With neither `adapter` nor `settings`, the model has no LoRA. `ignored` is the job's `ignore_files`."""
        self.source, self.adapter, self.reward, self.ignored = source, adapter, reward, ignored
        self.stock_config = copy.deepcopy(config)
        self.config = families.text_config(self.stock_config)
        """The text tower's, where the model wraps one."""
        if hf_model.auto_class(config) is None or not hasattr(self.config, "vocab_size"):
            raise self.refusal("transformers has no language model of this type")
        require_files_used(source, config, adapter, reward, ignored)
        self.stored_vocabulary: int = self.config.vocab_size
        self.dropout = settings.dropout if settings else 0.0
        model = self._described_model()
        self._start = StartAdapter(adapter, model, source, reward) if adapter else None
        self.tokens = sorted({*(renderer.trained if renderer else ()), *self._start_tokens()})
        """Ids whose embedding rows train."""
        self.new_tokens = renderer.added if renderer else ()
        if self._adjust_tables(renderer):
            model = self._described_model()
        self.quantization = choose(model, config, quantization)
        if reward:
            self._require_classifier()
        self.lora = self._start.size if self._start else settings and LoraSize(settings.rank, settings.alpha)
        """The rank and alpha of every layer that has none of its own."""
        self.targets = self._choose_targets(model, settings)
        self._require_trainable(model)
        loadable = [
            target for target in self.targets if not (self.stores_tables_whole and target in self.table_targets)
        ]
        self.peft_layout = peft_layout(model, self.lora, loadable + self.router_targets) if self.lora else {}

    @property
    def start(self) -> StartAdapter | None:
        """What `adapter` holds."""
        return self._start if self.adapter else None

    def _described_model(self) -> Any:
        try:
            model = self.stock()
        except Exception as error:  # each model checks its configuration in its own way
            raise self.refusal(f"transformers cannot build it ({first_line(error)})") from None
        self._describe(model)
        return model

    def _start_tokens(self) -> list[int]:
        """Those whose rows the start adapter trained, and those that it added to otherwise unchanged tables."""
        if not (start := self.start):
            return []
        changed = {*start.saved_modules, *(target.module for target in start.targets)}
        added = range(self.stored_vocabulary, start.vocabulary or 0)
        return [*stored_tokens(start.config), *(added if changed.isdisjoint((self.embedding, self.head)) else ())]

    def _adjust_tables(self, renderer: Tokens | None) -> bool:
        """Resize and untie them as the start adapter and new tokens need. Returns whether that changed anything."""
        vocabulary = (self.start and self.start.vocabulary) or self.stored_vocabulary
        if self.tokens and self.tokens[-1] >= min(vocabulary, self.stored_vocabulary):
            vocabulary = max(vocabulary, len(renderer.tokenizer) if renderer else 0, self.tokens[-1] + 1)
        self.config.vocab_size = vocabulary
        unties = self.tied and self.start and not {self.embedding, self.head}.isdisjoint(self.start.saved_modules)
        for config in (self.stock_config, self.config) if unties else ():
            setattr(config, TIED, False)
        return bool(unties) or vocabulary != self.stored_vocabulary

    def _choose_targets(self, model: Any, settings: LoraSettings | None) -> list[LoraTarget]:
        if not (start := self.start):
            return new_targets(model, settings, not self.reward) if settings else []
        # The tables may have grown since the adapter was made.
        targets = [
            lora.layer_target(model, target.module, target.size) if target.kind in ("embedding", "head") else target
            for target in start.targets
        ]
        named = named_tables(model, settings, start.size, not self.reward) if settings else []
        return targets + [table for table in named if all(table.module != target.module for target in targets)]

    def _require_trainable(self, model: Any) -> None:
        embedding, whole = f"{self.embedding}.weight", self.start.whole if self.start else {}
        if self.tokens and self.stock_config.is_encoder_decoder:
            raise Refused("lora.trainable_tokens: an encoder-decoder's token rows cannot train. Set it to [].")
        sharers = [name for name, main in self.ties.items() if main == embedding and name != f"{self.head}.weight"]
        if sharers and any(target.kind == "embedding" for target in self.targets):
            raise Refused(f"lora.target_modules: {self.embedding} takes no LoRA, since {sharers[0]} is the same table.")
        quantized = self.quantization.names if self.quantization else ()
        stacked = tuple(f"{name}." for name in routed_parts(model) if name.endswith(".experts"))
        for name in whole:
            if name in quantized or name.startswith(stacked) or (sharers and name in (embedding, *sharers)):
                raise Refused(f"adapter: {self.adapter} holds a whole {name}, which cannot be used. Merge it first.")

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
        self.scales_embedding = hasattr(table, "embed_scale")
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

    @property
    def table_targets(self) -> list[LoraTarget]:
        return [target for target in self.targets if target.kind in ("embedding", "head")]

    @property
    def router_targets(self) -> list[LoraTarget]:
        return self.start.router_targets if self.start else []

    @property
    def changes_frozen_weights(self) -> bool:
        """Whether the start adapter has more than LoRAs and rows that train."""
        return bool(self.start and (self.start.whole or self.start.router_targets))

    @property
    def stores_tables_whole(self) -> bool:
        """PEFT gives a table only one of these: a LoRA, trained rows, a copy of its own. A copy can hold all three."""
        copies = {self.embedding, self.head}.intersection(self.start.saved_modules if self.start else ())
        has_rows_too = self.tokens and (copies or self.table_targets)
        return bool(has_rows_too) or any(target.module in copies for target in self.table_targets)

    @property
    def merged_tables(self) -> list[str]:
        """As `tables`, for the merged model. A LoRA on either of two tied tables leaves the other as it is."""
        return [self.embedding, self.head] if self.table_targets and not self.reward else self.tables

    def trainable(self) -> dict[str, tuple[int, ...]]:
        """The shape of every trained tensor, in the order of the flat buffer."""
        shapes = {name: shape for target in self.targets for name, shape in target.shapes().items()}
        if self.tokens:
            shapes |= {rows_name(table): (len(self.tokens), self.width) for table in self.tables}
        return shapes | ({REWARD_HEAD: (1, self.width)} if self.reward else {})

    @property
    def trainable_count(self) -> int:
        return sum(map(math.prod, self.trainable().values()))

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
