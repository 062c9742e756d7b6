"""Mixed precision. Trainable weights are kept in fp32, frozen ones as they came; the compute dtype is separate.

It is autocast under every plugin, not FSDP's casting of parameters, so that all of them compute the same numbers.
"""

from collections.abc import Callable
from operator import attrgetter
from typing import Any

import torch
from torch import Tensor, nn

from .._compat import NormWithStatistics, tree_map_only
from ..interface.precision import Precision
from ..kernels.linear import StoredWeight, autocast_dtype, stored_linear
from ..quantization.convert import quantized_layers
from ..quantization.layers import QuantizedLinear
from .context import HALF_DTYPES
from .patching import patch, swapped_tensors
from .structure import is_indivisible, is_instance

# Autocast hands these whatever dtype the activations have, and they refuse fp32 ones beside 16-bit weights.
_NORMS = (nn.LayerNorm, nn.GroupNorm, NormWithStatistics)


def apply(model: nn.Module, context: Any) -> None:
    """The patches read the dtype at each call, because a resumed run may go back to the one that it began in."""
    precision = context.mixed_precision
    for module in model.modules():
        _adapt_weights(module, precision)
    autocast = _Autocast(model, context.device_type, precision)
    for method in ("forward", "generate"):
        if precision.dtype != torch.float32 and hasattr(model, method):
            patch(model, method, autocast)


def _upcast(values: Any) -> Any:
    return tree_map_only(Tensor, lambda tensor: tensor.float() if tensor.dtype in HALF_DTYPES else tensor, values)


class _Autocast:
    def __init__(self, model: nn.Module, device_type: str, precision: Precision) -> None:
        self.device_type, self.precision = device_type, precision
        self.quantized = [layer for layer in quantized_layers(model).values() if layer.weight_dtype in HALF_DTYPES]
        self._follow(precision.dtype)

    def __call__(self, method: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        self._follow(dtype := self.precision.dtype)
        if dtype == torch.float32:
            return method(*args, **kwargs)
        # The cache would keep a whole copy of every trainable weight until the forward ends.
        with torch.autocast(self.device_type, dtype, cache_enabled=False):
            outputs = method(*args, **kwargs)
        # The user's loss is computed outside autocast.
        return _upcast(outputs)

    def _follow(self, dtype: torch.dtype) -> None:
        for layer in self.quantized if self.quantized and self.quantized[0].weight_dtype != dtype else ():
            layer.weight_dtype = dtype


def _adapt_weights(module: nn.Module, precision: Precision) -> None:
    """Lets a module compute in another dtype than its weights', with no lasting copy of them."""
    if isinstance(module, QuantizedLinear) or getattr(module, "travels_exactly", False):
        return
    if type(module) is nn.Linear and type(module.weight) is nn.Parameter:
        patch(module, "forward", _call_linear, module)
        return
    if isinstance(module, _NORMS):
        for name, statistic in module.named_buffers(recurse=False):
            setattr(module, name, _upcast(statistic))
    reads_children = is_indivisible(module) and type(module).__module__.startswith("torch.")
    weights = dict(module.named_parameters(recurse=reads_children)) | _updated_by_peft(module)
    frozen = {name: p.dtype for name, p in weights.items() if p.dtype in HALF_DTYPES and not p.requires_grad}
    if _to_upcast(module, frozen, precision) or (frozen and precision.is_auto):
        patch(module, "forward", _call_upcast, module, frozen, precision)


def _updated_by_peft(module: Any) -> dict[str, Any]:
    """The weight to which peft's own forward adds a dense update, in that weight's dtype."""
    if not is_instance(module, "peft.tuners.lora", "ParamWrapper") or "forward" in vars(module):
        return {}
    return {name: weight for name, weight in module.named_parameters() if weight is module.get_param()}


def _to_upcast(module: nn.Module, frozen: dict[str, torch.dtype], precision: Precision) -> list[str]:
    # Not those that an adapter has taken over for now: with a stand-in for experts, or with a parametrization.
    taken = {*vars(module), *getattr(module, "parametrizations", ())}
    own = {name: dtype for name, dtype in frozen.items() if name not in taken}
    return [name for name, dtype in own.items() if dtype != precision.dtype or isinstance(module, _NORMS)]


def _call_linear(layer: nn.Linear, forward: Callable[..., Tensor], input: Tensor) -> Tensor:
    dtype = autocast_dtype(input.device) or torch.float32
    is_unusual = type(layer.weight) is not nn.Parameter or input.is_nested or input.dtype == torch.float64
    # FSDP may gather a trained weight in 16 bits, and its gradient must be what the fp32 one would get.
    is_ready = layer.weight.dtype == input.dtype == dtype and not (dtype in HALF_DTYPES and layer.weight.requires_grad)
    if is_unusual or is_ready:
        return forward(input)
    return stored_linear(input, StoredWeight(layer.weight), layer.bias, dtype)


def _call_upcast(
    module: nn.Module, frozen: dict[str, Any], precision: Precision, forward: Any, /, *args: Any, **kwargs: Any
) -> Any:
    if not (names := _to_upcast(module, frozen, precision)):
        return forward(*args, **kwargs)
    # FSDP gives its units a subclass.
    if type(module).forward is nn.Embedding.forward:
        return _upcast(forward(*args, **kwargs))
    if not torch.is_autocast_enabled(attrgetter(names[0])(module).device.type):
        args, kwargs = _upcast((args, kwargs))
    with swapped_tensors(module, names, lambda weight: nn.Parameter(weight.float(), requires_grad=False)):
        return forward(*args, **kwargs)
