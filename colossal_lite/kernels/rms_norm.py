"""An RMS norm that keeps its input for backward, and not two fp32 copies. The plain version is Llama's own."""

from typing import Any

import torch
from torch import Tensor


class RMSNorm(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, inputs: Tensor, weight: Tensor, epsilon: float) -> Tensor:
        upcast = inputs.to(torch.float32, copy=True)
        mean_square = torch.linalg.vector_norm(upcast, dim=-1, keepdim=True).square_() / upcast.shape[-1]
        scale = mean_square.add_(epsilon).rsqrt_()
        ctx.save_for_backward(inputs, weight, scale)
        return weight * upcast.mul_(scale).to(inputs.dtype)

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor | None, None]:
        inputs, weight, scale = ctx.saved_tensors
        normed = inputs.float().mul_(scale)
        grad_weight = (grad * normed).sum_to_size(weight.shape) if ctx.needs_input_grad[1] else None
        grad_normed = (grad * weight).float()
        along_input = torch.linalg.vecdot(grad_normed, normed).unsqueeze(-1) / inputs.shape[-1]
        return grad_normed.addcmul_(normed, along_input, value=-1).mul_(scale).to(inputs.dtype), grad_weight, None
