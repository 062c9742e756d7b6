"""Mixed precision. Trainable weights are kept in fp32, frozen ones as they came; the compute dtype is separate.

It is autocast under every plugin, not FSDP's casting of parameters, so that all of them compute the same numbers.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from .._compat import NormWithStatistics, slots, tree_map_only
from ..interface.precision import Precision
from ..quantization.convert import quantized_layers
from ..quantization.layers import QuantizedLinear
from ..quantization.matmul import StoredWeight, autocast_dtype, stored_linear
from .structure import is_indivisible, wrap_method

_NARROW = (torch.float16, torch.bfloat16)
# Autocast hands these whatever dtype the activations have, and they refuse fp32 ones beside narrow weights.
_NORMS = (nn.LayerNorm, nn.GroupNorm, NormWithStatistics)


def apply_precision(model: nn.Module, precision: Precision, device: torch.device) -> None:
    """The wrappers read the dtype at each call, because a resumed run may go back to the one that it began in."""
    # The plugin widens the trainable weights as it places them: FSDP only ever holds its own shard in fp32.
    model._trains_in_fp32 = True  # type: ignore[assignment]
    for module in model.modules():
        _adapt_weights(module, precision)
    quantized = [layer for layer in quantized_layers(model).values() if layer.weight_dtype in _NARROW]
    _set_weight_dtype(quantized, precision.dtype)
    for method in ("forward", "generate"):
        if precision.dtype != torch.float32 and hasattr(model, method):
            wrap_method(model, method, _call_under_autocast, device.type, precision, quantized)


def storage_dtype(model: nn.Module, parameter: Tensor) -> torch.dtype:
    widens = parameter.requires_grad and parameter.dtype in _NARROW and model.__dict__.get("_trains_in_fp32")
    return torch.float32 if widens else parameter.dtype


def _widen(values: Any) -> Any:
    return tree_map_only(Tensor, lambda tensor: tensor.float() if tensor.dtype in _NARROW else tensor, values)


def _set_weight_dtype(layers: list[QuantizedLinear], dtype: torch.dtype) -> None:
    for layer in layers if layers and layers[0].weight_dtype != dtype else ():
        layer.weight_dtype = dtype


def _call_under_autocast(
    device_type: str,
    precision: Precision,
    quantized: list[QuantizedLinear],
    method: Callable[..., Any],
    *args: Any,
    **kwargs: Any,
) -> Any:
    _set_weight_dtype(quantized, precision.dtype)
    if precision.dtype == torch.float32:
        return method(*args, **kwargs)
    # The cache would keep a whole copy of every trainable weight until the forward ends.
    with torch.autocast(device_type, precision.dtype, cache_enabled=False):
        outputs = method(*args, **kwargs)
    # The user's loss is computed outside autocast.
    return _widen(outputs)


def _adapt_weights(module: nn.Module, precision: Precision) -> None:
    """Lets a module compute in another dtype than its weights', with no lasting copy of them."""
    if isinstance(module, QuantizedLinear):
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
    frozen = {
        name: parameter.dtype
        for name, parameter in module.named_parameters(recurse=reads_children)
        if parameter.dtype in _NARROW and not parameter.requires_grad
    }
    if _to_widen(module, frozen, precision) or (frozen and precision.is_auto):
        wrap_method(module, "forward", _call_with_wide_weights, module, frozen, precision)


def _to_widen(module: nn.Module, frozen: dict[str, torch.dtype], precision: Precision) -> list[str]:
    return [name for name, dtype in frozen.items() if dtype != precision.dtype or isinstance(module, _NORMS)]


def _call_linear(layer: nn.Linear, forward: Callable[..., Tensor], input: Tensor) -> Tensor:
    dtype = autocast_dtype(input.device) or torch.float32
    is_unusual = type(layer.weight) is not nn.Parameter or input.is_nested or input.dtype == torch.float64
    if is_unusual or layer.weight.dtype == input.dtype == dtype:
        return forward(input)
    return stored_linear(input, StoredWeight(layer.weight), layer.bias, dtype)


def _call_with_wide_weights(
    module: nn.Module,
    frozen: dict[str, torch.dtype],
    precision: Precision,
    forward: Callable[..., Any],
    *args: Any,
    **kwargs: Any,
) -> Any:
    if not (names := _to_widen(module, frozen, precision)):
        return forward(*args, **kwargs)
    # FSDP gives its units a subclass.
    if type(module).forward is nn.Embedding.forward:
        return _widen(forward(*args, **kwargs))
    paths = (name.rpartition(".") for name in names)
    places = [(slots(module.get_submodule(path)).parameters, name) for path, _, name in paths]
    stored = [parameters[name] for parameters, name in places]
    if not torch.is_autocast_enabled(stored[0].device.type):
        args, kwargs = _widen((args, kwargs))
    try:
        for (parameters, name), weight in zip(places, stored, strict=True):
            parameters[name] = _widen(weight)
        return forward(*args, **kwargs)
    finally:
        for (parameters, name), weight in zip(places, stored, strict=True):
            parameters[name] = weight
