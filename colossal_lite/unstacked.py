"""Leaves experts in their mapped files until they are quantized.

Most files have a tensor for each expert, and transformers stacks those as it loads. That would give every rank a copy
of nearly the whole model, in 16 bits.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from ._compat import make_wrapper_subclass, no_torch_function, tree_leaves, tree_map_only

_JOINING = (torch.stack, torch.cat, torch.transpose, Tensor.transpose)


class Unstacked(Tensor):
    """Is put together anew each time that it is computed with."""

    make: Callable[[], Tensor]
    __torch_function__ = no_torch_function

    @staticmethod
    def __new__(cls: Any, make: Callable[[], Tensor], like: Tensor) -> "Unstacked":
        stack = make_wrapper_subclass(cls, like.shape, dtype=like.dtype, device=torch.device("cpu"))
        stack.make = make
        return stack

    def __repr__(self) -> str:  # type: ignore[override]
        return f"unstacked experts of {tuple(self.shape)}"

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        if func is torch.ops.aten.detach.default:
            return cls(args[0].make, args[0])
        return _computed(func, args, kwargs or {})


class StackingLater(TorchFunctionMode):
    """Around `from_pretrained`."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        parts = [leaf for leaf in tree_leaves(args) if isinstance(leaf, Tensor)] if func in _JOINING else []
        stacks_matrices = func is torch.stack and all(part.ndim == 2 and part.is_cpu for part in parts)
        if not parts or not (stacks_matrices or any(isinstance(part, Unstacked) for part in parts)):
            return func(*args, **kwargs or {})
        # Lists are copied on the way: transformers empties its own.
        args, kwargs = tree_map_only(Tensor, lambda part: part, args), kwargs or {}
        like = func(
            *tree_map_only(Tensor, lambda p: torch.empty(p.shape, dtype=p.dtype, device="meta"), args), **kwargs
        )
        return Unstacked(lambda: _computed(func, args, kwargs).contiguous(), like)


def _computed(func: Any, args: Any, kwargs: Any) -> Any:
    args, kwargs = tree_map_only(Unstacked, lambda stack: stack.make(), (args, kwargs))
    return func(*args, **kwargs)


def stack_now(model: nn.Module, is_wanted: Callable[[str], bool] = lambda _: True) -> None:
    """For those that stay dense."""
    for path, module in model.named_modules():
        for name, weight in list(module.named_parameters(recurse=False)):
            if isinstance(weight, Unstacked) and is_wanted(path):
                module.register_parameter(name, nn.Parameter(weight.make(), weight.requires_grad))
