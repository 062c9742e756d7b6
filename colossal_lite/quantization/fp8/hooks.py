"""Communication hooks for torch's DistributedDataParallel and FullyShardedDataParallel, used without Booster."""

from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from ..._compat import all_gather_single
from . import exchange
from .codec import Codec
from .collectives import FLOAT_DTYPES, member_group
from .exchange import Span


def fp8_compress_ddp_grad_comm_hook_async(
    process_group: dist.ProcessGroup | None, bucket: dist.GradBucket, fp8_format: str = "e4m3"
) -> torch.futures.Future[Tensor]:
    """Averages a bucket of gradients while backward goes on."""
    return _average_bucket(_group_of(process_group), bucket, Codec(fp8_format), async_op=True)


def fp8_compress_ddp_grad_comm_hook_sync(
    process_group: dist.ProcessGroup | None, bucket: dist.GradBucket, fp8_format: str = "e4m3"
) -> torch.futures.Future[Tensor]:
    """Averages a bucket of gradients before backward goes on."""
    return _average_bucket(_group_of(process_group), bucket, Codec(fp8_format), async_op=False)


def fp8_compress_fsdp_grad_comm_hook(
    state: Any,
    unsharded_gradient: Tensor,
    sharded_gradient: Tensor | None = None,
    group: dist.ProcessGroup | None = None,
    fp8_format: str = "e4m3",
) -> None:
    """Averages a unit's gradient into this rank's shard, or in place under NO_SHARD, which passes no shard."""
    group, codec = _group_of(state, group), Codec(fp8_format)
    if sharded_gradient is None:
        exchange.all_reduce(unsharded_gradient, group, codec, 1 / group.size())
    else:
        shards = _shards(unsharded_gradient, sharded_gradient, group)
        exchange.reduce_scatter(sharded_gradient, shards, group, codec, 1 / group.size())


def fp8_compress_fsdp_params_comm_hook(
    state: Any,
    padded_unsharded_flat_param: Tensor,
    sharded_flat_param: Tensor,
    group: dist.ProcessGroup | None = None,
    fp8_format: str = "e4m3",
) -> None:
    """Gathers a unit's flat parameter. Its matrices are rounded, if `register_params_comm_hook` says where they lie."""
    group, codec = _group_of(state, group or getattr(sharded_flat_param, "shard_group", None)), Codec(fp8_format)
    shards = _shards(padded_unsharded_flat_param.detach(), sharded_flat_param, group)
    if sharded_flat_param.dtype not in FLOAT_DTYPES:
        all_gather_single(padded_unsharded_flat_param, sharded_flat_param, group=group)
        return
    spans = None
    if (matrices := getattr(sharded_flat_param, "matrix_ranges", None)) is not None:
        spans = [_spans_in_shard(matrices, rank, sharded_flat_param) for rank in range(group.size())]
    exchange.all_gather(shards, sharded_flat_param.detach(), group, codec, spans=spans)


def is_roundable(bucket: dist.GradBucket) -> bool:
    return not bucket.buffer().is_sparse and not any(parameter.is_complex() for parameter in bucket.parameters())


def average_exactly(group: dist.ProcessGroup, bucket: dist.GradBucket) -> torch.futures.Future[Tensor]:
    work = dist.all_reduce(bucket.buffer().div_(group.size()), group=group, async_op=True)
    return work.get_future().then(lambda future: future.value()[0])


def _average_bucket(
    group: dist.ProcessGroup, bucket: dist.GradBucket, codec: Codec, async_op: bool
) -> torch.futures.Future[Tensor]:
    if not is_roundable(bucket):
        return average_exactly(group, bucket)
    sizes = [parameter.numel() for parameter in bucket.parameters()]
    handle = exchange.all_reduce(bucket.buffer(), group, codec, 1 / group.size(), sizes=sizes, async_op=async_op)
    return handle.get_future()


def _group_of(state: Any, group: dist.ProcessGroup | None = None) -> dist.ProcessGroup:
    """`group`, else the one that the hook's state is or has, else all ranks."""
    if group is None:
        group = state if isinstance(state, dist.ProcessGroup) else getattr(state, "process_group", None)
    if (group := member_group(group)) is None:
        raise ValueError("This rank is not in the hook's process group. Pass the group that wraps the model.")
    return group


def _shards(whole: Tensor, shard: Tensor, group: dist.ProcessGroup) -> tuple[Tensor, ...]:
    if whole.numel() != group.size() * shard.numel():
        raise ValueError(
            f"{group.size()} shards of {shard.numel()} elements don't make {whole.numel()}. "
            "Register the hook with FSDP's process group as its state."
        )
    return whole.view(group.size(), shard.numel()).unbind()


def _spans_in_shard(matrices: list[range], rank: int, shard: Tensor) -> list[Span]:
    origin, width, spans, done = rank * shard.numel(), shard.element_size(), [], 0
    for matrix in matrices:
        start, stop = max(matrix.start - origin, 0) * width, min(matrix.stop - origin, shard.numel()) * width
        if start < stop:
            spans += [Span(done, start, None), Span(start, stop, shard.dtype)]
            done = stop
    return [*spans, Span(done, shard.nbytes, None)]
