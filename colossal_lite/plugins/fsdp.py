"""Parameters, gradients and optimizer state are split over the ranks, on torch's FSDP2."""

import warnings
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import CPUOffloadPolicy, MixedPrecisionPolicy, fully_shard
from torch.optim import Optimizer
from torch.utils.data import DataLoader

from .._compat import BatchNorm, finish_sharding, is_policy_object
from ..accelerator import get_accelerator
from ..interface import OptimizerWrapper
from ..peers import Peers
from ..quantization import FP8Config
from ..quantization.convert import quantized_layers
from ..quantization.fp8.attach import attach_to_fsdp
from ..transforms.precision import storage_dtype
from ..transforms.structure import has_forward
from . import fsdp_options
from .base import Configured, DPPluginBase, fp8_config
from .fsdp_model import FSDPModel
from .fsdp_ring import use_rings_on_gloo
from .fsdp_units import choose_units
from .lockstep import Lockstep
from .meta import initialize_meta_modules
from .optimizer_swap import optimizer_following
from .placement import Placement


class TorchFSDPPlugin(DPPluginBase):
    """Takes FSDP1's arguments. `backward_prefetch` has no effect: FSDP2 always prefetches.

    A `shard_size` below the rank count shards within groups of that size and replicates across them.
    `reshard_after_forward=False` keeps each unit gathered until its backward: less traffic, more memory.
    """

    _places_weights = True

    def __init__(
        self,
        process_group: dist.ProcessGroup | tuple[dist.ProcessGroup, dist.ProcessGroup] | None = None,
        sharding_strategy: Any = None,
        cpu_offload: Any = None,
        auto_wrap_policy: Any = None,
        backward_prefetch: Any = None,
        mixed_precision: Any = None,
        ignored_modules: Iterable[nn.Module] | None = None,
        param_init_fn: Callable[[nn.Module], None] | None = None,
        sync_module_states: bool = False,
        fp8_communication: bool | FP8Config = False,
        *,
        shard_size: int | None = None,
        reshard_after_forward: bool = True,
    ) -> None:
        self._group = None if isinstance(process_group, tuple) else process_group
        super().__init__()
        if isinstance(process_group, tuple):
            shard, replicate = process_group
            if shard.size() * replicate.size() != self.world_size or shard_size not in (None, shard.size()):
                raise ValueError("process_group=(shard, replicate) must span all ranks, and agree with shard_size.")
            shard_size = shard.size()
        is_policy = auto_wrap_policy is None or callable(auto_wrap_policy) or is_policy_object(auto_wrap_policy)
        if not is_policy or isinstance(auto_wrap_policy, type):
            raise TypeError("auto_wrap_policy takes a policy such as torch's ModuleWrapPolicy({YourBlock}).")
        self._mesh_groups = process_group
        self._shard_size = fsdp_options.resolve_shard_size(sharding_strategy, shard_size, self._process_group)
        self._reshard_after_forward = reshard_after_forward and not fsdp_options.keeps_gathered(sharding_strategy)
        self._offload = fsdp_options.offload_policy(cpu_offload)
        self._precision = fsdp_options.precision_policy(mixed_precision)
        self._buffer_dtype = getattr(mixed_precision, "buffer_dtype", None)
        self._wrap_policy, self._ignored = auto_wrap_policy, list(ignored_modules or ())
        self._param_init_fn, self._sync_module_states = param_init_fn, sync_module_states
        self._fp8 = fp8_config(fp8_communication)
        self._lockstep = Lockstep(Peers(self._process_group))
        self._mesh: DeviceMesh | None = None

    def configure(
        self,
        model: nn.Module,
        optimizer: Optimizer | None = None,
        criterion: Callable[..., Any] | None = None,
        dataloader: DataLoader | None = None,
        lr_scheduler: Any = None,
    ) -> Configured:
        if isinstance(optimizer, torch.optim.Adafactor | torch.optim.LBFGS):
            raise TypeError(
                f"{type(optimizer).__name__} can't step sharded parameters. Use AdamW8bit, or TorchDDPPlugin."
            )
        peers = Peers(self._process_group)
        if self._mesh is None:
            self._mesh = fsdp_options.build_mesh(self._mesh_groups, self._shard_size)
        with optimizer_following(model, optimizer):
            if self._param_init_fn is not None:
                initialize_meta_modules(model, self._param_init_fn)
            self._shard(model, self._mesh, peers)
        wrapped = FSDPModel(model, peers, self._lockstep)
        if self._fp8 is not None:
            wrapped.fp8_state = attach_to_fsdp(model, self._fp8)
        return wrapped, optimizer and OptimizerWrapper(optimizer), criterion, dataloader, lr_scheduler

    def _shard(self, model: Any, mesh: DeviceMesh, peers: Peers) -> None:
        casts = self._precision.param_dtype is not None
        exact = [module for module in model.modules() if casts and getattr(module, "travels_exactly", False)]
        # As in FSDP1, batch norms stay out of a cast: their statistics must have their weights' dtype.
        norms = [module for module in model.modules() if casts and isinstance(module, BatchNorm)]
        units = choose_units(model, self._wrap_policy, exact)
        replicated = {parameter for module in (*self._ignored, *norms) for parameter in module.parameters()}
        # FSDP2 can't shard a scalar.
        replicated |= {parameter for parameter in model.parameters() if parameter.ndim == 0}
        if self._shard_size == 1:
            # On one rank, FSDP2 mishandles a subclass that gathers several tensors, such as torchao's NF4Tensor.
            replicated |= {p for p in model.parameters() if hasattr(p, "fsdp_pre_all_gather") and not p.requires_grad}
        _require_one_trainable_dtype(model, [*units, model], replicated)
        if self._buffer_dtype is not None:
            _cast_buffers(model, self._buffer_dtype, norms)

        offloads = isinstance(self._offload, CPUOffloadPolicy)
        storage = torch.device("cpu") if offloads else get_accelerator().get_current_device()
        placement = Placement(model, peers, broadcast_frozen=self._sync_module_states)
        with placement.sharding(mesh.get_group("shard"), replicated, storage) as ignored:
            for unit in (*units, model):
                fully_shard(
                    unit,
                    mesh=mesh,
                    # The root is needed again as soon as backward starts.
                    reshard_after_forward=self._reshard_after_forward and unit is not model,
                    mp_policy=MixedPrecisionPolicy() if unit in exact else self._precision,
                    offload_policy=self._offload,
                    ignored_params=ignored,
                )
                use_rings_on_gloo(unit, mesh)
        finish_sharding(model)

    def _before_transforms(self, model: nn.Module, compute_dtype: torch.dtype | None) -> nn.Module:
        if compute_dtype is not None and self._precision.param_dtype not in (None, compute_dtype):
            raise ValueError(
                f"Booster computes in {compute_dtype}, but the plugin's mixed_precision casts parameters to "
                f"{self._precision.param_dtype}. Set mixed precision in one place."
            )
        if not has_forward(model):
            raise TypeError(
                f"{type(model).__name__} has no forward(), which is where FSDP gathers its weights. Add one."
            )
        if self._shard_size > 1:
            _warn_if_whole_on_device(model)
        return super()._before_transforms(model, compute_dtype)

    def _wait_for_longer_ranks(self) -> None:
        self._lockstep.finish_epoch()


