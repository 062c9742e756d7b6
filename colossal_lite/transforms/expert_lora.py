"""Runs stacked experts, and their adapters, as grouped products that suit the device."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch
from torch import nn

from ..quantization import experts
from ..quantization.stack_adapters import adapts_experts, use_thin_products
from .context import Context
from .patching import patch
from .structure import outermost


def find(model: nn.Module) -> list[nn.Module]:
    return outermost(model, lambda module: bool(experts.own_quantized(module)) or adapts_experts(module))


def apply(outer: Any, context: Context) -> str | None:
    holder = outer.get_base_layer() if adapts_experts(outer) else outer
    quantized = experts.own_quantized(holder)
    if not quantized and not context.fast_paths:
        return "Booster's fast_paths is off"
    for name in quantized:
        vars(holder)[name] = replace(vars(holder)[name], tuned_for=context.tuned_for)
    use_thin_products(outer, context.tuned_for)
    if context.compile:
        patch(outer, "forward", _call_eagerly)
    return None


def _call_eagerly(forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """How the experts are cut into runs depends on the routing."""
    return torch.compiler.disable(forward)(*args, **kwargs)
