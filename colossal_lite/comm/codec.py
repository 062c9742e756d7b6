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
_MAGNITUDE = 0x3FFF
_ALL_BUT_HIGHEST_EXPONENT_BIT = ~0x4000
_HALF_A_CODE = 0x80


class Scratch(dict[Any, Tensor]):
    """Working memory that is kept between calls, so that it stays mapped and in a CPU's cache."""

    def take(self, name: Any, size: int, dtype: torch.dtype, device: torch.device) -> Tensor:
        if name not in self or len(self[name]) < size:
            self[name] = torch.empty(size, dtype=dtype, device=device)
        return self[name][:size]


@dataclass(frozen=True)
class Codec:
    """Values are flat, fp32 and a whole number of blocks. A message is uint8 and starts on a 4-byte boundary.

    Rows of values make rows of messages, in one call.
    """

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
        blocks = values.unflatten(-1, (-1, self.block_size))
        encoded = _run(encode_blocks, scratch, blocks, self.format)
        for part, new in zip(self._parts(message, blocks.shape[-2]), encoded, strict=True):
            part.copy_(new)

    def decode(self, message: Tensor, out: Tensor, scratch: Scratch, *, weight: float = 1, add: bool = False) -> None:
        """Writes `weight` times the message's values to `out`, or adds them to it."""
        blocks = out.unflatten(-1, (-1, self.block_size))
        scales, codes = self._parts(message, blocks.shape[-2])
        _run(decode_blocks, scratch, blocks, scales if weight == 1 else scales * weight, codes, self.format, add)

    def _parts(self, message: Tensor, blocks: int) -> tuple[Tensor, Tensor]:
        scales, codes = message[..., : 4 * blocks], message[..., 4 * blocks : (4 + self.block_size) * blocks]
        return scales.view(torch.float32).unsqueeze(-1), codes.view(torch.int8).unflatten(-1, (blocks, self.block_size))


def encode_blocks(scratch: Scratch | None, blocks: Tensor, fp8_format: str) -> tuple[Tensor, Tensor]:
    """The scales, and the codes as int16."""
    floats = _room(scratch, blocks, torch.float32)
    # Magnitudes order as their bits do, with NaN on top, and the integer maximum is the faster one.
    largest = torch.abs(blocks, out=floats).view(torch.int32).amax(-1, keepdim=True).view(torch.float32)
    scales = (largest * (1 / _LARGEST_AS_HALF[fp8_format])).clamp_min_(SMALLEST_SCALE)
    bits = _room(scratch, blocks, torch.float16).copy_(torch.div(blocks, scales, out=floats)).view(torch.int16)
    if fp8_format == "e4m3":
        bits.add_(torch.bitwise_and(bits, _MAGNITUDE, out=_room(scratch, blocks, torch.int16)))
    return scales, bits.add_(_HALF_A_CODE).bitwise_right_shift_(8)


def decode_blocks(scratch: Any, blocks: Tensor, scales: Tensor, codes: Tensor, fp8_format: str, add: bool) -> None:
    bits = _room(scratch, blocks, torch.int16).copy_(codes)
    bits = bits.mul_(128).bitwise_and_(_ALL_BUT_HIGHEST_EXPONENT_BIT) if fp8_format == "e4m3" else bits.mul_(256)
    if add:
        blocks.addcmul_(_room(scratch, blocks, torch.float32).copy_(bits.view(torch.float16)), scales)
    else:
        blocks.copy_(bits.view(torch.float16)).mul_(scales)


def _room(scratch: Scratch | None, like: Tensor, dtype: torch.dtype) -> Tensor:
    if scratch is None:
        return torch.empty_like(like, dtype=dtype)
    return scratch.take(dtype, like.numel(), dtype, like.device).view_as(like)


_compiler_failed = False


@functools.cache
def _compiled(function: Callable[..., Any]) -> Callable[..., Any]:
    return torch.compile(function, dynamic=True)


def can_fuse(device: torch.device) -> bool:
    _run(encode_blocks, Scratch(), torch.ones(2, DEFAULT_BLOCK_SIZE, device=device), "e4m3")
    return not _compiler_failed


def _is_fused(device: torch.device) -> bool:
    return device.type == "cuda" and not _compiler_failed


def _run(function: Callable[..., Any], scratch: Scratch, *args: Any) -> Any:
    """On a GPU as one compiled kernel that needs no scratch, where torch.compile can build one."""
    global _compiler_failed
    if _is_fused(args[0].device):
        try:
            # Detached, a view is compiled for its own shape alone, and not for that of the buffer behind it too.
            return _compiled(function)(None, *(arg.detach() if isinstance(arg, Tensor) else arg for arg in args))
        except torch.OutOfMemoryError:
            raise
        except Exception as error:
            _compiler_failed = True
            warnings.warn(f"FP8 communication uses its slower, unfused codec: torch.compile said {error}", stacklevel=2)
    return function(scratch, *args)
