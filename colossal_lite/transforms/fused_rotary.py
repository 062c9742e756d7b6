"""Takes the place of a model file's `apply_rotary_pos_emb`, where that proves to compute what ours does."""

import functools
from collections.abc import Callable
from contextlib import suppress
from typing import Any

import torch
from torch import nn

from ..kernels.linear import autocast_dtype
from ..kernels.rotary import rotary
from .context import Context
from .patching import global_names, patch_globals
from .structure import is_plain_tensor

_FUNCTION = "apply_rotary_pos_emb"


def find(model: nn.Module) -> list[nn.Module]:
    return [module for module in model.modules() if _FUNCTION in global_names(module)]


def apply(attention: nn.Module, context: Context) -> str | None:
    return patch_globals(attention, {_FUNCTION: _Rotary(context, attention)})


class _Rotary:
    # Whether each row of its tables is the same values twice, which is read once.
    halves_agree: bool | None = None

    def __init__(self, context: Context, attention: nn.Module) -> None:
        self.outcome, self.name = context.outcomes["fused_rotary"], context.names[attention]

    def __call__(self, own: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        if kwargs or not _is_usual(*args) or not _agrees(own, args[0].shape[3], args[2].shape[2]):
            if self.name not in self.outcome.declined:
                self.outcome.decline(self.name, "it rotates in another way, or was given other shapes or dtypes")
            return own(*args, **kwargs)
        query, key, cos, sin = args
        # A first token's angles are all 0, which would prove nothing.
        if self.halves_agree is None and not query.is_cpu and cos.shape[1] > 1:
            self.halves_agree = torch.equal(*torch.stack([cos, sin]).chunk(2, -1))
        return rotary(query, key, cos, sin, bool(self.halves_agree))


def _is_usual(*tensors: Any) -> bool:
    if not all(map(is_plain_tensor, tensors)) or [tensor.ndim for tensor in tensors] != [4, 4, 3, 3]:
        return False
    query, key, cos, sin = tensors
    (batch, _, tokens, width), rotated = query.shape, cos.shape[2]
    fits = key.shape == (batch, key.shape[1], tokens, width) and rotated <= width and rotated % 2 == 0
    fits &= cos.shape == sin.shape and cos.shape[:2] in ((1, tokens), (batch, tokens)) and query.numel() > 0
    # Wider tables would widen the results, which autocast then rounds for attention.
    keeps_dtype = cos.dtype == query.dtype or (cos.dtype, query.dtype) == (torch.float32, autocast_dtype(query.device))
    keeps_dtype &= key.dtype == query.dtype and sin.dtype == cos.dtype
    return fits and keeps_dtype and not (cos.requires_grad or sin.requires_grad)


@functools.cache
def _agrees(function: Callable[..., Any], width: int, rotated: int) -> bool:
    generator = torch.Generator().manual_seed(0)
    shapes = (2, 4, 3, width), (2, 2, 3, width), (2, 3, rotated), (2, 3, rotated)
    # It is unknown code. Whatever goes wrong, the model keeps it.
    with suppress(Exception), torch.no_grad(), torch.autocast("cpu", enabled=False):
        inputs = [torch.randn(shape, generator=generator, dtype=torch.float32, device="cpu") for shape in shapes]
        query, key, cos, sin = inputs
        ours = rotary(query, key, cos, sin, False)
        return all(torch.allclose(*pair, atol=1e-5) for pair in zip(function(*inputs), ours, strict=True))
    return False
