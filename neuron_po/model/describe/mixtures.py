"""Where a mixture of experts has its routers and its routed experts."""

import sys
from typing import Any

from neuron_po.model.describe.families import FAMILIES, expert_count, text_config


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
