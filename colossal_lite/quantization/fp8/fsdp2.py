"""FP8 collectives for one unit of `fully_shard`."""

from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from ..._compat import ShardedParameter, all_gather_single, mesh_info, reduce_scatter_single, sharded_parameters
from . import exchange
from .codec import Codec
from .collectives import FLOAT_DTYPES, weight_of
from .config import FP8Config
from .exchange import Span
from .selection import is_matrix
from .state import FP8State, all_reduce_bytes

# Hybrid sharding rounds a gradient in two collectives, and each has its own residual.
_BETWEEN_REPLICAS = ":replicas"


def attach_to_unit(
    module: Any, config: FP8Config, state: FP8State, prefixes: dict[nn.Module, str], exact: set[nn.Module]
) -> None:
    if not (parameters := sharded_parameters(module)):
        return
    unit = _Unit(parameters, config, state, prefixes, exact)
    module.set_custom_all_gather(_AllGather(unit))
    module.set_custom_reduce_scatter(_ReduceScatter(unit))
    mesh = mesh_info(module)
    replicas = getattr(mesh, "replicate_process_group", None)
    if isinstance(replicas, _Replicas):  # Modules that were sharded as a list share one unit.
        replicas = replicas.group
    hybrid = replicas is not None and replicas.size() > 1
    if hybrid:
        # FSDP2 has no way to replace this all-reduce, only a hook that follows it. So it gets a group that does FP8.
        mesh.replicate_process_group = _Replicas(unit, replicas)
    unit.shards = mesh.shard_mesh_size
    if config.error_feedback:
        for name, size in zip(unit.names, unit.sizes, strict=True):
            state.declare(name, (unit.shards, size))
            if hybrid:
                state.declare(name + _BETWEEN_REPLICAS, (size,))


class _Unit:
    def __init__(
        self,
        parameters: list[ShardedParameter],
        config: FP8Config,
        state: FP8State,
        prefixes: dict[nn.Module, str],
        exact: set[nn.Module],
    ) -> None:
        self.parameters, self.config, self.state = parameters, config, state
        self.codec = Codec(config.format, config.block_size)
        self.shards = 1
        self.names = [f"{prefixes[p.owners[0]]}.{p.attribute}".lstrip(".") for p in parameters]
        self.sizes = [parameter.padded_shard_size for parameter in parameters]
        self._exact = [not exact.isdisjoint(parameter.owners) for parameter in parameters]
        self._spans: dict[tuple[torch.dtype, int], list[Span]] = {}

    def gradients_in(self, shard: Tensor) -> tuple[list[str], list[int]] | None:
        """The names and sizes of the gradients in `shard`, or None if it has to travel exactly."""
        trained = [index for index, parameter in enumerate(self.parameters) if parameter.sharded.requires_grad]
        sizes = [self.sizes[index] for index in trained]
        # Unless told to send zeros, FSDP2 leaves out unused parameters, and doesn't say which.
        if not self.config.gradients or sum(sizes) != shard.numel() or shard.dtype not in FLOAT_DTYPES:
            return None
        return [self.names[index] for index in trained], sizes

    def spans_in(self, shard: Tensor) -> list[Span]:
        """Where each parameter lies in the input of an all-gather."""
        key = (shard.dtype, shard.numel())
        if key not in self._spans:
            spans: list[Span] = []
            start = 0
            for parameter, exact in zip(self.parameters, self._exact, strict=True):
                local = parameter.local
                plain = type(local) in (Tensor, nn.Parameter) and not hasattr(local, "fsdp_pre_all_gather")
                eligible = plain and not exact and is_matrix(parameter.sharded.shape)
                for part in parameter.gather_inputs:
                    shrinks = self.codec.message_size(part.numel()) < part.nbytes
                    dtype = part.dtype if eligible and shrinks and part.dtype in FLOAT_DTYPES else None
                    if dtype is None and spans and spans[-1].dtype is None:
                        spans[-1] = spans[-1]._replace(stop=start + part.nbytes)
                    else:
                        spans.append(Span(start, start + part.nbytes, dtype))
                    start += part.nbytes
            if start != shard.nbytes:
                raise RuntimeError(
                    f"torch {torch.__version__} lays out FSDP's all-gather in a way that FP8 communication doesn't "
                    "know. Pass FP8Config(parameters=False), or install the torch of constraints.txt."
                )
            self._spans[key] = spans
        return self._spans[key]


