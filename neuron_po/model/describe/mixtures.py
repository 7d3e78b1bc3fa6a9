"""Where a mixture of experts has its routers and its routed experts."""

import sys
from dataclasses import dataclass
from typing import Any

from torch import nn

from neuron_po.model.describe.families import FAMILIES, MIXTRAL_EXPERTS, expert_count, family_of, text_config

GATE, UP, GATE_UP, DOWN = "gate_proj", "up_proj", "gate_up_proj", "down_proj"
PROJECTIONS = {name: name for name in (GATE, UP, GATE_UP, DOWN)} | dict(
    zip(MIXTRAL_EXPERTS[1:], (GATE, UP, DOWN), strict=True)
)
"""From each spelling of an expert's projection to the one that is used here."""


def routers(model: Any) -> list[str]:
    if not expert_count(text_config(model.config)):
        return []
    return [
        f"{name}.{child}"
        for name, module in model.named_modules()
        for child, _ in module.named_children()
        if child == "router" or (child == "gate" and hasattr(module, "experts"))
    ]


def routed_parts(model: Any) -> list[str]:
    """The names of the routers and of the modules that hold routed experts."""
    return routers(model) + [name for name, _ in model.named_modules() if name.endswith(".experts")]


def balancing_coefficient(model: Any) -> float | None:
    """The weight that a model gives transformers' load balancing loss; None if it has no such loss."""
    config, source = text_config(model.config), sys.modules[type(model).__module__]
    if routers(model) and hasattr(source, "load_balancing_loss_func") and not config.is_encoder_decoder:
        return getattr(config, "router_aux_loss_coef", 0.0) if hasattr(config, "output_router_logits") else None
    return None


def known_layouts(model: Any) -> list[str]:
    """The experts that can run in blocks. Others keep transformers' loop, whose shapes follow the routing."""
    tested = text_config(model.config).model_type in FAMILIES
    return [
        name
        for name, module in model.named_modules()
        if name.endswith(".experts") and (tested or hasattr(module, "is_transposed"))
        if not getattr(module, "has_post_expert_norm", False)
    ]


@dataclass(frozen=True)
class ExpertLayer:
    """One layer's routed experts, of a known layout."""

    module: str
    module_in_5: str
    """Its name in transformers 5, which renamed Mixtral's."""
    count: int
    width: int
    inner_width: int
    has_gate: bool
    inputs_first: bool
    """An expert's matrices are stored [in, out]."""
    gate_comes_first: bool
    """The gate's outputs all lie before the up projection's. Otherwise they alternate."""

    @property
    def stacks(self) -> tuple[str, str]:
        """The two parameters that hold all experts' matrices in transformers 5."""
        return GATE_UP if self.has_gate else UP, DOWN

    def sizes(self, projection: str) -> tuple[int, int]:
        """Inputs and outputs."""
        if projection == DOWN:
            return self.inner_width, self.width
        return self.width, self.inner_width * (2 if projection == GATE_UP else 1)


def expert_layers(model: Any) -> dict[str, ExpertLayer]:
    family, layers = family_of(text_config(model.config)), {}
    for name in known_layouts(model):
        stock = model.get_submodule(name)
        inputs_first = getattr(stock, "is_transposed", family.interleaved_experts)
        if isinstance(stock, nn.ModuleList) and family.expert_names:
            count, (width, inner_width) = len(stock), getattr(stock[0], family.expert_names.down).weight.shape
        else:
            count, width, inner_width = (stock.down_proj.mT if inputs_first else stock.down_proj).shape
        gate_comes_first = getattr(stock, "is_concatenated", not family.interleaved_experts)
        in_5 = with_mixture_named(name, "mlp") if family.expert_names else name
        has_gate = getattr(stock, "has_gate", True)
        layers[name] = ExpertLayer(name, in_5, count, width, inner_width, has_gate, inputs_first, gate_comes_first)
    return layers


def with_mixture_named(name: str, mixture: str) -> str:
    """A mixture's child under another spelling of the mixture: from a.mlp.experts to a.block_sparse_moe.experts."""
    block, _, child = name.rsplit(".", 2)
    return f"{block}.{mixture}.{child}"
