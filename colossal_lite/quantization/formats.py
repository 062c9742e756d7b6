"""How a weight matrix is stored as flat codes and scales. The numbers are bitsandbytes'.

Scales are fp32 values viewed as int32, so that neither mixed precision nor `model.to(dtype)` can round them.
"""

from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor

from ..digest import partial_digest
from ..distributed.shards import chunk
from ..kernels import bnb
from ..kernels.checked import CheckedKernel, Noise

_NESTED_BLOCK = 256
# Quantizing needs some 20 bytes of scratch a weight, so it goes piece by piece.
_PIECE = {"cpu": 1 << 18, "cuda": 1 << 26}


def _ceil_div(count: int, size: int) -> int:
    return -(-count // size)


class Origin(NamedTuple):
    """What identifies a weight from before it was quantized."""

    dtype: torch.dtype
    digests: Tensor  # of the weight, and of the codes and the scales that it gave


@dataclass(frozen=True)
class WeightFormat:
    kind: str  # nf4, fp4 or int8
    rows: int
    columns: int
    block: int  # weights that share a scale
    nested: bool = False  # double quantization: the scales are 8-bit codes themselves

    @property
    def code_dtype(self) -> torch.dtype:
        return torch.int8 if self.kind == "int8" else torch.uint8

    @property
    def weights_per_code(self) -> int:
        return 1 if self.kind == "int8" else 2

    @property
    def block_count(self) -> int:
        return _ceil_div(self.rows * self.columns, self.block)

    @property
    def code_count(self) -> int:
        return _ceil_div(self.rows * self.columns, self.weights_per_code)

    @property
    def scale_count(self) -> int:
        blocks = self.block_count
        return 1 + _ceil_div(blocks, _NESTED_BLOCK) + _ceil_div(blocks, 4) if self.nested else blocks

    def encode(self, weight: Tensor, device: torch.device, group: Any = None) -> tuple[Tensor, Tensor, Origin]:
        """Codes and scales, made on `device`. With a `group`, each rank reads and makes only its own shard."""
        own = chunk(self.code_count, group)
        codes_per_block = self.block // self.weights_per_code
        first, end = own.start // codes_per_block, _ceil_div(own.stop, codes_per_block)
        codes = torch.empty(own.stop - own.start, dtype=self.code_dtype, device=device)
        absmax = torch.zeros(self.block_count, dtype=torch.float32, device=device)
        digest = torch.zeros((), dtype=torch.int64, device=device)
        blocks_per_piece = max(_PIECE[device.type] // self.block, 1)
        for block in range(first, end if len(codes) else first, blocks_per_piece):
            stop = min(block + blocks_per_piece, end)
            values = self._read_blocks(weight, block, stop).to(device)
            piece, absmax[block:stop] = self._encode_blocks(values)
            offset = block * codes_per_block - own.start
            skipped, at = max(-offset, 0), max(offset, 0)
            kept = piece[skipped : len(codes) - offset]
            codes[at : at + len(kept)] = kept
            kept_values = values[skipped * self.weights_per_code :][: len(kept) * self.weights_per_code]
            digest += partial_digest(kept_values, (own.start + at) * self.weights_per_code)
        digests = torch.stack([digest, partial_digest(codes, own.start)])
        if group is not None and group.size() > 1:
            dist.all_reduce(absmax, dist.ReduceOp.MAX, group)
            dist.all_reduce(digests, group=group)
        scales = self._encode_scales(absmax)
        origin = Origin(weight.dtype, torch.cat([digests, partial_digest(scales, 0)[None]]))
        return codes, scales[chunk(self.scale_count, group)].clone(), origin

    def decode(self, codes: Tensor, scales: Tensor, dtype: torch.dtype, rows: range | None = None) -> Tensor:
        """The matrix, or a run of its `rows`."""
        rows = range(self.rows) if rows is None else rows
        start, stop = rows.start * self.columns, rows.stop * self.columns
        if self.kind == "int8":
            dense = torch.empty(len(rows), self.columns, dtype=dtype, device=codes.device)
            absmax = self._decode_scales(scales, slice(rows.start, rows.stop))
            return torch.mul(codes[start:stop].view_as(dense), absmax[:, None] / 127, out=dense)
        if dtype == torch.float64:
            # bitsandbytes would return memory that it hasn't written.
            return self.decode(codes, scales, torch.float32, rows).double()
        first = start // self.block
        blocks = slice(first - first % _NESTED_BLOCK * self.nested, _ceil_div(stop, self.block))
        codes = codes[blocks.start * self.block // 2 : blocks.stop * self.block // 2]
        if padding := (blocks.stop - blocks.start) * self.block // 2 - len(codes):
            codes = F.pad(codes, (0, padding))
        is_fused = self.nested and _DECODE.works(codes.device, dtype, self.kind, self.block)
        dense = (_DECODE.fused if is_fused else _DECODE.plain)(self, codes, scales, dtype, blocks)
        skipped = blocks.start * self.block
        return dense.view(-1)[start - skipped : stop - skipped].view(len(rows), self.columns)

    def multiply(self, rows: Tensor, codes: Tensor, scales: Tensor, transposed: bool) -> Tensor:
        if torch.compiler.is_compiling():
            sizes = [self.rows, self.columns, self.block, int(self.nested)]
            return _opaque_multiply(rows, codes, scales, self.kind, sizes, transposed)
        dense = self.decode(codes, scales, rows.dtype)
        return rows @ (dense.T if transposed else dense)

    def _read_blocks(self, weight: Tensor, first: int, end: int) -> Tensor:
        start, stop = first * self.block, end * self.block
        row = start // self.columns
        values = weight.detach()[row : _ceil_div(stop, self.columns)].reshape(-1)
        return values[start - row * self.columns : stop - row * self.columns]

    def _encode_blocks(self, values: Tensor) -> tuple[Tensor, Tensor]:
        if self.kind == "int8":
            codes, absmax, _ = bnb.functional().int8_vectorwise_quant(values.view(-1, self.block).half())
            return codes.view(-1), absmax
        if values.dtype == torch.float64:
            values = values.float()
        codes, state = bnb.functional().quantize_4bit(values, blocksize=self.block, quant_type=self.kind)
        return codes.view(-1), state.absmax

    def _encode_scales(self, absmax: Tensor) -> Tensor:
        if not self.nested:
            return absmax.view(torch.int32)
        # The last bit of a parallel sum depends on the thread count, and that follows the rank count.
        threads = torch.get_num_threads()
        torch.set_num_threads(1)
        offset = absmax.mean()
        torch.set_num_threads(threads)
        scale_codes, state = bnb.functional().quantize_blockwise(absmax - offset, blocksize=_NESTED_BLOCK)
        return pack_nested_scales(offset, state.absmax, scale_codes)

    def _nested_parts(self, scales: Tensor, blocks: slice) -> tuple[Tensor, Tensor, Tensor]:
        """The scales' codes, the scales of those, and their offset. `blocks` start where one of the latter does."""
        floats, end = scales.view(torch.float32), 1 + _ceil_div(self.block_count, _NESTED_BLOCK)
        outer = slice(1 + blocks.start // _NESTED_BLOCK, 1 + _ceil_div(blocks.stop, _NESTED_BLOCK))
        return scales[end:].view(torch.uint8)[blocks], floats[outer], floats[0]

    def _decode_scales(self, scales: Tensor, blocks: slice) -> Tensor:
        if not self.nested:
            return scales.view(torch.float32)[blocks]
        scale_codes, outer_scales, offset = self._nested_parts(scales, blocks)
        table = bnb.dynamic_map(True, scales.device)
        centred = torch.ops.bitsandbytes.dequantize_blockwise.default(
            scale_codes, outer_scales, table, _NESTED_BLOCK, torch.float32
        )
        return centred.add_(offset)

    def _decode_blocks(self, codes: Tensor, scales: Tensor, dtype: torch.dtype, blocks: slice) -> Tensor:
        bnb.functional()
        absmax = self._decode_scales(scales, blocks)
        # Decoded as one block a row: bitsandbytes' AVX-512 kernel takes the wrong scales if a block spans two rows.
        return torch.ops.bitsandbytes.dequantize_4bit.default(
            codes, absmax, self.block, self.kind, (len(absmax), self.block), dtype
        )

    def _decode_blocks_at_once(self, codes: Tensor, scales: Tensor, dtype: torch.dtype, blocks: slice) -> Tensor:
        from ..kernels import triton_4bit

        tables = bnb.levels(self.kind, codes.device), bnb.dynamic_map(True, codes.device)
        parts = self._nested_parts(scales, blocks)
        return triton_4bit.decode(codes, parts, tables, self.block, _NESTED_BLOCK, dtype=dtype).view(-1, self.block)


def _example(noise: Noise, kind: str, block: int) -> tuple[Any, ...]:
    stored_as = WeightFormat(kind, _NESTED_BLOCK + 3, block, block, nested=True)
    sizes = stored_as.code_count, stored_as.block_count
    codes, scale_codes = ((noise(size).float() * 1e4).remainder(255.9).to(torch.uint8) for size in sizes)
    scales = pack_nested_scales(noise(1), noise(2), scale_codes)
    return stored_as, codes, scales, noise(1).dtype, slice(0, stored_as.block_count)


_DECODE = CheckedKernel(
    "4-bit decoding", WeightFormat._decode_blocks_at_once, WeightFormat._decode_blocks, _example, "triton"
)


# The compiler would notice that both passes decode the same weight, and keep it in between.
@torch.library.custom_op("colossal_lite::quantized_matmul", mutates_args=())
def _opaque_multiply(rows: Tensor, codes: Tensor, scales: Tensor, kind: str, sizes: list[int], flip: bool) -> Tensor:
    dense = WeightFormat(kind, sizes[0], sizes[1], sizes[2], bool(sizes[3])).decode(codes, scales, rows.dtype)
    return rows @ (dense.T if flip else dense)


@_opaque_multiply.register_fake
def _(rows: Tensor, codes: Tensor, scales: Tensor, kind: str, sizes: list[int], flip: bool) -> Tensor:
    return rows.new_empty(rows.shape[0], sizes[0] if flip else sizes[1])


def pack_nested_scales(offset: Tensor, outer_scales: Tensor, scale_codes: Tensor) -> Tensor:
    """The layout of doubly quantized scales: their mean, the scales of their codes, then the codes."""
    floats = torch.cat([offset.reshape(1), outer_scales]).float()
    return torch.cat([floats.view(torch.int32), F.pad(scale_codes, (0, -len(scale_codes) % 4)).view(torch.int32)])
