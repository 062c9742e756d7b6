"""Finding a model's parts."""

import sys
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from .._compat import is_in_forward_ad


def is_instance(value: object, library: str, class_name: str) -> bool:
    """`isinstance`, without importing a library that nobody has imported."""
    return library in sys.modules and isinstance(value, getattr(sys.modules[library], class_name))


def is_plain_tensor(value: Any) -> bool:
    """torch.func, which wraps its tensors, takes no autograd function like ours. Nor do forward AD and the tracer."""
    if is_in_forward_ad() or torch.jit.is_tracing():
        return False
    return isinstance(value, Tensor) and not value.is_nested and torch.func.debug_unwrap(value) is value


def is_peft_model(model: nn.Module) -> bool:
    return is_instance(model, "peft", "PeftModel")


def is_pretrained_model(model: object) -> bool:
    return is_instance(model, "transformers.modeling_utils", "PreTrainedModel")


def language_model(model: Any) -> Any:
    """The transformers decoder that `model` is, or that it adapts. None for any other model."""
    inner = model.get_base_model() if is_peft_model(model) else model
    return (
        inner if is_pretrained_model(inner) and inner.can_generate() and not inner.config.is_encoder_decoder else None
    )


def adds_virtual_tokens(model: Any) -> bool:
    return is_peft_model(model) and model.active_peft_config.is_prompt_learning


def holds_cache(args: tuple[Any, ...], kwargs: dict[str, Any]) -> bool:
    return any(is_instance(value, "transformers.cache_utils", "Cache") for value in (*args, *kwargs.values()))


def active_module(module: Any) -> nn.Module:
    """What runs in the place of `module`, which may be peft's holder of trained copies."""
    if not is_instance(module, "peft.utils.other", "ModulesToSaveWrapper"):
        return module
    copies = [module.modules_to_save[name] for name in module.active_adapters if name in module.modules_to_save]
    return copies[0] if copies and not module.disable_adapters else module.original_module


def outermost(model: nn.Module, matches: Callable[[nn.Module], bool]) -> list[nn.Module]:
    if matches(model):
        return [model]
    return list(dict.fromkeys(found for child in model.children() for found in outermost(child, matches)))


def has_forward(module: nn.Module) -> bool:
    return type(module).forward is not nn.Module.forward


def is_indivisible(module: nn.Module) -> bool:
    """Whether the module reads its children's weights without calling them."""
    return (
        isinstance(module, nn.MultiheadAttention | nn.TransformerEncoderLayer)
        or is_instance(module, "peft.tuners.tuners_utils", "BaseTunerLayer")
        or is_instance(module, "peft.utils.other", "AuxiliaryTrainingWrapper")
        or hasattr(module, "parametrizations")
    )


def find_blocks(model: nn.Module) -> list[nn.Module]:
    """The repeated layers: those that a Hugging Face model names, else the members of the outermost module lists."""
    names = {name for module in model.modules() for name in getattr(module, "_no_split_modules", None) or ()}
    if named := outermost(model, lambda module: module is not model and type(module).__name__ in names):
        return named
    return list(dict.fromkeys(_listed_modules(model)))


def _listed_modules(module: nn.Module) -> list[nn.Module]:
    if is_indivisible(module):
        return []
    is_list = isinstance(module, nn.ModuleList | nn.Sequential)
    found = []
    for child in module.children():
        if is_list and has_forward(child) and next(child.parameters(), None) is not None:
            found.append(child)
        else:
            found += _listed_modules(child)
    return found
