"""transformers' RMS norm as one autograd function, which keeps its input for backward and not two fp32 copies of it."""

import functools
from collections.abc import Callable
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor, nn

from .structure import wrap_method


def apply_lean_norms(model: nn.Module) -> None:
    norm: Any
    for norm in model.modules():
        is_untouched = "forward" not in vars(norm) and getattr(norm, "weight", None) is not None
        if is_untouched and _computes_as_llamas(norm.__class__):
            wrap_method(norm, "forward", _call_lean, norm)


@functools.cache
def _computes_as_llamas(norm_class: Any) -> bool:
    """Each model family has its own copy of the class, and some, like Gemma's, compute something else."""
    if not (norm_class.__module__.startswith("transformers.") and norm_class.__name__.endswith("RMSNorm")):
        return False
    rows = torch.linspace(-2, 3, 16, device="cpu").view(2, 8)
    stand_in = SimpleNamespace(weight=rows[1].clone(), variance_epsilon=0.25)
    try:
        return torch.allclose(norm_class.forward(stand_in, rows), _RMSNorm.apply(rows, stand_in.weight, 0.25))
    except (AttributeError, TypeError, RuntimeError):
        return False


def _call_lean(norm: Any, forward: Callable[..., Tensor], *args: Any, **kwargs: Any) -> Tensor:
    # The compiler does better by itself, and in fp32 there are no copies to save.
    if kwargs or len(args) != 1 or args[0].element_size() != 2 or torch.compiler.is_compiling():
        return forward(*args, **kwargs)
    return _RMSNorm.apply(args[0], norm.weight, norm.variance_epsilon)


class _RMSNorm(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, inputs: Tensor, weight: Tensor, epsilon: float) -> Tensor:
        wide = inputs.to(torch.float32, copy=True)
        scale = (torch.linalg.vector_norm(wide, dim=-1, keepdim=True).square_() / wide.shape[-1]).add_(epsilon).rsqrt_()
        ctx.save_for_backward(inputs, weight, scale)
        return weight * wide.mul_(scale).to(inputs.dtype)

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor | None, None]:
        inputs, weight, scale = ctx.saved_tensors
        normed = inputs.float().mul_(scale)
        grad_weight = (grad * normed).sum_to_size(weight.shape) if ctx.needs_input_grad[1] else None
        grad_normed = (grad * weight).float()
        along_input = torch.linalg.vecdot(grad_normed, normed).unsqueeze(-1) / inputs.shape[-1]
        return grad_normed.addcmul_(normed, along_input, value=-1).mul_(scale).to(inputs.dtype), grad_weight, None
