"""Gives torch's FullyShardedDataParallel a hook for its parameter all-gather, by patching its private handles."""

from collections.abc import Callable

import torch
from torch import Tensor, nn
from torch.distributed.fsdp import FullyShardedDataParallel

from .._compat import FlatUnit, missing_handle_method
from .fp8.selection import exact_modules, is_matrix

__all__ = ["patch_fsdp_params_comm_hook"]


def patch_fsdp_params_comm_hook() -> None:
    """Adds `FullyShardedDataParallel.register_params_comm_hook`. Models that don't call it are unaffected."""
    if missing := missing_handle_method():
        raise _unknown_torch(f"{missing} is missing")
    FullyShardedDataParallel.register_params_comm_hook = register_params_comm_hook  # type: ignore[attr-defined]


def register_params_comm_hook(self: FullyShardedDataParallel, state: object, hook: Callable[..., None]) -> None:
    """Has `hook(state, padded_unsharded_flat_param, sharded_flat_param)` gather this unit and all nested in it.

    It serves forward and backward. State dicts and `summon_full_params` gather as before.
    """
    if not callable(hook):
        raise TypeError(f"The hook must be callable, got {hook!r}. The order is (state, hook).")
    exact = exact_modules(self)
    try:
        units = FlatUnit.all_in(self)
    except AttributeError as error:
        raise _unknown_torch(str(error)) from error
    if any(unit.is_hooked for unit in units):
        raise RuntimeError("This model already has a parameter hook. Register one, once, on the outermost unit.")
    for unit in units:
        gather = _HookedGather(unit, state, hook, exact)
        unit.hook(gather, gather.needs_unshard)


class _HookedGather:
    def __init__(self, unit: FlatUnit, state: object, hook: Callable[..., None], exact: set[nn.Module]) -> None:
        self.unit, self.state, self.hook = unit, state, hook
        self.gathered_by_hook = False
        self.matrix_ranges = [place for place, shape, owner in unit.members if is_matrix(shape) and owner not in exact]

    def __call__(self, padded_unsharded_flat_param: Tensor) -> Tensor:
        self.gathered_by_hook = not self.unit.is_summoning
        if not self.gathered_by_hook:
            return self.unit.gather(padded_unsharded_flat_param)
        # The hook's arguments are fixed, so what else the FP8 hook needs to know rides on this temporary alias.
        shard = self.unit.handle.flat_param.data
        shard.matrix_ranges, shard.shard_group = self.matrix_ranges, self.unit.handle.process_group
        self.hook(self.state, padded_unsharded_flat_param, shard)
        if self.unit.is_offloaded and not shard.is_cpu:
            shard.record_stream(torch.accelerator.current_stream(shard.device))
        return padded_unsharded_flat_param

    def needs_unshard(self) -> bool:
        # The root stays gathered after a forward. Summoning would save those values, and write them to the shards.
        if self.gathered_by_hook and self.unit.is_summoning:
            self.gathered_by_hook = False
            if not self.unit.needs_unshard():
                self.unit.handle.reshard(True)
                self.unit.handle.post_reshard()
        return self.unit.needs_unshard()


def _unknown_torch(difference: str) -> RuntimeError:
    return RuntimeError(
        f"Cannot hook the parameter all-gather of FullyShardedDataParallel in torch {torch.__version__}: {difference}. "
        "Use TorchFSDPPlugin(fp8_communication=True), or install the torch of constraints.txt."
    )
