"""The 8-bit formats that AnalysisAdam compares.

Each takes this rank's part of a moment, flat, and returns its codes and the values that they stand for. Scales and
quantiles are those of the whole parameter, so the number of ranks does not change the result.
"""

import math
from collections.abc import Callable

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor

from ..distributed.shards import first_element, reduce_over_shards, shard_count
from ..kernels.bnb import dynamic_map, functional
from .moments import BLOCK_SIZE, block_count

_QUANTILE_SAMPLES = 2**16

# (moment, whether it can be negative) -> (codes, values)
UserScheme = Callable[[Tensor, bool], tuple[Tensor, Tensor]]


def _dynamic_blockwise(moment: Tensor, signed: bool, parameter: Tensor) -> tuple[Tensor, Tensor]:
    """What Adam8bit does, by the same kernel."""
    first_block, before = divmod(first_element(parameter), BLOCK_SIZE)
    after = -(before + len(moment)) % BLOCK_SIZE
    padded = F.pad(moment, (before, after))
    if shard_count(parameter) > 1:
        # A block may straddle ranks. Padding it with its true maximum makes the kernel choose the true scale.
        absmax = moment.new_zeros(block_count(parameter.numel()))
        blocks = slice(first_block, first_block + len(padded) // BLOCK_SIZE)
        absmax[blocks] = padded.view(-1, BLOCK_SIZE).abs().amax(1)
        absmax = reduce_over_shards(absmax, parameter, dist.ReduceOp.MAX)[blocks]
        if len(moment) == 0:
            return moment.long(), moment
        padded[:before], padded[before + len(moment) :] = absmax[0], absmax[-1]
    code_map = dynamic_map(signed, moment.device)
    codes, quantization = functional().quantize_blockwise(padded, code=code_map, blocksize=BLOCK_SIZE)
    ours = slice(before, before + len(moment))
    return codes[ours], functional().dequantize_blockwise(codes, quantization)[ours]


def _dynamic(moment: Tensor, signed: bool, parameter: Tensor) -> tuple[Tensor, Tensor]:
    return _nearest(moment, dynamic_map(signed, moment.device) * _absmax(moment, parameter))


def _linear(moment: Tensor, signed: bool, parameter: Tensor) -> tuple[Tensor, Tensor]:
    # 255 signed levels, so that zero is one of them.
    zero, top = (127, 127) if signed else (0, 255)
    spacing = (_absmax(moment, parameter) / top).clamp_min(torch.finfo(torch.float32).tiny)
    levels = (moment / spacing).nan_to_num_().round_().clamp_(-zero, top)
    return (levels + zero).int(), levels * spacing


def _quantile(moment: Tensor, signed: bool, parameter: Tensor) -> tuple[Tensor, Tensor]:
    """Levels at the middles of 256 equally likely ranges, estimated from evenly spaced elements."""
    stride = -(-parameter.numel() // _QUANTILE_SAMPLES)
    while math.gcd(stride, parameter.shape[1:].numel()) != 1:  # Else some columns would never be drawn.
        stride += 1
    start = first_element(parameter)
    ours, position = moment[-start % stride :: stride], -(-start // stride)
    sample = moment.new_zeros(-(-parameter.numel() // stride))
    sample[position : position + len(ours)] = ours
    sample = reduce_over_shards(sample, parameter).sort().values
    return _nearest(moment, sample[(2 * torch.arange(256, device=moment.device) + 1) * len(sample) // 512])


def _absmax(moment: Tensor, parameter: Tensor) -> Tensor:
    ours = moment.abs().max() if len(moment) else moment.new_zeros(())
    return reduce_over_shards(ours, parameter, dist.ReduceOp.MAX)


def _nearest(moment: Tensor, levels: Tensor) -> tuple[Tensor, Tensor]:
    codes = torch.bucketize(moment, (levels[:-1] + levels[1:]) / 2, out_int32=True)
    return codes, levels.index_select(0, codes)


SCHEMES = {"dynamic-blockwise": _dynamic_blockwise, "dynamic": _dynamic, "linear": _linear, "quantile": _quantile}


def apply_scheme(function: str | UserScheme, moment: Tensor, signed: bool, parameter: Tensor) -> tuple[Tensor, Tensor]:
    """One of ours by name, or the user's, which gets this rank's rows and has its result checked."""
    if isinstance(function, str):
        return SCHEMES[function](moment.view(-1), signed, parameter)
    if moment.numel() == 0:
        return moment.flatten().long(), moment.flatten()
    result = function(moment.clone(), signed)  # A copy, so that it cannot change the training.
    if not (
        isinstance(result, tuple | list)
        and len(result) == 2
        and all(isinstance(tensor, Tensor) and tensor.shape == moment.shape for tensor in result)
        and result[0].dtype == torch.uint8
    ):
        raise ValueError(
            "bnb_analysis(moment, signed) must return (codes, values): a uint8 tensor and the floats that it stands "
            "for, both in the moment's shape."
        )
    return result[0].flatten(), result[1].flatten().float()
