"""Copies of a model that have its structure and other tensors, for peft and transformers to work on."""

import copy
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.fsdp import FSDPModule

from .._compat import slots
from ..quantization import experts
from ..quantization.convert import dense_linear
from ..quantization.layers import QuantizedLinear
from ..quantization.stacks import Stack
from ..transforms.structure import is_instance


def on_meta(tensor: Tensor) -> Tensor:
    return torch.empty(tensor.shape, dtype=tensor.dtype, device="meta")


def copy_with(
    module: nn.Module,
    values: Callable[[Tensor], Tensor],
    substitute: Callable[[Any], nn.Module | None] = lambda _: None,
) -> Any:
    """Has `values` of each tensor, no hook, patch or sharding, and is in eval mode.

    `substitute` may make the copy of a module.
    """
    if (substituted := substitute(module)) is not None:
        return substituted
    duplicate: Any = object.__new__(next(cls for cls in type(module).__mro__ if not issubclass(cls, FSDPModule)))
    for key, value in vars(module).items():
        if key not in ("forward", "train") and not isinstance(value, Stack):
            is_container = isinstance(value, dict | list)
            vars(duplicate)[key] = (type(value)() if "hooks" in key else copy.copy(value)) if is_container else value
    # Not by eval(), which makes transformers look for kernels on the meta device.
    duplicate.training = False
    parameters, buffers, children = slots(duplicate)
    parameters |= {name: nn.Parameter(values(p), p.requires_grad) for name, p in parameters.items() if p is not None}
    buffers |= {name: values(buffer) for name, buffer in buffers.items() if buffer is not None}
    children |= {name: copy_with(child, values, substitute) for name, child in children.items() if child is not None}
    return duplicate


def skeleton(model: nn.Module) -> Any:
    """The model as it was before it got adapters and codes, on the meta device."""
    return copy_with(model, on_meta, _plain_layer)


def _plain_layer(layer: Any) -> nn.Module | None:
    if isinstance(layer, QuantizedLinear):
        weight = on_meta(layer.weight)
        bias = None if layer.bias is None else nn.Parameter(on_meta(layer.bias))
        return dense_linear(weight.T if layer.replaces_transposed else weight, bias)
    if stacks := experts.own_quantized(layer):
        plain = copy_with(layer, on_meta)
        for name, stack in stacks.items():
            experts.take_dense(plain, name, torch.empty(stack.shape, dtype=stack.weight_dtype, device="meta"))
        return plain
    if is_instance(layer, "peft.tuners.tuners_utils", "BaseTunerLayer"):
        return skeleton(layer.base_layer)
    if is_instance(layer, "peft.utils.other", "AuxiliaryTrainingWrapper"):
        return skeleton(layer.original_module)
    return None
