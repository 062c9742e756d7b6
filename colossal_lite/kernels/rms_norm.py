"""A norm that keeps its 16-bit inputs for backward, and not fp32 copies of them. On a GPU, as one kernel each way.

The plain version is the norm's own code. On a CPU that also makes the output.
"""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from .checked import CheckedKernel, Noise
from .linear import autocast_dtype
from .rerun import gradients_by_rerun


class Formula(NamedTuple):
    """(offset + weight) * x / sqrt(mean(x²) + epsilon), over the last dimension."""

    epsilon: float
    offset: float
    # Of the output, by those of the input and the weight.
    dtypes: dict[tuple[torch.dtype, torch.dtype], torch.dtype]

    def gradients(self, grad: Tensor, inputs: Tensor, weight: Tensor, of_weight: bool) -> tuple[Tensor, Tensor | None]:
        normed, width = inputs.to(torch.float32, copy=True), inputs.shape[-1]
        mean_square = torch.linalg.vector_norm(normed, dim=-1, keepdim=True).square_() / width
        normed.mul_(scale := mean_square.add_(self.epsilon).rsqrt_())
        grad = grad.to(torch.float32, copy=True)
        grad_weight = (grad * normed).sum_to_size(weight.shape) if of_weight else None
        grad.mul_(weight.float() + self.offset)
        along_input = torch.linalg.vecdot(grad, normed).unsqueeze(-1) / width
        return grad.addcmul_(normed, along_input, value=-1).mul_(scale).to(inputs.dtype), grad_weight


def fused_norm(formula: Formula, inputs: Tensor, weight: Tensor) -> Tensor | None:
    """None where the device has no kernel for it."""
    is_direct = inputs.dtype == weight.dtype and not formula.offset
    dtype = inputs.dtype if is_direct else torch.float32
    is_known = (inputs.dtype, weight.dtype) in formula.dtypes and inputs.shape[-1:] == weight.shape
    if not is_known or not KERNEL.works(inputs.device, dtype, len(weight)):
        return None
    norm = functools.partial(_in_dtype, formula, dtype)
    if inputs.element_size() != 2 or not torch.is_grad_enabled():
        return norm(inputs, weight)
    # A copy, for the reason that `lean_norm` gives.
    return norm(inputs.clone(), weight) if is_direct else lean_norm(norm, None, (inputs,), weight)


def _in_dtype(formula: Formula, dtype: torch.dtype, inputs: Tensor, weight: Tensor) -> Tensor:
    gain = weight.to(dtype) + formula.offset if formula.offset else weight.to(dtype)
    with torch.autocast(inputs.device.type, enabled=False):
        return KERNEL.fused(inputs.to(dtype), gain, formula.epsilon).to(formula.dtypes[inputs.dtype, weight.dtype])


def _example(noise: Noise, width: int) -> tuple[Any, ...]:
    return noise(5, width).requires_grad_(), noise(width).requires_grad_(), 0.1


KERNEL = CheckedKernel(
    "RMS norm",
    lambda inputs, weight, epsilon: F.rms_norm(inputs, weight.shape, weight, epsilon),
    lambda inputs, weight, epsilon: weight * inputs * (inputs.square().mean(-1, keepdim=True) + epsilon).rsqrt(),
    _example,
)


def lean_norm(
    norm: Callable[..., Tensor], formula: Formula | None, inputs: tuple[Tensor, ...], *weights: Tensor
) -> Tensor:
    """`norm(*inputs, *weights)`. Without a `formula` for it, backward runs it again."""
    # Copies, because the plain version lets the caller go on with `x += attention(norm(x))`.
    return _RMSNorm.apply(norm, formula, *(tensor.clone() for tensor in inputs), *weights)


class _RMSNorm(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, norm: Callable[..., Tensor], formula: Formula | None, *tensors: Tensor) -> Tensor:
        ctx.norm, ctx.formula, ctx.autocast = norm, formula, autocast_dtype(tensors[0].device)
        ctx.save_for_backward(*tensors)
        # It may be a view, which autograd would let nobody write to.
        return norm(*tensors).detach()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        # A gradient penalty differentiates this again, which the formula's steps in place don't allow.
        if ctx.formula is None or torch.is_grad_enabled():
            return None, None, *gradients_by_rerun(ctx.norm, ctx.saved_tensors, ctx.autocast, grad)
        with torch.autocast(grad.device.type, enabled=False):
            return None, None, *ctx.formula.gradients(grad, *ctx.saved_tensors, ctx.needs_input_grad[3])
