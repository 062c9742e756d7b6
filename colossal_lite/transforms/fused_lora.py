"""Runs a plain LoRA layer's base and adapter as one autograd function. Everything else goes through peft."""

from collections.abc import Callable
from typing import Any

from torch import Tensor, nn

from .._compat import has_hooks
from ..kernels.linear import Adapter, StoredWeight, autocast_dtype, stored_linear
from ..quantization.layers import QuantizedLinear
from .context import Context
from .patching import patch
from .structure import is_instance


def find(model: nn.Module) -> list[nn.Module]:
    layers = (layer for layer in model.modules() if is_instance(layer, "peft.tuners.lora", "LoraLayer"))
    return [layer for layer in layers if type(layer).__name__ == "Linear"]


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


def _call_fused(layer: Any, peft_forward: Callable[..., Tensor], x: Tensor, *args: Any, **kwargs: Any) -> Tensor:
    if args or kwargs or _obstacle(layer):
        return peft_forward(x, *args, **kwargs)
    (name,), base, autocast = layer.active_adapters, layer.base_layer, autocast_dtype(x.device)
    if isinstance(base, QuantizedLinear):
        base.quantize_now()
        weight, dtype = base.stored, autocast or base.compute_dtype or x.dtype
    else:
        weight, dtype = StoredWeight(base.weight), autocast or x.dtype
    down, up, dropout = layer.lora_A[name].weight, layer.lora_B[name].weight, layer.lora_dropout[name]
    # Outside autocast peft computes the adapter in the adapter's own dtype, which may be more exact than the base's.
    if autocast is None and down.dtype != dtype:
        return peft_forward(x)
    dropped = dropout(x) if dropout.training and not isinstance(dropout, nn.Identity) else None
    outputs = stored_linear(x, weight, base.bias, dtype, Adapter(down, up, layer.scaling[name], dropped))
    return outputs if autocast else outputs.to(x.dtype)
