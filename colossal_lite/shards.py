"""Treats plain tensors and FSDP's DTensors alike. A DTensor here is always split by rows, as `torch.chunk` does."""

from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed.tensor import DTensor

from ._compat import all_gather_single, with_local_part


def local(tensor: Tensor) -> Tensor:
    """The part that this rank holds, detached. Writing to it writes to `tensor`."""
    if isinstance(tensor, DTensor):
        with torch.no_grad():
            tensor = tensor.to_local()
    return tensor.detach()


def shard_group(tensor: Tensor) -> dist.ProcessGroup | None:
    """The ranks that together hold one copy of `tensor`, or None if this rank holds all of it."""
    if isinstance(tensor, DTensor) and tensor.placements[-1].is_shard():
        return tensor.device_mesh.get_group(tensor.device_mesh.ndim - 1)
    return None


def chunk_rows(rows: int, rank: int, ranks: int) -> slice:
    rows_per_rank = -(-rows // ranks)
    return slice(min(rank * rows_per_rank, rows), min((rank + 1) * rows_per_rank, rows))


def local_rows(tensor: Tensor) -> slice:
    """Which rows of the whole `local(tensor)` is. It may be none."""
    group = shard_group(tensor)
    return slice(0, len(tensor)) if group is None else chunk_rows(len(tensor), group.rank(), group.size())


def laid_out_like(like: Tensor, part: Tensor, shape: tuple[int, ...] | None = None) -> Tensor:
    """Joins each rank's `part` into a tensor of `shape` (default: `like`'s), sharded as `like` is. Sends nothing."""
    if not isinstance(like, DTensor):
        return part
    if shape is None and part.dtype == like.dtype and like.is_contiguous():
        return with_local_part(like, part)
    whole = torch.empty(like.shape if shape is None else shape, device="meta")
    # from_local() would move an offloaded part to the mesh's device, but leaves a meta tensor where it is.
    joined = DTensor.from_local(
        torch.empty_like(part, device="meta"),
        like.device_mesh,
        like.placements,
        shape=whole.shape,
        stride=whole.stride(),
    )
    return with_local_part(joined, part)


def whole(tensor: Tensor) -> Tensor:
    """All of `tensor`, detached. Every rank of its shard group must call this."""
    part, group = local(tensor), shard_group(tensor)
    if not isinstance(tensor, DTensor):
        return part
    # An offloaded shard has to be on the mesh's device to travel.
    device = tensor.device_mesh.device_type
    if group is None:
        return part.to(device)
    # Not full_tensor(), whose collective crashes on a GPU under gloo.
    padded = part.new_zeros(chunk_rows(len(tensor), 0, group.size()).stop, *part.shape[1:], device=device)
    padded[: len(part)] = part
    gathered = padded.new_empty(group.size() * len(padded), *part.shape[1:])
    all_gather_single(gathered, padded, group)
    return gathered[: len(tensor)]


def follow_parameter(parameter: Tensor, state: Any) -> Any:
    """A copy of a piece of optimizer state. If it has its parameter's shape, it is placed and sharded like that."""
    if not isinstance(state, Tensor):
        return state
    if state.shape != parameter.shape or state.ndim == 0:
        return state.clone()
    part = state[local_rows(parameter)]
    return laid_out_like(parameter, part.to(local(parameter).device, copy=True))
