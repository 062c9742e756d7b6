"""torch.compile, block by block: alike blocks share one compiled graph, and the plugins' hooks stay outside it."""

from collections.abc import Callable
from typing import Any

import torch
from torch import nn

from .context import Context
from .patching import patch
from .structure import find_blocks


def find(model: nn.Module) -> list[nn.Module]:
    return find_blocks(model) or [model]


def apply(block: nn.Module, _: Context) -> None:
    patch(block, "forward", _Compiler())


class _Compiler:
    compiled: Any = None

    def __call__(self, eager: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        self.compiled = self.compiled or torch.compile(eager)
        # Generation changes shapes and its cache with every token, and would spend its time compiling.
        return (self.compiled if torch.is_grad_enabled() else eager)(*args, **kwargs)

    def __getstate__(self) -> None:
        """A copy compiles anew: the compiled function is bound to the original's weights."""
