"""The rotary embedding of queries and keys as one autograd function, which keeps only the tables.

The plain version is `x * cos + rotate_half(x) * sin`. Queries and keys are (batch, heads, tokens, width). The tables
are (batch or 1, tokens, rotated width), and the rest of a head passes unchanged.
"""

from typing import Any

import torch
from torch import Tensor

from .._compat import foreach_copy_, is_batched
from . import liger
from .checked import CheckedKernel, Noise


def rotary(query: Tensor, key: Tensor, cos: Tensor, sin: Tensor, halves_agree: bool) -> tuple[Tensor, Tensor]:
    """In the queries' dtype. `halves_agree` says that a table's row is the same values twice."""
    return _Rotary.apply(query, key, cos, sin, halves_agree, False)


class _Rotary(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, query: Tensor, key: Tensor, cos: Tensor, sin: Tensor, *options: bool) -> tuple[Tensor, ...]:
        halves_agree, backward = ctx.options = options
        ctx.save_for_backward(cos, sin)
        settings = query.shape[1], key.shape[1], query.shape[3], cos.shape[2], cos.dtype, backward
        rotate = KERNEL.choose(query.device, query.dtype, *settings) if halves_agree else _rotate
        # They may be views, which autograd would let nobody write to.
        return tuple(output.detach() for output in rotate(query, key, cos, sin, backward))

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        halves_agree, backward = ctx.options
        if any(map(is_batched, grads)):
            return *(_rotate_out_of_place(grad, *ctx.saved_tensors, not backward) for grad in grads), *[None] * 4
        return *_Rotary.apply(*grads, *ctx.saved_tensors, halves_agree, not backward), None, None, None, None


def _by_token(like: Tensor) -> Tensor:
    """Empty, with each token's heads side by side in memory, as the projections and the attention kernels have them."""
    return like.new_empty(like.transpose(1, 2).shape).transpose(1, 2)


def _rotate(query: Tensor, key: Tensor, cos: Tensor, sin: Tensor, backward: bool) -> tuple[Tensor, ...]:
    width, sign = cos.shape[2], 1 if backward else -1
    first_sin, second_sin = sin[:, None].chunk(2, -1)[:: -1 if backward else 1]

    def rotated(tensor: Tensor) -> Tensor:
        # Summed in the tables' dtype if that is wider, and rounded once.
        output = _by_token(tensor) if cos.dtype == tensor.dtype else _by_token(cos.new_empty(()).expand_as(tensor))
        first, second = torch.mul(tensor[..., :width], cos[:, None], out=output[..., :width]).chunk(2, -1)
        first.addcmul_(tensor[..., width // 2 : width], first_sin, value=sign)
        second.addcmul_(tensor[..., : width // 2], second_sin, value=-sign)
        if width < tensor.shape[3]:
            output[..., width:] = tensor[..., width:]
        return output.to(tensor.dtype)

    return rotated(query), rotated(key)


def _rotate_out_of_place(tensor: Tensor, *others: Any) -> Tensor:
    (cos, sin, backward), half = others, others[0].shape[2] // 2
    first, second, rest = tensor.split([half, half, tensor.shape[3] - 2 * half], -1)
    (first_cos, second_cos), (upper, lower) = cos[:, None].chunk(2, -1), sin[:, None].chunk(2, -1)
    upper, lower = (-lower, -upper) if backward else (upper, lower)
    return torch.cat([first * first_cos - second * upper, second * second_cos + first * lower, rest], -1)


def _rotate_fused(query: Tensor, key: Tensor, cos: Tensor, sin: Tensor, backward: bool) -> tuple[Tensor, ...]:
    # On copies: others may hold the inputs, or the incoming gradients.
    copies = _by_token(query), _by_token(key)
    foreach_copy_(list(copies), [query, key])
    return liger.rotate(*copies, cos, sin, backward)


def _example(noise: Noise, heads: int, key_heads: int, width: int, rotated: int, *others: Any) -> tuple[Any, ...]:
    (table_dtype, backward), angles = others, noise(2, 5, rotated // 2).repeat(1, 1, 2)
    tables = angles.cos().to(table_dtype), angles.sin().to(table_dtype)
    return *(noise(2, 5, count, width).transpose(1, 2) for count in (heads, key_heads)), *tables, backward


KERNEL = CheckedKernel("rotary embedding", _rotate_fused, _rotate, _example, liger.PACKAGE)