class _Collective:
    def __init__(self, unit: _Unit) -> None:
        self.unit = unit

    def allocate(self, size: tuple[int, ...], *, dtype: torch.dtype, device: torch.device) -> Tensor:
        return torch.empty(size, dtype=dtype, device=device)


class _AllGather(_Collective):
    def __call__(
        self, output_tensor: Tensor, input_tensor: Tensor, group: dist.ProcessGroup, async_op: bool = False
    ) -> dist.Work | None:
        unit, ranks = self.unit, group.size()
        uncompressed = (ranks - 1) * input_tensor.nbytes
        # A smaller group regathers what forward used (reshard_after_forward=N), which must not be rounded twice.
        spans = unit.spans_in(input_tensor) if unit.config.parameters and ranks == unit.shards else []
        if not any(span.dtype for span in spans):
            unit.state.count(uncompressed, uncompressed)
            return all_gather_single(output_tensor, input_tensor, group=group, async_op=async_op)
        outputs = output_tensor.view(ranks, -1).unbind()
        handle = exchange.all_gather(outputs, input_tensor, group, unit.codec, spans=[spans] * ranks, async_op=async_op)
        unit.state.count(handle.bytes_sent, uncompressed)
        return handle if async_op else None


class _ReduceScatter(_Collective):
    def __call__(
        self, output_tensor: Tensor, input_tensor: Tensor, group: dist.ProcessGroup, op: Any, async_op: bool = False
    ) -> dist.Work | None:
        unit, ranks = self.unit, group.size()
        uncompressed = (ranks - 1) * output_tensor.nbytes
        if (gradients := unit.gradients_in(output_tensor)) is None:
            unit.state.count(uncompressed, uncompressed)
            return reduce_scatter_single(output_tensor, input_tensor, op=op, group=group, async_op=async_op)
        names, sizes = gradients
        handle = exchange.reduce_scatter(
            output_tensor,
            input_tensor.view(ranks, -1).unbind(),
            group,
            unit.codec,
            weight_of(op, ranks),
            sizes=sizes,
            residuals=unit.state.borrow(names, output_tensor.device),
            async_op=async_op,
        )
        unit.state.count(handle.bytes_sent, uncompressed)
        return handle if async_op else None


class _Replicas(dist.ProcessGroup):
    """Stands in for the group of a unit's replicas, of which FSDP2 asks only the size and an all-reduce."""

    def __init__(self, unit: _Unit, group: Any) -> None:
        super().__init__(group.rank(), group.size())  # type: ignore[call-arg]
        self.unit, self.group = unit, group

    def allreduce(self, tensors: list[Tensor], options: Any) -> dist.Work | None:  # type: ignore[override]
        (shard,), unit, ranks = tensors, self.unit, self.group.size()
        uncompressed = all_reduce_bytes(shard.nbytes, ranks)
        if (gradients := unit.gradients_in(shard)) is None:
            unit.state.count(uncompressed, uncompressed)
            return self.group.allreduce(tensors, options)
        names, sizes = gradients
        handle = exchange.all_reduce(
            shard,
            self.group,
            unit.codec,
            weight_of(options.reduceOp, ranks),
            sizes=sizes,
            turns=range(len(sizes)),
            residuals=unit.state.borrow([name + _BETWEEN_REPLICAS for name in names], shard.device),
        )
        unit.state.count(handle.bytes_sent, uncompressed)
        return handle
