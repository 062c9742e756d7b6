"""Applies peft's adapters of stacked experts as two thin products. peft itself adds a dense update to the stack."""

import warnings
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn

from ..quantization import experts
from ..quantization.stacks import LowRank, Stack
from .context import Context
from .patching import patch, patches
from .structure import is_instance, outermost


def find(model: nn.Module) -> list[nn.Module]:
    _warn_of_unseen_targets(model)
    return outermost(model, lambda module: bool(experts.own_quantized(module)) or adapts_experts(module))


def adapts_experts(module: Any) -> bool:
    if not is_instance(module, "peft.tuners.lora", "ParamWrapper"):
        return False
    return experts.holds_experts(module.get_base_layer()) and module.get_param().ndim == 3


def apply(outer: Any, context: Context) -> str | None:
    holder = outer.get_base_layer() if adapts_experts(outer) else outer
    quantized = experts.own_quantized(holder)
    if not quantized and not context.fast_paths:
        return "Booster's fast_paths is off"
    for name in quantized:
        vars(holder)[name] = replace(vars(holder)[name], tuned_for=context.tuned_for)
    _patch_wrappers(outer, context.tuned_for)
    if context.compile:
        patch(outer, "forward", _call_eagerly)
    return None


def fit_to_quantized_experts(adapted: Any) -> None:
    """peft's own forward can't run on those. Also for the adapters that are added to it later."""
    if experts.quantized_stacks(adapted):
        _patch_wrappers(adapted)
        patch(adapted.base_model, "inject_adapter", _inject, adapted.base_model)


def _inject(tuner: nn.Module, inject_adapter: Callable[..., None], /, *args: Any, **kwargs: Any) -> None:
    with experts.as_parameters(tuner):
        inject_adapter(*args, **kwargs)
    _patch_wrappers(tuner)


def _patch_wrappers(model: nn.Module, tuned_for: str | None = None) -> None:
    for wrapper in filter(adapts_experts, model.modules()):
        if not any(found.wrapper.func is _call_thin for found in patches(wrapper.forward)):
            patch(wrapper, "forward", _call_thin, wrapper, tuned_for)


def _call_eagerly(forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """How the experts are cut into runs depends on the routing."""
    return torch.compiler.disable(forward)(*args, **kwargs)


def _call_thin(wrapper: Any, tuned_for: Any, peft_forward: Any, x: Tensor, /, *args: Any, **kwargs: Any) -> Any:
    holder, weight = wrapper.get_base_layer(), wrapper.get_param()
    if wrapper.merged or weight.requires_grad or "adapter_names" in kwargs:
        return peft_forward(x, *args, **kwargs)
    stack = weight if isinstance(weight, Stack) else Stack(weight, x.dtype, tuned_for=tuned_for)
    active = [] if wrapper.disable_adapters else [name for name in wrapper.active_adapters if name in wrapper.lora_A]
    stack = replace(stack, adapters=tuple(_low_rank(wrapper, name) for name in active))
    changed = experts.standing_in(holder, wrapper.parameter_name, stack)
    before = {name: value for name, value in vars(holder).items() if name in changed}
    vars(holder).update(changed)
    try:
        return wrapper.base_layer(x, *args, **kwargs)
    finally:
        del vars(holder)[wrapper.parameter_name]
        vars(holder).update(before)


def _low_rank(wrapper: Any, adapter: str) -> LowRank:
    """In peft's files the expert's index runs slowest in A, and fastest in B."""
    down = wrapper.lora_A[adapter].weight.unflatten(0, (wrapper.num_experts, -1))
    up = wrapper.lora_B[adapter].weight.unflatten(1, (-1, wrapper.num_experts)).permute(2, 0, 1)
    # peft goes by this flag alone, also where the model uses the matrices the other way round, as Llama 4 does.
    is_transposed = getattr(wrapper.get_base_layer(), "is_transposed", False)
    return LowRank(*((down.mT, up.mT) if is_transposed else (up, down)), wrapper.scaling[adapter])


def _warn_of_unseen_targets(model: nn.Module) -> None:
    configs = getattr(model, "peft_config", {}).values()
    targets = tuple(f".{name}" for config in configs for name in getattr(config, "target_parameters", None) or ())
    wrappers: Any = filter(adapts_experts, model.modules())
    adapted = {(wrapper.get_base_layer(), wrapper.parameter_name) for wrapper in wrappers}
    for path in experts.quantized_stacks(model) if targets else ():
        holder, _, name = path.rpartition(".")
        if path.replace(".base_layer", "").endswith(targets) and (model.get_submodule(holder), name) not in adapted:
            warnings.warn(
                f"{path} and its like have no adapter, because peft doesn't see experts that are quantized already. "
                "Add the adapter with booster.enable_lora(), which takes a quantized model too.",
                stacklevel=5,
            )
            return
