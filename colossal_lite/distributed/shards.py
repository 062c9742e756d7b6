"""A tensor's local part. Treats plain tensors and DTensors alike, along whichever dimensions those are split.

A weight of another stage of a pipeline has a part with no rows.
"""

import math
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed.tensor import DTensor

from .._compat import with_local_part
from .stages import Absent

# Where a part lies in the whole: an index with a slice for each dimension.
Region = tuple[slice, ...]


def local(tensor: Tensor) -> Tensor:
    """The part that this rank holds, detached. Writing to it writes to `tensor`."""
    if isinstance(tensor, Absent):
        return torch.empty((0, *tensor.shape[1:]), dtype=tensor.dtype, device=tensor.device)
    if isinstance(tensor, DTensor):
        with torch.no_grad():
            tensor = tensor.to_local()
    return tensor.detach()


def region_at(offset: Any, shape: Any) -> Region:
    return tuple(slice(start, start + length) for start, length in zip(offset, shape, strict=True))


def local_region(tensor: Tensor) -> Region:
    """Which part of the whole `local(tensor)` is. It may be empty."""
    if not isinstance(tensor, DTensor):
        return region_at([0] * tensor.ndim, local(tensor).shape)
    (part,) = tensor.__create_chunk_list__()
    return region_at(part.offsets, part.sizes)


def first_element(tensor: Tensor) -> int:
    """Where the local part begins in the flattened whole."""
    return sum(part.start * tensor.shape[dim + 1 :].numel() for dim, part in enumerate(local_region(tensor)))


def chunk(length: int, group: dist.ProcessGroup | None) -> slice:
    """This rank's share of a dimension that is yet to be split over `group`, as `torch.chunk` would."""
    rank, each = (0, length) if group is None else (group.rank(), -(-length // group.size()))
    return slice(min(rank * each, length), min((rank + 1) * each, length))


def shard_groups(tensor: Tensor) -> tuple[dist.ProcessGroup, ...]:
    """One for each dimension of the mesh over which `tensor` is split. Together their ranks hold one copy of it."""
    if not isinstance(tensor, DTensor):
        return ()
    return tuple(tensor.device_mesh.get_group(dim) for dim, p in enumerate(tensor.placements) if not p.is_replicate())


def shard_count(tensor: Tensor) -> int:
    return math.prod(group.size() for group in shard_groups(tensor))


def reduce_over_shards(value: Tensor, like: Any, op: Any = dist.ReduceOp.SUM) -> Tensor:
    """Reduces `value` in place over the ranks that together hold one copy of `like`."""
    for group in (group for group in shard_groups(like) if group.size() > 1):
        # An offloaded value has to be on the mesh's device to travel.
        travelling = value.to(like.device_mesh.device_type)
        dist.all_reduce(travelling, op, group)
        value.copy_(travelling)
    return value


def whole(tensor: Tensor) -> Tensor:
    """All of `tensor`, detached, on its mesh's device. Every rank that holds a part must call this."""
    if not isinstance(tensor, DTensor):
        return tensor.detach()
    # Not full_tensor(), whose collective crashes on a GPU under gloo. Bytes added to zeros arrive unchanged.
    values = torch.zeros(tensor.shape, dtype=tensor.dtype, device=tensor.device_mesh.device_type)
    values[local_region(tensor)].copy_(local(tensor))
    reduce_over_shards(values.view(-1).view(torch.uint8), tensor)
    return values


def laid_out_like(like: Tensor, part: Tensor, shape: tuple[int, ...] | None = None) -> Tensor:
    """Joins each rank's `part` into a tensor of `shape` (default: `like`'s), sharded as `like` is. Sends nothing."""
    if not isinstance(like, DTensor):
        return Absent(shape or like.shape, part.dtype, part.device) if isinstance(like, Absent) else part
    if shape is not None or part.dtype != like.dtype or not like.is_contiguous():
        # from_local() would move an offloaded part to the mesh's device, but leaves a meta tensor where it is.
        full = torch.empty(like.shape if shape is None else shape, device="meta")
        own = torch.empty_like(part, device="meta")
        like = DTensor.from_local(own, like.device_mesh, like.placements, shape=full.shape, stride=full.stride())
    return with_local_part(like, part)


def follow_parameter(parameter: Tensor, state: Any) -> Any:
    """A copy of a piece of optimizer state. If it has its parameter's shape, it is placed and sharded like that."""
    if not isinstance(state, Tensor):
        return state
    if state.shape != parameter.shape or state.ndim == 0:
        return state.clone()
    return laid_out_like(parameter, state[local_region(parameter)].to(local(parameter).device, copy=True))
