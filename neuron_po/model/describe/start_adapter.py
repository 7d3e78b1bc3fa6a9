"""What a stored adapter holds, from its configuration and its tensors' names and shapes, in the model's own terms."""

import re
from collections import defaultdict
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import torch
from torch import nn
from transformers.pytorch_utils import Conv1D

from neuron_po.errors import Refused
from neuron_po.model.describe import lora
from neuron_po.model.describe.lora import LoraSize, LoraTarget
from neuron_po.model.describe.mixtures import (
    GATE_UP,
    PROJECTIONS,
    ExpertLayer,
    expert_layers,
    routed_parts,
    routers,
    with_mixture_named,
)
from neuron_po.model.describe.peft_files import (
    ADAPTER_CONFIG,
    HEAD_MODULES,
    PREFIX,
    RESUME_PREFIX,
    opened_tensors,
    stored_config,
)

_LORA = re.compile(r"(?P<module>.+)\.(lora_(?P<factor>[AB])\.weight|lora_embedding_(?P<table_factor>[AB]))")
_OF_EXPERTS = re.compile(r"(?P<experts>.+\.experts)(\.base_layer|\.\d+\.(?P<projection>\w+))?")
_ROWS = ".token_adapter.trainable_tokens_delta"
_PEFTS_WRAPPERS = re.compile(r"\.(token_adapter|base_layer|modules_to_save)(?=\.)")
# Parts of a name that depend on the class, or on the version of transformers, that the model was loaded with.
_PREFIXES = {"base_model", "model", "language_model", "text_model", "vision_model", "_orig_mod", "module"}
_RENAMED = {"block_sparse_moe": "mlp", "embed_out": "lm_head"}


class _Modules:
    """Finds a model's module by any of the names that an adapter may know it under."""

    def __init__(self, model: Any) -> None:
        self.names, self.prefixes = dict(model.named_modules()), {*_PREFIXES, model.base_model_prefix}
        self.by_core: dict[tuple[str, ...], list[str]] = defaultdict(list)
        for name in self.names:
            self.by_core[self._core(name)].append(name)

    def _core(self, name: str) -> tuple[str, ...]:
        return tuple(_RENAMED.get(part, part) for part in name.split(".") if part not in self.prefixes)

    def find(self, name: str) -> str | None:
        alike = [name] if name in self.names else self.by_core.get(self._core(name), [])
        return alike[0] if len(alike) == 1 else None


