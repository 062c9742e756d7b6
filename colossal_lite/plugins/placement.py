"""Brings each weight to its device and dtype, with rank 0's value. A rank copies only the rows that it keeps."""

import zlib
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager

import torch
import torch.distributed as dist
from torch import Tensor, nn

from .._compat import shardable_dtype
from ..accelerator import get_accelerator
from ..distributed import shards
from ..distributed.peers import Peers
from ..quantization.convert import quantized_layers
from ..transforms.context import Context
from .meta import UnfilledGuard, compute_buffers_left_on_meta

_SAMPLED_VALUES = 64


class Placement:
    """Frozen weights usually come from the same files on every rank, so they travel only if a sample differs."""

    def __init__(self, model: nn.Module, peers: Peers, context: Context, broadcast_frozen: bool = False) -> None:
        self._model, self._peers, self._context = model, peers, context
        self._device = get_accelerator().get_current_device()
        self._unfilled: list[str] = []
        with peers.failing_together():
            compute_buffers_left_on_meta(model)
        self._broadcast = self._compare_ranks(broadcast_frozen)

    def place_whole(self, share_buffers: bool = True) -> None:
        self._place_buffers(share_buffers)
        for parameter, owners, values in self._local_values(None, set(), self._device):
            _assign(parameter, owners, values)
        self._guard_unfilled()

    @contextmanager
    def sharding(
        self, group: dist.ProcessGroup, kept_whole: set[nn.Parameter], storage: torch.device
    ) -> Iterator[set[nn.Parameter]]:
        """Inside, the model's parameters are meta stand-ins, to be sharded. Yields what became of `kept_whole`."""
        self._place_buffers(share=True)
        parts, whole = [], set()
        for parameter, owners, values in self._local_values(group, kept_whole, storage):
            if parameter in kept_whole:
                whole.add(_assign(parameter, owners, values))
            elif _is_plain(parameter):
                stand_in = torch.empty(parameter.shape, dtype=shardable_dtype(values.dtype), device="meta")
                _set(owners, nn.Parameter(stand_in, parameter.requires_grad))
                parts.append((owners, values))
        yield whole
        for owners, values in parts:
            sharded = getattr(*owners[0])
            _set(owners, nn.Parameter(shards.laid_out_like(sharded, values), sharded.requires_grad))
        self._guard_unfilled()

    def _local_values(
        self, group: dist.ProcessGroup | None, kept_whole: set[nn.Parameter], storage: torch.device
    ) -> Iterator[tuple[nn.Parameter, list[tuple[nn.Module, str]], Tensor]]:
        """Each parameter, the attributes that hold it, and this rank's part of its value."""
        owners = defaultdict(list)
        for module in self._model.modules():
            for attribute, parameter in module.named_parameters(recurse=False, remove_duplicate=False):
                owners[parameter].append((module, attribute))
        encoded: dict[Tensor | None, Tensor] = {}
        for name, layer in quantized_layers(self._model).items():
            if layer.source is not None:
                source, layer.source = self._from_rank_zero(f"{name}.weight", layer.source), None
                codes, scales, _ = layer.stored
                if not source.is_meta:
                    split_over = None if codes in kept_whole else group
                    *parts, layer.origin = layer.format.encode(source, self._device, split_over)
                    encoded[codes], encoded[scales] = (part.to(storage) for part in parts)
        for name, parameter in list(self._model.named_parameters()):
            device = self._device if parameter in kept_whole else storage
            if parameter in encoded:
                values = encoded.pop(parameter).to(device)
            elif not _is_plain(parameter):
                values = parameter
            else:
                values = self._from_rank_zero(name, parameter.detach())
                if is_cut := group is not None and parameter not in kept_whole:
                    values = values[shards.chunk(len(values), group)]
                dtype = self._context.storage_dtype(parameter)
                if values.is_meta:
                    self._unfilled.append(name)
                    values = torch.empty(values.shape, dtype=dtype, device=device)
                elif is_cut:
                    values = values.to(device, dtype, copy=True, memory_format=torch.contiguous_format)
                else:
                    values = values.to(device, dtype)
            yield parameter, owners.pop(parameter), values

    def _place_buffers(self, share: bool) -> None:
        placed: dict[Tensor, Tensor] = {}
        for name, buffer in list(self._model.named_buffers(remove_duplicate=False)):
            if buffer not in placed:
                values = self._from_rank_zero(name, buffer) if share or buffer.is_meta else buffer
                if values.is_meta:
                    self._unfilled.append(name)
                    values = torch.empty_like(values, device=self._device)
                placed[buffer] = values.to(self._device)
            path, _, attribute = name.rpartition(".")
            setattr(self._model.get_submodule(path), attribute, placed[buffer])

    def _compare_ranks(self, broadcast_frozen: bool) -> set[str]:
        """The names of the tensors that rank 0 has to send."""
        if self._peers.size == 1:
            return set()
        tensors: dict[str, Tensor] = dict(self._model.named_parameters()) | dict(self._model.named_buffers())
        layers = quantized_layers(self._model).items()
        tensors |= {f"{name}.weight": layer.source for name, layer in layers if layer.source is not None}
        layout = {name: (tuple(t.shape), str(t.dtype), f"trainable={t.requires_grad}") for name, t in tensors.items()}
        layouts, samples = zip(*self._peers.gather((layout, {n: _sample(t) for n, t in tensors.items()})), strict=True)
        for rank, other in enumerate(layouts):
            for name in (*layouts[0], *other):
                if layouts[0].get(name) != other.get(name):
                    raise ValueError(
                        f"The ranks have different models: {name} is {layouts[0].get(name, 'missing')} on rank 0 and "
                        f"{other.get(name, 'missing')} on rank {rank}. Build the same model on every rank."
                    )
        return {
            name
            for name, first in samples[0].items()
            if first is not None
            and (broadcast_frozen or tensors[name].requires_grad or any(other[name] != first for other in samples))
        }

    def _from_rank_zero(self, name: str, tensor: Tensor) -> Tensor:
        if name not in self._broadcast:
            return tensor
        if self._peers.rank == 0:
            values = tensor.detach().to(self._device).contiguous()
        else:
            values = torch.empty(tensor.shape, dtype=tensor.dtype, device=self._device)
        dist.broadcast(values.view(-1).view(torch.uint8), group=self._peers.group, group_src=0)
        # Keeps a memory format such as channels_last.
        return values if tensor.is_contiguous() else torch.empty_like(tensor, device=self._device).copy_(values)

    def _guard_unfilled(self) -> None:
        if self._unfilled:
            UnfilledGuard(self._model, self._unfilled)


