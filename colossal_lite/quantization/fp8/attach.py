"""Turns on FP8 communication for a model that a plugin has wrapped."""

import warnings

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.fsdp import FSDPModule
from torch.nn.parallel import DistributedDataParallel

from . import exchange
from .codec import Codec
from .config import FP8Config
from .fsdp2 import attach_to_unit
from .hooks import average_exactly, is_roundable
from .selection import exact_modules
from .state import FP8State, all_reduce_bytes

__all__ = ["FP8State", "attach_to_ddp", "attach_to_fsdp"]


def attach_to_ddp(ddp: DistributedDataParallel, config: FP8Config) -> FP8State:
    """Call before the first backward."""
    if not config.gradients:
        warnings.warn("DDP sends only gradients, so FP8Config(gradients=False) compresses nothing.", stacklevel=2)
    state, codec = FP8State(), Codec(config.format, config.block_size)
    names: dict[Tensor, str] = {parameter: name for name, parameter in ddp.module.named_parameters()}
    turns = {parameter: index for index, parameter in enumerate(names)}
    if config.error_feedback:
        for parameter, name in names.items():
            state.declare(name, (parameter.numel(),))

    def fp8_hook(group: dist.ProcessGroup, bucket: dist.GradBucket) -> torch.futures.Future[Tensor]:
        flat, parameters, ranks = bucket.buffer(), bucket.parameters(), group.size()
        uncompressed = 0 if flat.is_sparse else all_reduce_bytes(flat.nbytes, ranks)
        if ranks == 1 or not config.gradients or not is_roundable(bucket):
            state.count(uncompressed, uncompressed)
            return average_exactly(group, bucket)
        handle = exchange.all_reduce(
            flat,
            group,
            codec,
            1 / ranks,
            sizes=[parameter.numel() for parameter in parameters],
            turns=[turns[parameter] for parameter in parameters],
            residuals=state.borrow([names[parameter] for parameter in parameters], flat.device),
            async_op=True,
        )
        state.count(handle.bytes_sent, uncompressed)
        return handle.get_future()

    ddp.register_comm_hook(ddp.process_group, fp8_hook)
    return state


def attach_to_fsdp(root: nn.Module, config: FP8Config) -> FP8State:
    """Call after `fully_shard` has been applied to every unit and to `root`, before the first forward."""
    prefixes = {module: name for name, module in root.named_modules()}
    units = [module for module in prefixes if isinstance(module, FSDPModule)]
    if not units:
        raise ValueError("The model has no sharded unit. Apply fully_shard() before attach_to_fsdp().")
    state, exact = FP8State(), exact_modules(root)
    for unit in units:
        attach_to_unit(unit, config, state, prefixes, exact)
    return state
