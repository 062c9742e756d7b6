"""Runs a plain LoRA layer's base and adapter as one autograd function. Everything else goes through peft."""

from collections.abc import Callable
from typing import Any

from torch import Tensor, nn

from .._compat import has_hooks
from ..quantization.layers import QuantizedLinear
from ..quantization.matmul import Adapter, StoredWeight, autocast_dtype, stored_linear
from .structure import is_instance, wrap_method


def apply_fused_lora(model: nn.Module) -> None:
    for layer in model.modules():
        if is_instance(layer, "peft.tuners.lora", "LoraLayer") and type(layer).__name__ == "Linear":
            wrap_method(layer, "forward", _call_fused, layer)


def _call_fused(layer: Any, peft_forward: Callable[..., Tensor], x: Tensor, *args: Any, **kwargs: Any) -> Tensor:
    active = layer.active_adapters
    is_plain = len(active) == 1 and active[0] in layer.lora_A and not layer.lora_variant
    if args or kwargs or not is_plain or layer.disable_adapters or layer.merged:
        return peft_forward(x, *args, **kwargs)
    base, down, up = layer.base_layer, layer.lora_A[active[0]], layer.lora_B[active[0]]
    autocast = autocast_dtype(x.device)
    if isinstance(base, QuantizedLinear):
        base.quantize_now()
        weight, dtype = base.stored, autocast or base.compute_dtype or x.dtype
    elif type(base) is nn.Linear and type(base.weight) is nn.Parameter and not base.weight.requires_grad:
        weight, dtype = StoredWeight(base.weight), autocast or x.dtype
    else:
        return peft_forward(x)
    # Outside autocast peft computes the adapter in the adapter's own dtype, which may be wider than the base's.
    if (autocast is None and down.weight.dtype != dtype) or up.bias is not None or has_hooks(base, down, up):
        return peft_forward(x)
    dropout = layer.lora_dropout[active[0]]
    dropped = dropout(x) if dropout.training and not isinstance(dropout, nn.Identity) else None
    outputs = stored_linear(
        x, weight, base.bias, dtype, Adapter(down.weight, up.weight, layer.scaling[active[0]], dropped)
    )
    return outputs if autocast else outputs.to(x.dtype)
