"""transformers' own model for a configuration, built without weights, and where its parts are."""

import copy
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache, partial
from typing import Any

import torch
import transformers
from torch import nn
from torch.nn.modules.module import register_module_parameter_registration_hook
from torch.overrides import TorchFunctionMode
from transformers import GradientCheckpointingLayer, PreTrainedModel

from neuron_po.model.describe.families import text_config


class _Building(threading.local):
    """Whether this thread is building a skeleton. Other threads' modules keep their weights."""

    active = False


_building = _Building()
# transformers sets the process's default dtype while it builds, and puts back the one that it found.
_one_at_a_time = threading.Lock()


def _without_storage(module: nn.Module, name: str, parameter: nn.Parameter) -> nn.Parameter | None:
    if _building.active and not parameter.is_meta:
        return nn.Parameter(parameter.to("meta"), parameter.requires_grad)
    return None


register_module_parameter_registration_hook(_without_storage)  # type: ignore[arg-type]


class _WithoutDraws(TorchFunctionMode):
    """Filling a tensor that has no storage does nothing, and yet takes most of the time that a skeleton takes."""

    FILLS = frozenset({"normal_", "uniform_", "kaiming_uniform_", "erfinv_", "clamp_", "zero_", "fill_"})
    MAKERS = (torch.empty, torch.zeros, torch.ones, torch.randn)
    # A layer's stacked experts can be more than a laptop will reserve, even for a moment. No buffer is this large.
    LEAST_STACK = 1 << 26

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if getattr(func, "__name__", None) in self.FILLS and (tensor := args[0] if args else kwargs["tensor"]).is_meta:
            return tensor
        if func in self.MAKERS:
            shaped = func(*args, **(kwargs or {}) | {"device": "meta"})
            if shaped.dim() == 3 and shaped.numel() > self.LEAST_STACK:
                return shaped
        return func(*args, **kwargs or {})


@contextmanager
def without_weights() -> Iterator[None]:
    """Parameters that this thread makes have a shape and no storage."""
    with _one_at_a_time, torch.random.fork_rng(devices=[]), _WithoutDraws():
        _building.active = True
        try:
            yield
        finally:
            _building.active = False


def auto_class(config: Any) -> Any:
    """The class that loads the whole checkpoint as a language model, or None."""
    if config.is_encoder_decoder:
        candidates = [transformers.AutoModelForSeq2SeqLM]
    elif text_config(config) is config:
        candidates = [transformers.AutoModelForCausalLM]
    else:
        # For some wrappers the causal class is the text tower alone, under other names than the checkpoint's.
        candidates = [transformers.AutoModelForImageTextToText, transformers.AutoModelForCausalLM]
    return next((auto for auto in candidates if type(config) in auto._model_mapping), None)


def skeleton(config: Any, attention: str = "eager", dtype: torch.dtype = torch.float32, auto: Any = None) -> Any:
    """The stock model with real buffers and no weights. `attention` is the text tower's."""
    config = copy.deepcopy(config)
    if getattr(text_config(config), "output_router_logits", False):
        # routing.py takes what it needs of them.
        text_config(config).output_router_logits = False
    with without_weights():
        model = (auto or auto_class(config)).from_config(config, attn_implementation="eager", dtype=dtype)
    model.get_submodule(text_tower(model)).config._attn_implementation = attention
    return model


def text_tower(model: Any) -> str:
    """The name of the module that a wrapper runs on text. In any other model it is the root, whose name is empty."""
    if text_config(model.config) is model.config:
        return ""
    return _models_with_table(model)[-1]


def trunk(model: Any) -> Any:
    """The model without its head."""
    head = model.get_output_embeddings()
    parts = map(model.get_submodule, _models_with_table(model))
    return next((part for part in parts if head not in part.modules()), model.base_model)


def _models_with_table(model: Any) -> list[str]:
    """Outermost first."""
    table = model.get_input_embeddings()
    return [
        name
        for name, module in model.named_modules()
        if isinstance(module, PreTrainedModel) and table in module.modules()
    ]


def is_within(name: str, module: str) -> bool:
    return not module or f"{name}.".startswith(f"{module}.")


def blocks(model: Any) -> list[nn.Module]:
    """The text tower's repeated layers."""
    tower = text_tower(model)
    found: dict[str, nn.Module] = {}
    for name, module in model.named_modules():
        is_block = isinstance(module, GradientCheckpointingLayer) or type(module).__name__ in (
            model._no_split_modules or ()
        )
        is_repeated = name.rpartition(".")[2].isdigit()
        if is_block and is_repeated and is_within(name, tower) and not any(is_within(name, outer) for outer in found):
            found[name] = module
    return list(found.values())


def shares_keys(block: nn.Module) -> bool:
    """Whether a block hands keys and values to another behind the model's back, so that it cannot be recomputed."""
    marks = ("is_kv_shared_layer", "store_full_length_kv")
    return any(getattr(module, mark, False) for module in block.modules() for mark in marks)


def fix_rope(model: Any) -> None:
    """Keep the frequencies of short sequences. No sequence is longer, and checking would read from the device."""
    for module in model.modules():
        kinds = getattr(module, "rope_type", None)
        if isinstance(kinds, dict):
            module.rope_type = dict.fromkeys(kinds, "default")
        elif kinds in ("dynamic", "longrope"):
            module.rope_type = "default"


def forward_of(module: nn.Module) -> Callable[..., Any]:
    """What the module does now, to be called from a function that `replace_forward` is given."""
    return getattr(module, "replaced_forward", None) or partial(type(module).forward, module)


def replace_forward(module: Any, forward: Callable[..., Any]) -> None:
    """Through a subclass. torch.compile knows an assigned `forward` by its id, and would compile each layer anew."""
    if not hasattr(module, "replaced_forward"):
        module.__class__ = _with_replaced_forward(module.__class__)
    module.replaced_forward = forward


@cache
def _with_replaced_forward(stock: Any) -> type:
    def forward(self: Any, *args: Any, **kwargs: Any) -> Any:
        return self.replaced_forward(*args, **kwargs)

    return type(stock.__name__, (stock,), {"forward": forward})
