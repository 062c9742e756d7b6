"""torch.distributed's collectives with a quarter of the bytes, and the casts, under ColossalAI's names."""

import functools
from collections.abc import Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from ..cluster import require_launch
from .codec import SMALLEST_SCALE, Codec
from .config import check_format
from .exchange import Exchange
from .lane import Handle, Lane
from .rows import copy_all

_FP8_DTYPES = {"e4m3": torch.float8_e4m3fn, "e5m2": torch.float8_e5m2}
FLOAT_DTYPES = (torch.float32, torch.bfloat16, torch.float16, torch.float64)


def cast_to_fp8(inp: Tensor, fp8_format: str = "e4m3", per_channel_scale: bool = False) -> tuple[Tensor, Tensor]:
    """Returns a float8 tensor and the fp32 factor that restores it: one in all, or one for each row."""
    check_format(fp8_format)
    _check_floats(inp)
    dtype, values = _FP8_DTYPES[fp8_format], inp.detach().float()
    rows = values if per_channel_scale else values.reshape(1, values.numel())
    largest = rows.abs().amax(-1) if rows.numel() else rows.new_zeros(rows.shape[:-1])
    scale_inv = (largest / torch.finfo(dtype).max).clamp_min(SMALLEST_SCALE)
    return (rows / scale_inv.unsqueeze(-1)).to(dtype).reshape(inp.shape), scale_inv


def cast_from_fp8(inp: Tensor, scale_inv: Tensor, ret_type: torch.dtype, per_channel_scale: bool = False) -> Tensor:
    """Undoes `cast_to_fp8`."""
    if inp.dtype not in _FP8_DTYPES.values():
        raise TypeError(f"cast_from_fp8() takes the float8 tensor that cast_to_fp8() returned, got {inp.dtype}.")
    shape = torch.Size((*inp.shape[:-1], 1) if per_channel_scale and inp.ndim else ())
    if scale_inv.numel() != shape.numel():
        raise ValueError(
            f"Expected {shape.numel()} scale(s), got {scale_inv.numel()}. "
            "Pass the same per_channel_scale as to cast_to_fp8()."
        )
    return (inp.float() * scale_inv.reshape(shape)).to(ret_type)


def all_reduce_fp8(
    tensor: Tensor,
    fp8_format: str = "e4m3",
    op: Any = dist.ReduceOp.SUM,
    group: dist.ProcessGroup | None = None,
    async_op: bool = False,
) -> Handle | None:
    """Sums or averages `tensor` over the group, in place. Every rank ends with the same bits."""
    if exchange := _checked(group, fp8_format, async_op, tensor):
        flat = _flat(tensor)
        return _deliver(exchange, exchange.all_reduce(flat, weight_of(op, exchange.group.size())), [tensor], [flat])
    return None


def reduce_scatter_fp8(
    output: Tensor,
    input_list: Sequence[Tensor],
    group: dist.ProcessGroup | None = None,
    fp8_format: str = "e4m3",
    async_op: bool = False,
) -> Handle | None:
    """Makes `output` on the group's rank r the sum of every rank's `input_list[r]`."""
    if exchange := _checked(group, fp8_format, async_op, output, *input_list):
        _check_list("input_list", input_list, "output", output, exchange.group)
        flat, *parts = map(_flat, (output, *input_list))
        return _deliver(exchange, exchange.reduce_scatter(flat, parts, 1), [output], [flat])
    return None


def all_gather_fp8(
    output_list: Sequence[Tensor],
    input_: Tensor,
    group: dist.ProcessGroup | None = None,
    fp8_format: str = "e4m3",
    async_op: bool = False,
) -> Handle | None:
    """Fills `output_list[r]` with `input_` of the group's rank r. A rank's own entry is rounded like the others."""
    if exchange := _checked(group, fp8_format, async_op, input_, *output_list):
        _check_list("output_list", output_list, "input_", input_, exchange.group)
        source, *flats = map(_flat, (input_.to(output_list[exchange.group.rank()].dtype), *output_list))
        return _deliver(exchange, exchange.all_gather(flats, source), output_list, flats)
    return None


def _checked(group: Any, fp8_format: str, async_op: bool, *tensors: Tensor) -> Exchange | None:
    codec = Codec(fp8_format)
    _check_floats(*tensors)
    return None if (group := member_group(group)) is None else Exchange(group, codec, async_op)


def member_group(group: dist.ProcessGroup | None) -> dist.ProcessGroup | None:
    """The group meant, or None on a rank outside it, for which a collective does nothing, as in torch."""
    require_launch("An FP8 collective")
    return None if group == dist.GroupMember.NON_GROUP_MEMBER else group or dist.group.WORLD


def hook_group(state: Any, group: Any = None) -> dist.ProcessGroup:
    """`group`, else the one that the hook's state is or has, else all ranks."""
    if group is None:
        group = state if isinstance(state, dist.ProcessGroup) else getattr(state, "process_group", None)
    if (group := member_group(group)) is None:
        raise ValueError("This rank is not in the hook's process group. Pass the group that wraps the model.")
    return group


def weight_of(op: Any, ranks: int) -> float:
    """What `op` multiplies the sum by."""
    if op == dist.ReduceOp.SUM:
        return 1
    if op == dist.ReduceOp.AVG:
        return 1 / ranks
    if isinstance(op, dist.ReduceOp) and op == dist.ReduceOp.PREMUL_SUM:
        return float(op.__getstate__()[1])  # type: ignore[index]
    raise ValueError(f"FP8 reductions take ReduceOp.SUM or ReduceOp.AVG, got {op}. Use torch.distributed for others.")


def _check_floats(*tensors: Tensor) -> None:
    for tensor in tensors:
        if tensor.dtype not in FLOAT_DTYPES or tensor.layout != torch.strided:
            raise TypeError(
                f"FP8 rounds dense fp32, bf16, fp16 or fp64 tensors, got {tensor.dtype} ({tensor.layout}). "
                "Send it with torch.distributed."
            )
        if tensor.device != tensors[0].device:
            raise ValueError(f"Got tensors on {tensors[0].device} and on {tensor.device}. Move them to one device.")


def _check_list(name: str, tensors: Sequence[Tensor], own_name: str, own: Tensor, group: dist.ProcessGroup) -> None:
    if len(tensors) != group.size():
        raise ValueError(f"{name} needs one tensor for each of the group's {group.size()} ranks, got {len(tensors)}.")
    if (expected := tensors[group.rank()].numel()) != own.numel():
        raise ValueError(f"{own_name} has {own.numel()} elements, but needs the {expected} of {name}[{group.rank()}].")


def _flat(tensor: Tensor) -> Tensor:
    return tensor.detach().contiguous().view(-1)


def _deliver(exchange: Exchange, handle: Handle, outputs: Sequence[Tensor], flats: Sequence[Tensor]) -> Handle | None:
    """Copies results to the outputs that are strided, for which `flats` holds a copy and not a view."""
    if strided := [(out, flat) for out, flat in zip(outputs, flats, strict=True) if not out.is_contiguous()]:
        targets, results = [out.detach() for out, _ in strided], [flat.view(out.shape) for out, flat in strided]
        lane, copy_back = Lane.of(exchange.group, flats[0].device), functools.partial(copy_all, targets, results)
        # Its one round is to wait for the collective.
        handle = lane.run([iter([[handle]])], targets + results, handle.bytes_sent, exchange.async_op, copy_back)
    return handle if exchange.async_op else None