class StartAdapter:
    def __init__(self, folder: Path, model: Any, source: str, reward: bool) -> None:
        self.folder, self.config = folder, stored_config(folder)
        self.size = self._size_of("")
        self.targets: list[LoraTarget] = []
        self.router_targets: list[LoraTarget] = []
        """Routers stay frozen, with these LoRAs added to their weights."""
        self.keys: dict[str, str] = {}
        """From the name that a LoRA's tensor is written under, to its name in this file."""
        self.whole: dict[str, str] = {}
        """From each parameter that the adapter replaces, to its name in this file."""
        self.saved_modules: list[str] = []
        """Modules that PEFT copies before it replaces their parameters, which unties them."""
        self.rows: dict[str, tuple[str, list[int]]] = {}
        """For a table with trained rows: their name in this file, and their tokens."""
        self.vocabulary: int | None = None
        """The rows of its embedding or head, if it has either."""
        self.reward_head: str | None = None
        """Its name in this file."""
        self._swaps_factors = False
        """PEFT before 0.19.1 took some stacks' inputs for their outputs, so that its A is B transposed."""
        with opened_tensors(folder) as file:
            self._shapes = {key: tuple(file.get_slice(key).get_shape()) for key in file.keys()}  # noqa: SIM118
        self._source, self._reward = source, reward
        self._read(model)

    def _read(self, model: Any) -> None:
        modules = _Modules(model)
        tables = [name for name, module in modules.names.items() if module is model.get_input_embeddings()]
        tables += [name for name, module in modules.names.items() if module is model.get_output_embeddings()]
        loras: dict[str, dict[str, str]] = defaultdict(dict)
        for key in self._shapes:
            # Beside its copy of a resized table, PEFT saves the original, which no longer runs.
            if key.startswith(RESUME_PREFIX) or ".original_module." in key:
                continue
            if match := _LORA.fullmatch(key.removeprefix(PREFIX)):
                loras[match["module"]][match["factor"] or match["table_factor"]] = key
            else:
                self._read_whole(key, modules, tables)
        self._read_loras(model, modules, loras, tables)
        if missing := self._first_missing(model, tables):
            raise self._refusal(f"it lacks {missing}, which its {ADAPTER_CONFIG} names")
        if len(self.whole.keys() & {f"{table}.weight" for table in tables}) == 2 and self._tables_differ(tables):
            self._untie(model, tables)

    def _first_missing(self, model: Any, tables: list[str]) -> str | None:
        """A trainer that saves from sharded weights can leave tensors out."""
        in_use = tables[:1] if self._reward else tables
        adapted = {target.module for target in self.targets}
        for name in (*lora.linear_layers(model), *in_use):
            is_named = self._lists_module(name) and (
                name not in tables or self.config["target_modules"] != "all-linear"
            )
            if is_named and name not in adapted:
                return f"a LoRA on {name}"
        with_experts = {target.module.rpartition(".")[0] for target in self.targets if target.experts}
        for name, layer in expert_layers(model).items():
            if name not in with_experts and any(self._lists_parameter(f"{name}.{stack}") for stack in layer.stacks):
                return f"a LoRA on {name}"
        for name in in_use:
            is_named = any(name.endswith(saved) for saved in self.config.get("modules_to_save") or ())
            if is_named and f"{name}.weight" not in self.whole:
                return f"the whole {name}"
        return "the trained token rows" if self.config.get("trainable_token_indices") and not self.rows else None

    def _refusal(self, reason: str) -> Refused:
        return Refused(f"adapter: {self.folder} does not fit {self._source}: {reason}.")

    def _read_whole(self, key: str, modules: _Modules, tables: list[str]) -> None:
        name = key.removeprefix(PREFIX)
        stored_module, _, attribute = _PEFTS_WRAPPERS.sub("", name).rpartition(".")
        module = modules.find(stored_module)
        if module is None and stored_module.rpartition(".")[2] in HEAD_MODULES:
            return self._read_reward_head(key)
        if self._reward and module == tables[1]:
            return None
        if name.endswith(_ROWS) and module in tables:
            self.rows[module] = key, self._tokens_of(stored_module, key)
            return None
        own = getattr(modules.names[module], attribute, None) if module else None
        shape = self._shapes[key]
        if not isinstance(own, torch.Tensor) or module is None:
            raise self._refusal(f"the model has no place for its tensor {key}")
        if module in tables and shape[1:] == own.shape[1:]:
            self.vocabulary = shape[0]
        elif shape != own.shape:
            raise self._refusal(f"its tensor {key} is {list(shape)}, and the model's is {list(own.shape)}")
        self.whole[f"{module}.{attribute}"] = key
        is_listed = any(f".{name}".count(f".{saved}.") for saved in self.config.get("modules_to_save") or ())
        if is_listed and module not in self.saved_modules:
            self.saved_modules.append(module)
        return None

    def _read_reward_head(self, key: str) -> None:
        if not self._reward:
            raise Refused(f"adapter: {self.folder} holds a classifier's head ({key}), so it needs `type: reward`.")
        if not key.endswith(".score.weight"):
            raise self._refusal(f"a reward model's head is one score.weight, and it holds {key}")
        if (labels := self._shapes[key][0]) != 1:
            raise Refused(f"adapter: {self.folder} is a classifier of {labels} labels, and a reward model has one.")
        self.reward_head = key

    def _tokens_of(self, table: str, key: str) -> list[int]:
        listed = self.config.get("trainable_token_indices") or []
        if isinstance(listed, dict):
            # A tied head holds the embedding's rows again, and is not listed.
            groups = [ids for name, ids in listed.items() if table.endswith(name)] or list(listed.values())
            listed = groups[0]
        if len(listed) != self._shapes[key][0]:
            raise self._refusal(f"{key} does not have a row for each of its trainable_token_indices")
        return list(listed)

    def _tables_differ(self, tables: list[str]) -> bool:
        with opened_tensors(self.folder) as file:
            return not torch.equal(*(file.get_tensor(self.whole[f"{table}.weight"]) for table in tables))

    def _untie(self, model: Any, tables: list[str]) -> None:
        if model.get_input_embeddings().weight is model.get_output_embeddings().weight:
            self.saved_modules += [table for table in tables if table not in self.saved_modules]

    def _size_of(self, name: str) -> LoraSize:
        """As PEFT reads `rank_pattern` and `alpha_pattern`: the first pattern that the name ends in."""

        def value(key: str, patterns: str) -> Any:
            listed = (self.config.get(patterns) or {}).items()
            found = (value for pattern, value in listed if name and re.fullmatch(rf"(.*\.)?({pattern})", name))
            return next(found, self.config.get(key, 8))

        rslora = bool(self.config.get("use_rslora"))
        try:
            size = LoraSize(value("r", "rank_pattern"), value("lora_alpha", "alpha_pattern"), rslora)
            float(size.scaling)
        except (re.error, AttributeError, TypeError, ValueError, ZeroDivisionError):
            raise Refused(f"adapter: {self.folder / ADAPTER_CONFIG} gives no usable r and lora_alpha.") from None
        return size

    def _lists_module(self, name: str) -> bool:
        # Imported late: it takes seconds, and only a start adapter needs it.
        from peft.tuners.tuners_utils import check_target_module_exists

        keys = ("target_modules", "exclude_modules", "layers_to_transform", "layers_pattern", "modules_to_save")
        config = SimpleNamespace(**{key: self.config.get(key) for key in keys}, target_parameters=())
        return config.target_modules == "all-linear" or bool(check_target_module_exists(config, name))

    def _lists_parameter(self, name: str) -> bool:
        return any(f".{name}".endswith(f".{listed}") for listed in self.config.get("target_parameters") or ())

    def _read_loras(self, model: Any, modules: _Modules, loras: dict[str, dict[str, str]], tables: list[str]) -> None:
        layers, all_routers = expert_layers(model), routers(model)
        routed = tuple(f"{name}." for name in routed_parts(model))
        of_experts: dict[str, dict[str, dict[str, str]]] = defaultdict(dict)
        found: dict[str, LoraTarget] = {}
        for stored, factors in loras.items():
            key, match = next(iter(factors.values())), _OF_EXPERTS.fullmatch(stored)
            module = modules.find(match["experts"] if match else stored)
            if match and module in layers:
                of_experts[module][stored] = factors
            elif module is None:
                raise self._refusal(f"the model has no place for its tensor {key}")
            elif module in all_routers and hasattr(modules.names[module], "weight"):
                self.router_targets.append(self._router_target(module, modules.names[module], stored, factors))
            elif f"{module}.".startswith(routed):
                raise self._refusal(f"this version of transformers holds {module} in a form that takes no LoRA")
            elif module not in tables and not isinstance(modules.names[module], nn.Linear | Conv1D):
                raise self._refusal(f"it has a LoRA on {module}, which is no linear layer")
            elif not (self._reward and module == tables[1]):
                found[module] = self._layer_target(model, module, stored, factors)
        self.targets = [found[name] for name in modules.names if name in found]
        for name, layer in layers.items():
            by_expert = any(re.search(r"\.experts\.\d", stored) for stored in of_experts[name])
            self.targets += (self._by_expert if by_expert else self._stacked)(layer, of_experts[name])
        for target in (*self.targets, *self.router_targets):
            self._require_shapes(target)
        unused = {key for factors in of_experts.values() for pair in factors.values() for key in pair.values()}
        if unused := unused - set(self.keys.values()):
            raise self._refusal(f"the model has no place for its tensor {min(unused)}")

    def _note(self, target: LoraTarget, factors: dict[str, str], number: int = 0) -> LoraTarget:
        names = zip("AB", target.names_under(target.stored_as.format(number)), strict=True)
        self.keys |= {name: factors[factor] for factor, name in names if factor in factors}
        return target

    def _layer_target(self, model: Any, module: str, stored: str, factors: dict[str, str]) -> LoraTarget:
        target = lora.layer_target(model, module, self._size_of(stored))
        is_tied_head = target.kind == "head" and self.config.get("ensure_weight_tying")
        is_listed = (
            self._lists_module(stored) or self._lists_module(module) or self._lists_parameter(f"{stored}.weight")
        )
        if not is_listed and not is_tied_head:
            raise self._refusal(f"it holds a LoRA on {stored}, which its {ADAPTER_CONFIG} does not name")
        # The tables may have been resized.
        if target.kind == "embedding" and "A" in factors:
            self.vocabulary = self._shapes[factors["A"]][-1]
            target = replace(target, inputs=self.vocabulary)
        elif target.kind == "head" and "B" in factors:
            self.vocabulary = self._shapes[factors["B"]][0]
            target = replace(target, outputs=self.vocabulary)
        return self._note(target, factors)

    def _router_target(self, module: str, router: Any, stored: str, factors: dict[str, str]) -> LoraTarget:
        size = self._size_of(f"{stored}.weight" if self._lists_parameter(f"{stored}.weight") else stored)
        (outputs, inputs), stored_as = router.weight.shape, with_mixture_named(module, stored.split(".")[-2])
        return self._note(LoraTarget(module, "router", size, inputs, outputs, stored_as), factors)

    def _by_expert(self, layer: ExpertLayer, loras: dict[str, dict[str, str]]) -> list[LoraTarget]:
        """A LoRA for each expert and projection, as transformers 4 has them."""
        experts, targets = next(iter(loras)).rpartition(".experts")[0] + ".experts", []
        own = with_mixture_named(layer.module, experts.split(".")[-2])
        leaves = {stored.rpartition(".")[2] for stored in loras}
        for leaf, projection in PROJECTIONS.items():
            if leaf not in leaves or projection == GATE_UP or not layer.gate_comes_first:
                continue
            names = [f"{experts}.{number}.{leaf}" for number in range(layer.count)]
            if len({self._size_of(name) for name in names}) > 1 or not all(name in loras for name in names):
                raise self._refusal(f"the experts of {layer.module} do not all have a LoRA of one size on {leaf}")
            targets.append(lora.expert_target(layer, projection, self._size_of(names[0]), f"{own}.{{}}.{leaf}"))
            for number, name in enumerate(names):
                self._note(targets[-1], loras[name], number)
        return sorted(targets, key=lambda target: list(PROJECTIONS).index(target.projection))

    def _stacked(self, layer: ExpertLayer, loras: dict[str, dict[str, str]]) -> list[LoraTarget]:
        """A LoRA on each stack of experts. Only the configuration says which stack a single one is on."""
        if not loras:
            return []
        names = sorted(loras, reverse=True)
        experts = names[-1].removesuffix(".base_layer")
        stacks = [stack for stack in layer.stacks if len(names) == 2 or self._lists_parameter(f"{experts}.{stack}")]
        if len(stacks) != len(names):
            raise self._refusal(f"its target_parameters do not say what its LoRA on {experts} adapts")
        targets = lora.stack_targets(layer, {stack: self._size_of(f"{experts}.{stack}") for stack in stacks})
        for target, name in zip(targets, names, strict=True):
            self._note(target, loras[name])
        oblong = [(one, loras[name]) for one, name in zip(targets, names, strict=True) if one.inputs != one.outputs]
        if oblong and "A" in oblong[0][1]:
            self._swaps_factors = self._shapes[oblong[0][1]["A"]][-1] == oblong[0][0].outputs
        elif version := self.config.get("peft_version"):
            release = tuple(map(int, re.findall(r"\d+", str(version))[:3]))
            self._swaps_factors = release == (0, 19, 0) or (release < (0, 19, 0) and not layer.inputs_first)
        return targets

    def is_swapped(self, target: LoraTarget) -> bool:
        return self._swaps_factors and bool(target.experts) and not target.is_stored_by_expert

    def _require_shapes(self, target: LoraTarget) -> None:
        if self.is_swapped(target):
            target = replace(target, inputs=target.outputs, outputs=target.inputs)
        for name, shape in target.stored_shapes().items():
            if name not in self.keys:
                raise self._refusal(f"it lacks {name}")
            if (found := self._shapes[self.keys[name]]) != shape:
                raise self._refusal(f"its tensor {self.keys[name]} is {list(found)}, and should be {list(shape)}")
