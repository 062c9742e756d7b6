"""transformers' RMS norm as one autograd function, which keeps its input for backward and not two fp32 copies of it."""

import functools
from collections.abc import Callable
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor, nn

from ..kernels.rms_norm import RMSNorm
from .context import Context
from .patching import patch


def find(model: nn.Module) -> list[nn.Module]:
    norms = (module for module in model.modules() if type(module).__name__.endswith("RMSNorm"))
    return [norm for norm in norms if type(norm).__module__.startswith("transformers.")]


def apply(norm: Any, _: Context) -> str | None:
    if "forward" in vars(norm):
        return "its forward has been replaced"
    if getattr(norm, "weight", None) is None or not _computes_as_llamas(norm.__class__):
        return "it computes something else than Llama's"
    patch(norm, "forward", _call_lean, norm)
    return None


@functools.cache
def _computes_as_llamas(norm_class: Any) -> bool:
    """Each model family has its own copy of the class, and some, like Gemma's, compute something else."""
    rows = torch.linspace(-2, 3, 16, device="cpu").view(2, 8)
    stand_in = SimpleNamespace(weight=rows[1].clone(), variance_epsilon=0.25)
    try:
        return torch.allclose(norm_class.forward(stand_in, rows), RMSNorm.apply(rows, stand_in.weight, 0.25))
    except (AttributeError, TypeError, RuntimeError):
        return False


def _call_lean(norm: Any, forward: Callable[..., Tensor], *args: Any, **kwargs: Any) -> Tensor:
    # The compiler does better by itself, and in fp32 there are no copies to save.
    if kwargs or len(args) != 1 or args[0].element_size() != 2 or torch.compiler.is_compiling():
        return forward(*args, **kwargs)
    return RMSNorm.apply(args[0], norm.weight, norm.variance_epsilon)
