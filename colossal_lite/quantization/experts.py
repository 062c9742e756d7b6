"""Finds the experts that transformers stacks in 3-D parameters, and puts quantized stacks in their place."""

import copy
import re
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from .._compat import slots
from .layers import QuantizedStack
from .stacks import Stack

_FLOATS = (torch.float16, torch.bfloat16, torch.float32, torch.float64)
# A router, or the gate of a shared expert.
_ROUTER = re.compile(r"(\w+_)?(router|gate)")


def holds_experts(module: nn.Module) -> bool:
    """Whether it has stacks of a kind that `Stack` is tested with: of transformers' models, or with their interface."""
    is_known = _has_interface(module) or any(
        "Experts" in cls.__name__ and cls.__module__.startswith("transformers.models.") for cls in type(module).__mro__
    )
    stacks = [weight for weight in module.parameters(recurse=False) if weight.ndim == 3] if is_known else []
    return bool(own_quantized(module)) or (bool(stacks) and all(stack.dtype in _FLOATS for stack in stacks))


def dense_stacks(model: nn.Module) -> dict[str, nn.Parameter]:
    holders = ((path, module) for path, module in model.named_modules() if holds_experts(module))
    weights = (item for path, module in holders for item in module.named_parameters(path, recurse=False))
    return {name: weight for name, weight in weights if weight.ndim == 3}


def quantized_stacks(model: nn.Module) -> dict[str, QuantizedStack]:
    """By the names of the weights that they stand for."""
    return {layer.dense_name(path): layer for path, layer in model.named_modules() if isinstance(layer, QuantizedStack)}


def own_quantized(module: nn.Module) -> dict[str, QuantizedStack]:
    return {layer.dense_name(at): layer for at, layer in module.named_children() if isinstance(layer, QuantizedStack)}


def routers_of(model: nn.Module, stacks: Iterable[str]) -> set[nn.Module]:
    """All that weighs the experts of these stacks. A rounding error there would send tokens to other experts."""
    blocks = {".".join(name.replace(".base_layer", "").split(".")[:-2]) for name in stacks}
    beside = (item for path in blocks for item in model.get_submodule(path).named_children())
    return {inner for name, module in beside if _ROUTER.fullmatch(name) for inner in module.modules()}


def take_quantized(module: Any, name: str, layer: QuantizedStack) -> None:
    # The empty slot keeps the parameters' order, by which peft nests its adapters.
    module.register_parameter(name, None)
    module.add_module(name + layer.SUFFIX, layer.train(module.training))
    vars(module).update(standing_in(module, name, Stack(layer)))


def take_dense(module: Any, name: str, weight: Tensor) -> None:
    vars(module).pop(name, None)
    delattr(module, name + QuantizedStack.SUFFIX)
    module.register_parameter(name, nn.Parameter(weight, requires_grad=False))


def standing_in(module: Any, name: str, stack: Stack) -> dict[str, Any]:
    """The attributes with which `module` computes with `stack`, in grouped products where it has the choice."""
    if not _has_interface(module):
        return {name: stack}
    # A config of its own: the model's is shared, and generation switches that to a way that copies the experts.
    config = copy.copy(module.config)
    vars(config).update(_experts_implementation_internal="grouped_mm")
    return {name: stack, "config": config}


@contextmanager
def as_parameters(model: nn.Module) -> Iterator[None]:
    """Inside, quantized stacks are parameters again, with no values, so that peft finds them."""
    found = [(module, *item) for module in model.modules() for item in own_quantized(module).items()]
    for module, name, layer in found:
        hollow = torch.zeros((), dtype=layer.weight_dtype, device=layer.device).expand(layer.shape)
        slots(module).parameters[name] = nn.Parameter(hollow, requires_grad=False)
    try:
        yield
    finally:
        for module, name, _ in found:
            slots(module).parameters[name] = None


def _has_interface(module: nn.Module) -> bool:
    """That of transformers' `use_experts_implementation`."""
    return {"has_gate", "is_transposed", "config"} <= vars(module).keys()
