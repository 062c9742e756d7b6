"""Attention sample by sample for a packed row, in place of one dense mask over all of it.

transformers still builds the mask. Where that turns out to be causal blocks on the diagonal, the blocks are run apart,
so the cost grows with the square of each sample's length and not of the row's.
"""

from typing import Any

import torch
from torch import Tensor, nn

from ..quantization.matmul import autocast_dtype
from . import tiled_attention
from .fused_attention import fused_attention
from .structure import is_pretrained_model

# transformers looks for "sdpa" in the name to decide what the model must support.
_NAME = "colossal_lite_sdpa"


def apply_packed_attention(model: nn.Module) -> None:
    for module in model.modules():
        if is_pretrained_model(module):
            _switch_over(module)


def _switch_over(model: Any) -> None:
    from transformers import AttentionInterface, AttentionMaskInterface

    config = model.config
    is_plain_decoder = model.can_generate() and not (config.sub_configs or config.is_encoder_decoder)
    if is_plain_decoder and model._supports_attention_backend and config._attn_implementation == "sdpa":
        AttentionInterface.register(_NAME, _attend)
        AttentionMaskInterface.register(_NAME, _make_mask)
        config._attn_implementation = _NAME


def _make_mask(*args: Any, **kwargs: Any) -> Tensor | None:
    from transformers.masking_utils import sdpa_mask

    mask = sdpa_mask(*args, **kwargs)
    if mask is not None and len(mask) == 1 and mask.shape[2] == mask.shape[3] and not torch.compiler.is_compiling():
        mask.sample_lengths = _block_lengths(mask[0, 0])
    return mask


def _block_lengths(allowed: Tensor) -> Tensor | None:
    starts_sample = torch.cat([allowed.new_ones(1), ~allowed.diagonal(-1)])
    sample = starts_sample.cumsum(0)
    if not torch.equal(allowed, (sample[:, None] == sample).tril_()):
        return None
    return sample.cpu().unique_consecutive(return_counts=True)[1]


def _attend(
    module: nn.Module, query: Tensor, key: Tensor, value: Tensor, attention_mask: Tensor | None, **kwargs: Any
) -> tuple[Tensor, None]:
    lengths = getattr(attention_mask, "sample_lengths", None)
    is_causal = getattr(module, "is_causal", True) if kwargs.get("is_causal") is None else kwargs["is_causal"]
    is_one_sample = attention_mask is None and is_causal and query.shape[2] == key.shape[2]
    is_plain = kwargs.get("position_bias") is None and kwargs.get("softcap") is None
    if not is_plain or (lengths is None and not is_one_sample):
        return fused_attention(module, query, key, value, attention_mask, **kwargs)
    dtype = autocast_dtype(query.device) or value.dtype
    if tiled_attention.suits(query.device, dtype) and not kwargs.get("dropout"):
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
