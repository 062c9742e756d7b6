"""Mixed precision. Trainable weights are kept in fp32, frozen ones as they came; the compute dtype is separate.

It is autocast under every plugin, not FSDP's casting of parameters, so that all of them compute the same numbers.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_map_only

from ..accelerator import native_compute_dtype
from ..quantization.layers import QuantizedLinear
from ..quantization.matmul import StoredWeight, autocast_dtype, stored_linear
from .structure import is_indivisible, wrap_method

_NARROW = (torch.float16, torch.bfloat16)
# Autocast hands these whatever dtype the activations have, and they refuse fp32 ones beside narrow weights.
_NORMS = (nn.LayerNorm, nn.GroupNorm, nn.modules.batchnorm._NormBase)


def compute_dtype(mixed_precision: str | None) -> torch.dtype | None:
    if mixed_precision == "auto":
        return native_compute_dtype()
    choices = {None: None, "fp16": torch.float16, "bf16": torch.bfloat16, "fp32": torch.float32}
    if not isinstance(mixed_precision, str | None) or mixed_precision not in choices:
        raise ValueError(f"mixed_precision must be 'auto', 'bf16', 'fp16', 'fp32' or None, got {mixed_precision!r}.")
    return choices[mixed_precision]


def apply_precision(model: nn.Module, dtype: torch.dtype, device: torch.device) -> None:
    # The plugin widens the trainable weights as it places them: FSDP only ever holds its own shard in fp32.
    model._trains_in_fp32 = True  # type: ignore[assignment]
    for module in model.modules():
        _adapt_weights(module, dtype)
    for method in ("forward", "generate"):
        if dtype != torch.float32 and hasattr(model, method):
            wrap_method(model, method, _call_under_autocast, device.type, dtype)


def storage_dtype(model: nn.Module, parameter: Tensor) -> torch.dtype:
    widens = parameter.requires_grad and parameter.dtype in _NARROW and model.__dict__.get("_trains_in_fp32")
    return torch.float32 if widens else parameter.dtype


def _widen(values: Any) -> Any:
    return tree_map_only(Tensor, lambda tensor: tensor.float() if tensor.dtype in _NARROW else tensor, values)


def _call_under_autocast(
    device_type: str, dtype: torch.dtype, method: Callable[..., Any], *args: Any, **kwargs: Any
) -> Any:
    # The cache would keep a whole copy of every trainable weight until the forward ends.
    with torch.autocast(device_type, dtype, cache_enabled=False):
        outputs = method(*args, **kwargs)
    # The user's loss is computed outside autocast.
    return _widen(outputs)


def _adapt_weights(module: nn.Module, dtype: torch.dtype) -> None:
    """Lets a module compute in another dtype than its weights', with no lasting copy of them."""
    if isinstance(module, QuantizedLinear):
        if module.weight_dtype in _NARROW:
            module.weight_dtype = dtype
        return
    if getattr(module, "travels_exactly", False):
        return
    if type(module) is nn.Linear and type(module.weight) is nn.Parameter:
        wrap_method(module, "forward", _call_linear, module)
        return
    if isinstance(module, _NORMS):
        for name, statistic in module.named_buffers(recurse=False):
            setattr(module, name, _widen(statistic))
    reads_children = is_indivisible(module) and type(module).__module__.startswith("torch.")
    names = [
        name
        for name, parameter in module.named_parameters(recurse=reads_children)
        if parameter.dtype in _NARROW
        and not parameter.requires_grad
        and (parameter.dtype != dtype or isinstance(module, _NORMS))
    ]
    if not names:
        return
    if type(module) is nn.Embedding:
        wrap_method(module, "forward", _call_and_widen)
    else:
        wrap_method(module, "forward", _call_with_wide_weights, module, names)


def _call_linear(layer: nn.Linear, forward: Callable[..., Tensor], input: Tensor) -> Tensor:
    dtype = autocast_dtype(input.device) or torch.float32
    is_unusual = type(layer.weight) is not nn.Parameter or input.is_nested or input.dtype == torch.float64
    if is_unusual or layer.weight.dtype == input.dtype == dtype:
        return forward(input)
    return stored_linear(input, StoredWeight(layer.weight), layer.bias, dtype)


def _call_and_widen(forward: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    return _widen(forward(*args, **kwargs))


def _call_with_wide_weights(
    module: nn.Module, names: list[str], forward: Callable[..., Any], *args: Any, **kwargs: Any
) -> Any:
    slots = [(module.get_submodule(path)._parameters, name) for path, _, name in (n.rpartition(".") for n in names)]
    stored = [parameters[name] for parameters, name in slots]
    if not torch.is_autocast_enabled(stored[0].device.type):  # type: ignore[union-attr]
        args, kwargs = _widen((args, kwargs))
    try:
        for (parameters, name), weight in zip(slots, stored, strict=True):
            parameters[name] = _widen(weight)
        return forward(*args, **kwargs)
    finally:
        for (parameters, name), weight in zip(slots, stored, strict=True):
            parameters[name] = weight
