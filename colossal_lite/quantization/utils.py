"""Gives torch's FullyShardedDataParallel a hook for its parameter all-gather, by patching its private handles."""

import inspect
from collections.abc import Callable
from itertools import accumulate
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.fsdp import FullyShardedDataParallel

from .fp8.selection import exact_modules, is_matrix

__all__ = ["patch_fsdp_params_comm_hook"]

_HANDLE_METHODS = {
    "_all_gather_flat_param": ["self", "padded_unsharded_flat_param"],
    "needs_unshard": ["self"],
    "reshard": ["self", "free_unsharded_flat_param"],
    "post_reshard": ["self"],
}


def patch_fsdp_params_comm_hook() -> None:
    """Adds `FullyShardedDataParallel.register_params_comm_hook`. Models that don't call it are unaffected."""
    handle = getattr(getattr(torch.distributed.fsdp, "_flat_param", None), "FlatParamHandle", None)
    for name, arguments in _HANDLE_METHODS.items():
        method = getattr(handle, name, None)
        if not callable(method) or list(inspect.signature(method).parameters) != arguments:
            raise _unknown_torch(f"FlatParamHandle.{name}({', '.join(arguments)}) is missing")
    FullyShardedDataParallel.register_params_comm_hook = register_params_comm_hook  # type: ignore[attr-defined]


def register_params_comm_hook(self: FullyShardedDataParallel, state: object, hook: Callable[..., None]) -> None:
    """Has `hook(state, padded_unsharded_flat_param, sharded_flat_param)` gather this unit and all nested in it.

    It serves forward and backward. State dicts and `summon_full_params` gather as before.
    """
    if not callable(hook):
        raise TypeError(f"The hook must be callable, got {hook!r}. The order is (state, hook).")
    exact = exact_modules(self)
    try:
        units = FullyShardedDataParallel.fsdp_modules(self)
        handles: list[Any] = [unit._handle for unit in units if unit._handle is not None]
        gathers = [_HookedGather(handle, state, hook, exact) for handle in handles]
    except AttributeError as error:
        raise _unknown_torch(str(error)) from error
    if any("_all_gather_flat_param" in vars(handle) for handle in handles):
        raise RuntimeError("This model already has a parameter hook. Register one, once, on the outermost unit.")
    for handle, gather in zip(handles, gathers, strict=True):
        handle._all_gather_flat_param, handle.needs_unshard = gather, gather.needs_unshard


class _HookedGather:
    def __init__(self, handle: Any, state: object, hook: Callable[..., None], exact: set[nn.Module]) -> None:
        self.handle, self.state, self.hook = handle, state, hook
        self.stock_gather, self.stock_needs_unshard = handle._all_gather_flat_param, handle.needs_unshard
        self.summoning = type(handle._training_state).SUMMON_FULL_PARAMS
        self.offloaded = handle._offload_params
        self.gathered_by_hook = False
        flat = handle.flat_param
        sizes = flat._numels_with_padding
        places = [
            range(stop - size, stop)
            for stop, size, padding in zip(accumulate(sizes), sizes, flat._is_padding_mask, strict=True)
            if not padding
        ]
        self.matrix_ranges = [
            place
            for place, shape, info in zip(places, flat._shapes, flat._param_infos, strict=True)
            if is_matrix(shape) and info.module not in exact
        ]

    def __call__(self, padded_unsharded_flat_param: Tensor) -> Tensor:
        self.gathered_by_hook = self.handle._training_state != self.summoning
        if not self.gathered_by_hook:
            return self.stock_gather(padded_unsharded_flat_param)
        # The hook's arguments are fixed, so what else the FP8 hook needs to know rides on this temporary alias.
        shard = self.handle.flat_param.data
        shard.matrix_ranges, shard.shard_group = self.matrix_ranges, self.handle.process_group
        self.hook(self.state, padded_unsharded_flat_param, shard)
        if self.offloaded and not shard.is_cpu:
            shard.record_stream(torch.accelerator.current_stream(shard.device))
        return padded_unsharded_flat_param

    def needs_unshard(self) -> bool:
        # The root stays gathered after a forward. Summoning would save those values, and write them to the shards.
        if self.gathered_by_hook and self.handle._training_state == self.summoning:
            self.gathered_by_hook = False
            if not self.stock_needs_unshard():
                self.handle.reshard(True)
                self.handle.post_reshard()
        return self.stock_needs_unshard()


def _unknown_torch(difference: str) -> RuntimeError:
    return RuntimeError(
        f"Cannot hook the parameter all-gather of FullyShardedDataParallel in torch {torch.__version__}: {difference}. "
        "Use TorchFSDPPlugin(fp8_communication=True), or install the torch of constraints.txt."
    )