def _is_plain(tensor: Tensor) -> bool:
    """False for a tensor subclass, such as torchao's, which FSDP cuts by the subclass's own rules."""
    return type(tensor) in (Tensor, nn.Parameter)


def _sample(tensor: Tensor) -> int | None:
    if tensor.is_meta or not _is_plain(tensor) or tensor.is_sparse or not tensor.numel():
        return None
    positions = torch.arange(_SAMPLED_VALUES, device=tensor.device) * (tensor.numel() - 1) // (_SAMPLED_VALUES - 1)
    values = tensor.detach().view(-1)[positions] if tensor.is_contiguous() else tensor.detach().take(positions)
    return zlib.crc32(values.cpu().view(torch.uint8).numpy())


def _set(owners: list[tuple[nn.Module, str]], parameter: nn.Parameter) -> None:
    for module, attribute in owners:
        setattr(module, attribute, parameter)


def _assign(parameter: nn.Parameter, owners: list[tuple[nn.Module, str]], values: Tensor) -> nn.Parameter:
    if parameter.is_meta:
        parameter = nn.Parameter(values, parameter.requires_grad)
        _set(owners, parameter)
    elif values is parameter:
        device = get_accelerator().get_current_device()
        if parameter.device != device:
            parameter = nn.Parameter(parameter.to(device), parameter.requires_grad)
            _set(owners, parameter)
    else:
        parameter.data, parameter.grad = values, None
    return parameter
