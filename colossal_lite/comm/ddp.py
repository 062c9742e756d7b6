"""FP8 gradients for torch's DistributedDataParallel."""

import warnings
from typing import Any

import torch.distributed as dist
from torch import Tensor
from torch.futures import Future
from torch.nn.parallel import DistributedDataParallel

from .collectives import hook_group
from .config import FP8Config
from .state import FP8State, all_reduce_bytes


def fp8_compress_ddp_grad_comm_hook_async(
    process_group: dist.ProcessGroup | None, bucket: dist.GradBucket, fp8_format: str = "e4m3"
) -> Future[Tensor]:
    """Averages a bucket of gradients while backward goes on."""
    return _average(FP8State(FP8Config(fp8_format)), hook_group(process_group), bucket, {}, async_op=True)


def fp8_compress_ddp_grad_comm_hook_sync(
    process_group: dist.ProcessGroup | None, bucket: dist.GradBucket, fp8_format: str = "e4m3"
) -> Future[Tensor]:
    """Averages a bucket of gradients before backward goes on."""
    return _average(FP8State(FP8Config(fp8_format)), hook_group(process_group), bucket, {}, async_op=False)


def attach_to_ddp(ddp: DistributedDataParallel, config: FP8Config) -> FP8State:
    """Call before the first backward."""
    if not config.gradients:
        warnings.warn("DDP sends only gradients, so FP8Config(gradients=False) compresses nothing.", stacklevel=2)
    state, places = FP8State(config), {}
    for turn, (name, parameter) in enumerate(ddp.module.named_parameters()):
        places[parameter] = (name, turn)
        state.declare(name, (parameter.numel(),))

    def fp8_hook(group: dist.ProcessGroup, bucket: dist.GradBucket) -> Future[Tensor]:
        return _average(state, group, bucket, places, async_op=True)

    ddp.register_comm_hook(ddp.process_group, fp8_hook)
    return state


def _average(state: FP8State, group: Any, bucket: dist.GradBucket, places: dict, async_op: bool) -> Future[Tensor]:
    """`places` has the name and the turn of each parameter, where those are known."""
    flat, parameters, ranks = bucket.buffer(), bucket.parameters(), group.size()
    uncompressed = 0 if flat.is_sparse else all_reduce_bytes(flat.nbytes, ranks)
    if ranks == 1 or not state.config.gradients or flat.is_sparse or any(p.is_complex() for p in parameters):
        work = state.count(uncompressed, dist.all_reduce(flat.div_(ranks), group=group, async_op=True))
        return work.get_future().then(lambda future: future.value()[0])
    names, turns = zip(*(places.get(p, (str(index), 0)) for index, p in enumerate(parameters)), strict=True)
    sizes = {name: parameter.numel() for name, parameter in zip(names, parameters, strict=True)}
    exchange = state.exchange(group, sizes, flat.device, async_op)
    return state.count(uncompressed, exchange.all_reduce(flat, 1 / ranks, turns)).get_future()
