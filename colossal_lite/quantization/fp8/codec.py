"""Turns fp32 values into a message of bytes and back: one fp32 scale a block, then one FP8 code a value.

Both formats are slices of an fp16. e5m2 is its top byte. e4m3, divided by 256, is an fp16 whose highest exponent bit is
clear, subnormals included. So a few integer operations convert them, several times faster than torch's CPU casts, and
on GPUs that have no FP8 instructions. A block with an inf or a NaN gets a non-finite scale, which spoils all of it.
"""

import functools
import warnings
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from .config import DEFAULT_BLOCK_SIZE, check_format

SMALLEST_SCALE = torch.finfo(torch.float32).tiny
_LARGEST_AS_HALF = {"e4m3": 448 / 256, "e5m2": 57344.0}
_SIGN = -0x8000
_ALL_BUT_HIGHEST_EXPONENT_BIT = ~0x4000
_HALF_A_CODE = 0x80


class Scratch:
    """Working memory that is kept between calls, so that it stays mapped and in the cache."""

    def __init__(self, device: torch.device) -> None:
        self.device = device
        self._buffers: dict[str, Tensor] = {}

    def get(self, name: str, size: int, dtype: torch.dtype = torch.float32) -> Tensor:
        buffer = self._buffers.get(name)
        if buffer is None or buffer.numel() < size:
            buffer = self._buffers[name] = torch.empty(size, dtype=dtype, device=self.device)
        return buffer if buffer.numel() == size else buffer[:size]


@dataclass(frozen=True)
class Codec:
    """Values are flat, fp32 and a whole number of blocks. A message is uint8 and starts on a 4-byte boundary."""

    format: str = "e4m3"
    block_size: int = DEFAULT_BLOCK_SIZE

    def __post_init__(self) -> None:
        check_format(self.format)

    def padded(self, count: int) -> int:
        return count + -count % self.block_size

    def message_size(self, count: int) -> int:
        count = self.padded(count)
        return 4 * (count // self.block_size) + count + -count % 4

    def encode(self, values: Tensor, message: Tensor, scratch: Scratch) -> None:
        blocks = values.view(-1, self.block_size)
        scales, codes = self._parts(message, blocks.shape[0])
        if values.is_cuda and (encoded := _run_fused(encode_blocks, blocks, self.format)) is not None:
            scales.copy_(encoded[0])
            codes.copy_(encoded[1])
            return
        wide = scratch.get("wide", values.numel()).view_as(blocks)
        bits = scratch.get("bits", values.numel(), torch.int16).view_as(blocks)
        # Magnitudes order as their bits do, with NaN on top, and the integer maximum is the faster one.
        torch.amax(torch.abs(blocks, out=wide).view(torch.int32), 1, keepdim=True, out=scales.view(torch.int32))
        scales.mul_(1 / _LARGEST_AS_HALF[self.format]).clamp_min_(SMALLEST_SCALE)
        bits.view(torch.float16).copy_(torch.div(blocks, scales, out=wide))
        if self.format == "e4m3":
            signs = scratch.get("signs", values.numel(), torch.int16).view_as(blocks)
            torch.bitwise_and(bits, _SIGN, out=signs)
            torch.add(signs, bits, alpha=2, out=bits)
        codes.copy_(bits.add_(_HALF_A_CODE).bitwise_right_shift_(8))

    def decode(self, message: Tensor, out: Tensor, scratch: Scratch, *, weight: float = 1, add: bool = False) -> None:
        """Writes `weight` times the message's values to `out`, or adds them to it."""
        blocks = out.view(-1, self.block_size)
        scales, codes = self._parts(message, blocks.shape[0])
        if weight != 1:
            scales = scales * weight
        if out.is_cuda and _run_fused(decode_blocks, scales, codes, blocks, self.format, add) is not None:
            return
        bits = scratch.get("bits", out.numel(), torch.int16).view_as(blocks).copy_(codes)
        if self.format == "e4m3":
            bits.mul_(128).bitwise_and_(_ALL_BUT_HIGHEST_EXPONENT_BIT)
        else:
            bits.mul_(256)
        if add:
            blocks.addcmul_(scratch.get("wide", out.numel()).view_as(blocks).copy_(bits.view(torch.float16)), scales)
        else:
            blocks.copy_(bits.view(torch.float16)).mul_(scales)

    def _parts(self, message: Tensor, blocks: int) -> tuple[Tensor, Tensor]:
        scales = message[: 4 * blocks].view(torch.float32).view(blocks, 1)
        codes = message[4 * blocks : (4 + self.block_size) * blocks].view(torch.int8).view(blocks, self.block_size)
        return scales, codes


def encode_blocks(blocks: Tensor, fp8_format: str) -> tuple[Tensor, Tensor]:
    """`Codec.encode` without buffers, for torch.compile to fuse."""
    scales = (blocks.abs().amax(1, keepdim=True) * (1 / _LARGEST_AS_HALF[fp8_format])).clamp_min(SMALLEST_SCALE)
    bits = (blocks / scales).to(torch.float16).view(torch.int16).to(torch.int32)
    if fp8_format == "e4m3":
        bits = (bits & _SIGN) + (bits & 0x3FFF) * 2
    return scales, ((bits + _HALF_A_CODE) >> 8).to(torch.int8)


def decode_blocks(scales: Tensor, codes: Tensor, out: Tensor, fp8_format: str, add: bool) -> Tensor:
    """`Codec.decode` without buffers, for torch.compile to fuse."""
    bits = codes.to(torch.int32)
    bits = (bits * 128) & _ALL_BUT_HIGHEST_EXPONENT_BIT if fp8_format == "e4m3" else bits * 256
    values = bits.to(torch.int16).view(torch.float16).float() * scales
    return out.add_(values) if add else out.copy_(values)


_compiler_failed = False


@functools.cache
def _compiled(function: Callable[..., Any]) -> Callable[..., Any]:
    return torch.compile(function, dynamic=True)


def can_fuse(device: torch.device) -> bool:
    return _run_fused(encode_blocks, torch.ones(2, DEFAULT_BLOCK_SIZE, device=device), "e4m3") is not None


def _run_fused(function: Callable[..., Any], *args: Any) -> Any:
    """The result of the compiled `function`, or None where it cannot be compiled."""
    global _compiler_failed
    if _compiler_failed:
        return None
    try:
        # Detached, a view is compiled for its own shape alone, and not for that of the buffer behind it too.
        return _compiled(function)(*(arg.detach() if isinstance(arg, Tensor) else arg for arg in args))
    except torch.OutOfMemoryError:
        raise
    except Exception as error:
        _compiler_failed = True
        warnings.warn(f"FP8 communication uses its slower, unfused codec: torch.compile said {error}", stacklevel=2)
        return None
