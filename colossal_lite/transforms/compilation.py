"""torch.compile, block by block: alike blocks share one compiled graph, and the plugins' hooks stay outside it."""

from collections.abc import Callable
from typing import Any

import torch
from torch import nn

from .structure import find_blocks, wrap_method


def apply_compile(model: nn.Module) -> None:
    for block in find_blocks(model) or [model]:
        wrap_method(block, "forward", _call_compiled, torch.compile(block.forward))


def _call_compiled(compiled: Callable[..., Any], eager: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    # Generation changes shapes and its cache with every token, and would spend its time compiling.
    return (compiled if torch.is_grad_enabled() else eager)(*args, **kwargs)