def _warn_if_whole_on_device(model: nn.Module) -> None:
    if any(layer.stored.values.device.type not in ("cpu", "meta") for layer in quantized_layers(model).values()):
        warnings.warn(
            "This quantized model was loaded whole on the GPU, and is sharded only now. Pass device_map='cpu' to "
            "from_pretrained(), and each GPU will never hold more than its shard.",
            stacklevel=4,
        )


def _require_one_trainable_dtype(model: nn.Module, units: list[nn.Module], replicated: set[nn.Parameter]) -> None:
    seen = set(replicated)
    for unit in units:
        own = [parameter for parameter in unit.parameters() if parameter not in seen]
        seen.update(own)
        if len(dtypes := {storage_dtype(model, parameter) for parameter in own if parameter.requires_grad}) > 1:
            raise ValueError(
                f"FSDP needs one dtype for the trainable weights of a unit, but {type(unit).__name__} has "
                f"{sorted(map(str, dtypes))}. Pass Booster(mixed_precision='auto'), which keeps them all in fp32."
            )


def _cast_buffers(model: nn.Module, dtype: torch.dtype, except_in: Sequence[nn.Module]) -> None:
    for module in model.modules():
        for name, buffer in module.named_buffers(recurse=False):
            if buffer.is_floating_point() and module not in except_in:
                setattr(module, name, buffer.to(dtype))
