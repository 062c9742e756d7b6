"""Doubly quantized 4-bit weights to a dense matrix in one launch, where bitsandbytes takes three.

The plain version is in `quantization/formats.py`. This module needs Triton.
"""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

_WEIGHTS_A_PROGRAM = 2048


@triton.jit
def decode_kernel(  # type: ignore[no-untyped-def]
    codes,
    scale_codes,
    outer_scales,
    offset,
    levels,
    scale_levels,
    dense,
    block_count,
    block_size: tl.constexpr,
    nested_size: tl.constexpr,
    blocks_a_program: tl.constexpr,
):
    # A matrix may have more than 2^31 weights.
    blocks = tl.program_id(0).to(tl.int64) * blocks_a_program + tl.arange(0, blocks_a_program)[:, None]
    is_inside = blocks < block_count
    scales = tl.load(scale_levels + tl.load(scale_codes + blocks, is_inside, 0).to(tl.int32))
    scales = scales * tl.load(outer_scales + blocks // nested_size, is_inside, 0.0) + tl.load(offset)
    pairs = tl.load(codes + blocks * (block_size // 2) + tl.arange(0, block_size // 2)[None, :], is_inside, 0)
    pairs = pairs.to(tl.int32)
    weights = tl.interleave(tl.load(levels + (pairs >> 4)), tl.load(levels + (pairs & 15))) * scales
    tl.store(dense + blocks * block_size + tl.arange(0, block_size)[None, :], weights, is_inside)


def decode(codes: Tensor, scales: tuple[Tensor, ...], tables: tuple[Tensor, ...], *sizes: int, dtype: Any) -> Tensor:
    """`scales` are their codes, the scales of those, and their offset. `sizes` are those of both kinds of block."""
    (block_size, nested_size), block_count = sizes, len(scales[0])
    dense = torch.empty(block_count * block_size, dtype=dtype, device=codes.device)
    each = max(_WEIGHTS_A_PROGRAM // block_size, 1)
    # A fused multiply-add would round the scales otherwise than bitsandbytes does.
    decode_kernel[(triton.cdiv(block_count, each),)](
        codes, *scales, *tables, dense, block_count, block_size, nested_size, each, enable_fp_fusion=False
    )
    return dense
