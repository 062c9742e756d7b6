"""Attention sample by sample for a packed row, in place of one dense mask over all of it.

transformers still builds the mask. Where that turns out to be causal blocks on the diagonal, the blocks are run apart,
so the cost grows with the square of each sample's length and not of the row's.
"""

import copy
import functools
from typing import Any

import torch
from torch import Tensor, nn

from .._compat import no_torch_function
from ..kernels import tiled_attention
from ..kernels.fused_attention import fused_attention
from ..kernels.linear import autocast_dtype
from .context import Context
from .structure import is_pretrained_model


def find(model: Any) -> list[nn.Module]:
    """Not the body inside a model that has the same config, and so the same attention."""
    models = [module for module in model.modules() if is_pretrained_model(module)]
    bodies = {child for outer in models for child in outer.children() if vars(child).get("config") is outer.config}
    return [module for module in models if module.can_generate() or module not in bodies]


def apply(model: Any, context: Context) -> str | None:
    from transformers import AttentionInterface, AttentionMaskInterface

    tiles = context.tuned_for == "cpu" and tiled_attention.is_faster_here()
    # transformers looks for "sdpa" in the name to decide what the model must support.
    name = "colossal_lite_sdpa" + "_tiled" * tiles
    shared = model.config
    if not model.can_generate() or shared.sub_configs or shared.is_encoder_decoder:
        return "it isn't a plain decoder"
    if not model._supports_attention_backend or shared._attn_implementation not in ("sdpa", name):
        return f"its attention is {shared._attn_implementation}, or can't be replaced"
    AttentionInterface.register(name, functools.partial(_attend, tiles))
    AttentionMaskInterface.register(name, _make_mask)
    # Another model may have been built from the same config.
    own = copy.copy(shared)
    own._attn_implementation = name
    for module in [*model.modules(), *(outer for outer in context.names if model in set(outer.modules()))]:
        vars(module).update({key: own for key, value in vars(module).items() if value is shared})
    return None


class _PackedMask(Tensor):
    """A mask that knows its blocks. Whatever a model computes from it is a plain tensor, which doesn't."""

    __torch_function__ = no_torch_function
    sample_lengths: Tensor | None = None


def _make_mask(*args: Any, **kwargs: Any) -> Tensor | None:
    from transformers.masking_utils import sdpa_mask

    mask = sdpa_mask(*args, **kwargs)
    is_one_row = mask is not None and len(mask) == 1 and mask.shape[2] == mask.shape[3]
    if is_one_row and not torch.compiler.is_compiling() and (lengths := _block_lengths(mask[0, 0])) is not None:
        mask = mask.as_subclass(_PackedMask)
        mask.sample_lengths = lengths
    return mask


def _block_lengths(allowed: Tensor) -> Tensor | None:
    starts_sample = torch.cat([allowed.new_ones(1), ~allowed.diagonal(-1)])
    sample = starts_sample.cumsum(0)
    if not torch.equal(allowed, (sample[:, None] == sample).tril_()):
        return None
    return sample.cpu().unique_consecutive(return_counts=True)[1]


def _attend(
    tiles: bool, module: Any, query: Tensor, key: Tensor, value: Tensor, attention_mask: Tensor | None, **kwargs: Any
) -> tuple[Tensor, None]:
    lengths = getattr(attention_mask, "sample_lengths", None)
    is_causal = getattr(module, "is_causal", True) if kwargs.get("is_causal") is None else kwargs["is_causal"]
    is_one_sample = attention_mask is None and is_causal and query.shape[2] == key.shape[2]
    is_plain = kwargs.get("position_bias") is None and kwargs.get("softcap") is None
    if not is_plain or (lengths is None and not is_one_sample):
        return fused_attention(module, query, key, value, attention_mask, **kwargs)
    dtype = autocast_dtype(query.device) or value.dtype
    if tiles and query.is_cpu and dtype == torch.bfloat16 and not kwargs.get("dropout"):
        lengths = torch.full((1,), query.shape[2], device="cpu") if lengths is None else lengths
        scale = kwargs.get("scaling") or query.shape[3] ** -0.5
        output = tiled_attention.tiled_attention(query.to(dtype), key.to(dtype), value.to(dtype), lengths, scale)
        return output.transpose(1, 2), None
    if lengths is None:
        return fused_attention(module, query, key, value, None, **kwargs)
    return _attend_to_each(module, (query, key, value), lengths, kwargs | {"is_causal": True}), None


# Compiled, each new set of lengths would need a new graph.
@torch.compiler.disable
def _attend_to_each(module: nn.Module, inputs: tuple[Tensor, ...], lengths: Tensor, options: dict[str, Any]) -> Tensor:
    samples = zip(*(tensor.split(lengths.tolist(), dim=2) for tensor in inputs), strict=True)
    return torch.cat([fused_attention(module, q, k, v, None, **options)[0] for q, k, v in samples], dim=1)
