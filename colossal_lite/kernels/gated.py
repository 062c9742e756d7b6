"""`activation(gates) * values` as one autograd function, which keeps its inputs and not the activation's output.

The plain version is that expression. The inputs must be the caller's alone: backward turns them into their gradients.
"""

import functools
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from .._compat import graph_is_kept, is_batched
from . import liger
from .checked import CheckedKernel, Noise
from .rerun import gradients_by_rerun

ACTIVATIONS: dict[str, Callable[..., Tensor]] = {"silu": F.silu, "gelu": functools.partial(F.gelu, approximate="tanh")}
_DERIVATIVES: dict[str, Callable[..., Tensor]] = {
    "silu": torch.ops.aten.silu_backward.grad_input,
    "gelu": functools.partial(torch.ops.aten.gelu_backward.grad_input, approximate="tanh"),
}


def gated(gates: Tensor, values: Tensor, activation: str) -> Tensor:
    """Both have the same shape and dtype."""
    return _Gated.apply(gates.contiguous(), values.contiguous(), activation)


class _Gated(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, gates: Tensor, values: Tensor, activation: str) -> Tensor:
        ctx.activation, ctx.settings = activation, (gates.device, gates.dtype, gates.shape[-1], activation)
        ctx.save_for_backward(gates, values)
        ctx.is_read_later = False
        # It may be a view, which autograd would let nobody write to.
        return FORWARD.choose(*ctx.settings)(gates, values, activation).detach()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        if torch.is_grad_enabled() or is_batched(grad):
            ctx.is_read_later = True
            activate = ACTIVATIONS[ctx.activation]
            return *gradients_by_rerun(lambda a, b: activate(a) * b, ctx.saved_tensors, None, grad), None
        inputs = [
            saved.clone() if graph_is_kept() or ctx.is_read_later else saved.detach() for saved in ctx.saved_tensors
        ]
        return *BACKWARD.choose(*ctx.settings)(*inputs, grad.contiguous(), ctx.activation), None


def _gate(gates: Tensor, values: Tensor, activation: str) -> Tensor:
    return ACTIVATIONS[activation](gates).mul_(values)


def _gate_backward(gates: Tensor, values: Tensor, grad: Tensor, activation: str) -> tuple[Tensor, Tensor]:
    grad_gates = _DERIVATIVES[activation](values.mul_(grad), gates, grad_input=values)
    return grad_gates, _gate(gates, grad, activation)


def _example(count: int, noise: Noise, width: int, activation: str) -> tuple[Any, ...]:
    return *(2 * noise(3, width) for _ in range(count)), activation


FORWARD = CheckedKernel("gated activation", liger.gate, _gate, functools.partial(_example, 2), liger.PACKAGE)
BACKWARD = CheckedKernel(
    "gated activation's gradient", liger.gate_backward, _gate_backward, functools.partial(_example, 3), liger.PACKAGE
)
