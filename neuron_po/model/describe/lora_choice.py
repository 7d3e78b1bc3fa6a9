"""Which layers a job's `lora` section chooses."""

import re
from collections.abc import Sequence
from typing import Any, Protocol

from neuron_po import console
from neuron_po.errors import Refused
from neuron_po.model.describe import families
from neuron_po.model.describe.lora import (
    LoraSize,
    LoraTarget,
    expert_target,
    layer_target,
    linear_layers,
    stack_targets,
)
from neuron_po.model.describe.mixtures import (
    DOWN,
    GATE,
    GATE_UP,
    PROJECTIONS,
    UP,
    ExpertLayer,
    expert_layers,
    routers,
    with_mixture_named,
)

# Each stands for all linear layers. They differ in the routed experts, as the trainers that use them do.
_AUTO, _ALL_LINEAR, _LINEAR_NAMES = _SHORTHANDS = "auto", "all-linear", "linear-names"
_TABLE_NAMES = {"embedding": "embed_tokens", "head": "lm_head"}
_REGEX_SIGNS = re.compile(r"[\\|*+?(\[^$]")


class LoraSettings(Protocol):
    @property
    def rank(self) -> int: ...
    @property
    def alpha(self) -> float: ...
    @property
    def dropout(self) -> float: ...
    @property
    def target_modules(self) -> str | Sequence[str]: ...
    @property
    def expert_rank(self) -> int | str: ...


class _Asked:
    """`lora.target_modules`: each entry is the end of a layer's name or, as in PEFT, a pattern for the whole of it."""

    def __init__(self, targets: str | Sequence[str]) -> None:
        if isinstance(targets, str):
            targets = [targets] if _REGEX_SIGNS.search(targets) else [name.strip() for name in targets.split(",")]
        self.shorthands = set(targets) & set(_SHORTHANDS)
        self.patterns = {entry: self._pattern(entry) for entry in targets if entry not in _SHORTHANDS}
        self.unmatched = list(self.patterns)

    @staticmethod
    def _pattern(entry: str) -> re.Pattern[str]:
        try:
            return re.compile(entry if _REGEX_SIGNS.search(entry) else rf"(.*\.)?{re.escape(entry)}")
        except re.error as error:
            raise Refused(f"lora.target_modules: {entry!r} is not a regular expression ({error}).") from None

    def names(self, *spellings: str) -> bool:
        """Whether an entry names the layer that has these spellings."""
        found = [entry for entry, pattern in self.patterns.items() if any(map(pattern.fullmatch, spellings))]
        self.unmatched = [entry for entry in self.unmatched if entry not in found]
        return bool(found)


def new_targets(model: Any, settings: LoraSettings, has_head: bool) -> list[LoraTarget]:
    """Linear layers come first, so that their start values do not depend on what else is chosen."""
    asked, size = _Asked(settings.target_modules), LoraSize(settings.rank, settings.alpha)
    layers = linear_layers(model)
    targets = [layer_target(model, name, size) for name in layers if asked.names(name) or asked.shorthands]
    targets += _tables(model, asked, size, has_head)
    targets += _new_expert_targets(model, asked, settings, {name.rpartition(".")[2] for name in layers})
    if asked.unmatched:
        raise Refused(f"lora.target_modules: {_why_unmatched(model, asked.unmatched[0], settings, layers)}")
    return targets


def named_tables(model: Any, settings: LoraSettings, size: LoraSize, has_head: bool) -> list[LoraTarget]:
    """The embedding and the head, where the job names them."""
    return _tables(model, _Asked(settings.target_modules), size, has_head)


def _tables(model: Any, asked: _Asked, size: LoraSize, has_head: bool) -> list[LoraTarget]:
    tables = model.get_input_embeddings(), model.get_output_embeddings()
    targets = [layer_target(model, name, size) for name, module in model.named_modules() if module in tables]
    named = [target for target in targets if asked.names(target.module, _TABLE_NAMES[target.kind])]
    if not has_head and any(target.kind == "head" for target in named):
        raise Refused("lora.target_modules: a reward model has no language head, and its own head trains whole.")
    return named


