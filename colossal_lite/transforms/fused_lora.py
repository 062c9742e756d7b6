"""Runs a plain LoRA layer's base and adapter as one autograd function. Everything else goes through peft."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from .._compat import has_hooks
from ..kernels.linear import Projection, StoredWeight, autocast_dtype, project
from ..quantization.layers import QuantizedLinear
from .context import Context
from .patching import patch
from .structure import is_instance


def find(model: nn.Module) -> list[nn.Module]:
    return list(filter(is_lora_linear, model.modules()))


def is_lora_linear(layer: nn.Module) -> bool:
    """FSDP gives a unit a class of its own, with a prefix."""
    return type(layer).__name__ in ("Linear", "FSDPLinear") and is_instance(layer, "peft.tuners.lora", "LoraLayer")


def apply(layer: nn.Module, _: Context) -> str | None:
    # Also where it declines for now: adapters can be switched, merged and unmerged after boost().
    patch(layer, "forward", _call_fused, layer)
    return _obstacle(layer)


def _obstacle(layer: Any) -> str | None:
    active, base = layer.active_adapters, layer.base_layer
    if len(active) != 1 or active[0] not in layer.lora_A or layer.disable_adapters or layer.merged:
        return "it hasn't exactly one active, unmerged adapter"
    down, up = layer.lora_A[active[0]], layer.lora_B[active[0]]
    if layer.lora_variant or up.bias is not None or has_hooks(base, down, up):
        return "it is a variant such as DoRA, or its parts have a bias or hooks"
    is_frozen = type(base) is nn.Linear and type(base.weight) is nn.Parameter and not base.weight.requires_grad
    return None if is_frozen or isinstance(base, QuantizedLinear) else "its base isn't a plain frozen or quantized one"


class Call(NamedTuple):
    """What a layer would do with an input."""

    projection: Projection
    dtype: torch.dtype
    scaling: float | None = None
    dropout: nn.Module | None = None


def describe_call(layer: Any, x: Tensor) -> Call | None:
    """Of a LoRA layer or a linear one. None unless `project` can stand in for it."""
    is_adapted, autocast = is_lora_linear(layer), autocast_dtype(x.device)
    if is_adapted and _obstacle(layer):
        return None
    base = layer.base_layer if is_adapted else layer
    if isinstance(base, QuantizedLinear):
        base.quantize_now()
        weight, dtype = base.stored, autocast or base.compute_dtype or x.dtype
    elif is_adapted or (autocast and type(base) is nn.Linear and type(base.weight) is nn.Parameter):
        weight, dtype = StoredWeight(base.weight), autocast or x.dtype
    else:
        return None
    if not is_adapted:
        return Call(Projection(weight, base.bias), dtype)
    (name,) = layer.active_adapters
    down, up, dropout = layer.lora_A[name].weight, layer.lora_B[name].weight, layer.lora_dropout[name]
    # Outside autocast peft computes the adapter in the adapter's own dtype, which may be more exact than the base's.
    if autocast is None and down.dtype != dtype:
        return None
    drops = dropout.training and not isinstance(dropout, nn.Identity)
    return Call(Projection(weight, base.bias, down, up), dtype, layer.scaling[name], dropout if drops else None)


def run_calls(calls: Sequence[Call], x: Tensor) -> list[Tensor]:
    """They have one dtype and one scaling, and only a lone one has dropout."""
    scaling = next((call.scaling for call in calls if call.scaling is not None), 1.0)
    dropped = None if calls[0].dropout is None else calls[0].dropout(x)
    outputs = project(x, [call.projection for call in calls], calls[0].dtype, scaling, dropped)
    return outputs if autocast_dtype(x.device) else [output.to(x.dtype) for output in outputs]


def _call_fused(layer: Any, peft_forward: Callable[..., Tensor], x: Tensor, *args: Any, **kwargs: Any) -> Tensor:
    call = None if args or kwargs else describe_call(layer, x)
    return peft_forward(x, *args, **kwargs) if call is None else run_calls([call], x)[0]