def _new_expert_targets(model: Any, asked: _Asked, settings: LoraSettings, linear_names: set[str]) -> list[LoraTarget]:
    config, rank = families.text_config(model.config), settings.expert_rank
    if rank == 0:
        return []
    if isinstance(rank, str):
        rank = max(settings.rank // families.experts_per_token(config), 1)
    # With the scaling of all other layers, since vLLM has one for a whole adapter.
    size = LoraSize(rank, settings.alpha * rank / settings.rank)
    layers, names, targets = expert_layers(model), families.family_of(config).expert_names, []
    for layer in layers.values():
        chosen = _chosen_projections(layer, asked, linear_names)
        if names:
            # One LoRA for each expert and projection is the form that both versions of transformers load.
            experts = with_mixture_named(layer.module, names.mixture)
            spelled = {GATE: names.gate, UP: names.up, DOWN: names.down}
            targets += [expert_target(layer, one, size, f"{experts}.{{}}.{spelled[one]}") for one in chosen]
        else:
            stacks = [stack for stack, part in zip(layer.stacks, (UP, DOWN), strict=True) if part in chosen]
            targets += stack_targets(layer, dict.fromkeys(stacks, size))
    if _AUTO in asked.shorthands and families.expert_count(config) and not layers:
        console.warn(f"lora: {_unknown_layout(config)}, so they stay frozen. Set lora.expert_rank=0 to say so.")
    elif settings.expert_rank not in ("auto", 0, settings.rank) and not targets and asked.shorthands <= {_AUTO}:
        console.warn("lora.expert_rank is not used: no routed expert is among lora.target_modules.")
    return targets


def _chosen_projections(layer: ExpertLayer, asked: _Asked, linear_names: set[str]) -> list[str]:
    modules = [layer.module, *(with_mixture_named(layer.module, name) for name in ("mlp", "block_sparse_moe"))]
    # PEFT's all-linear takes the experts that were linear layers in transformers 4.
    takes_all = _AUTO in asked.shorthands or (_ALL_LINEAR in asked.shorthands and not layer.inputs_first)
    chosen = []
    for projection in (GATE, UP, DOWN) if layer.has_gate else (UP, DOWN):
        holders = (projection,) if projection == DOWN else (projection, GATE_UP)
        leaves = [spelling for spelling, meant in PROJECTIONS.items() if meant in holders]
        spellings = [f"{module}.{number}{leaf}" for module in modules for number in ("", "0.") for leaf in leaves]
        shares_a_name = _LINEAR_NAMES in asked.shorthands and not linear_names.isdisjoint(leaves)
        if asked.names(*modules, *spellings) or takes_all or shares_a_name:
            chosen.append(projection)
    if layer.has_gate and (GATE in chosen) != (UP in chosen):
        raise Refused(
            "lora.target_modules: PEFT adapts routed experts' gate and up projections only together. "
            "Name both, or leave the experts frozen with lora.expert_rank=0."
        )
    return chosen


def _unknown_layout(config: Any) -> str:
    return f"this version of transformers holds the routed experts of {config.model_type} in a form that takes no LoRA"


def _why_unmatched(model: Any, entry: str, settings: LoraSettings, layers: list[str]) -> str:
    config, has_layout = families.text_config(model.config), bool(expert_layers(model))
    if _Asked([entry]).names(*routers(model), *(f"{router}.weight" for router in routers(model))):
        return f"{entry!r} is a router, and routers stay frozen. Leave it out."
    known = sorted({name.rpartition(".")[2] for name in layers}) + list(_TABLE_NAMES.values())
    if has_layout and settings.expert_rank != 0:
        known.append("experts")
    found = f"the model has no layer {entry!r} to adapt; it has {', '.join(known)}."
    if not families.expert_count(config) or "experts" in known:
        return found
    return f"{found} Routed experts stay frozen: {'lora.expert_rank is 0' if has_layout else _unknown_layout(config)}."
