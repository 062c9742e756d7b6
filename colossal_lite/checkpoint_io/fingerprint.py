"""A digest of each frozen tensor that doesn't depend on how it is sharded."""

import functools
import math
import struct

import torch
import torch.distributed as dist
from torch import Tensor

from .. import shards
from ..accelerator import get_accelerator
from .gather import plain_values

# Part of the checkpoint format. The digest is the sum, modulo 2**64, of each element's bits times an odd number
# that depends on its position, so the ranks' sums add up, and any one changed element changes it.
_WINDOW = 1 << 16
_WINDOWS_AT_ONCE = {"cpu": 1, "cuda": 256}
_INTEGERS = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}


def fingerprints(tensors: dict[str, Tensor]) -> dict[str, str]:
    """Every rank must call this, and all get the same answer."""
    device = get_accelerator().get_current_device()
    digests = {}
    for group in dict.fromkeys(map(shards.shard_group, tensors.values())):
        members = {name: tensor for name, tensor in tensors.items() if shards.shard_group(tensor) is group}
        sums = torch.stack([(_first_value if _is_nested(n) else _local_sum)(t).to(device) for n, t in members.items()])
        if group is not None:
            dist.all_reduce(sums, group=group)
        for (name, tensor), total in zip(members.items(), sums.tolist(), strict=True):
            digest = (
                f"~{struct.unpack('f', struct.pack('i', total))[0]}" if _is_nested(name) else f"{total % 2**64:016x}"
            )
            digests[name] = f"{str(tensor.dtype).removeprefix('torch.')}{list(tensor.shape)} {digest}"
    return digests


def same_fingerprint(first: str | None, second: str | None) -> bool:
    if first is None or second is None or "~" not in first or "~" not in second:
        return first == second
    (layout, mean), (other_layout, other_mean) = first.split("~"), second.split("~")
    return layout == other_layout and math.isclose(float(mean), float(other_mean), rel_tol=1e-5)


def _is_nested(name: str) -> bool:
    """Doubly quantized scales hang on their mean, whose last bit depends on the device. The mean stands for them."""
    return name.endswith(".nested_scales")


def _first_value(tensor: Tensor) -> Tensor:
    return shards.local(tensor)[: int(shards.local_rows(tensor).start == 0)].sum(dtype=torch.int64)


def _odd_numbers(positions: Tensor) -> Tensor:
    mixed = (positions + 1) * 0x5851F42D4C957F2D
    return ((mixed ^ (mixed >> 29)) * 0x2545F4914F6CDD1D) | 1


@functools.cache
def _window_factors(device: torch.device) -> Tensor:
    return _odd_numbers(torch.arange(_WINDOW, device=device))


def _local_sum(tensor: Tensor) -> Tensor:
    values = plain_values(shards.local(tensor)).reshape(-1)
    total = torch.zeros((), dtype=torch.int64, device=values.device)
    if not len(values):
        return total
    values = values.view(_INTEGERS[values.element_size()])
    start = shards.local_rows(tensor).start * (tensor.numel() // len(tensor)) if tensor.ndim else 0
    stop, span = start + len(values), _WINDOW * _WINDOWS_AT_ONCE[values.device.type]
    factors = _window_factors(values.device)
    sums = []
    for first in range(start - start % _WINDOW, stop, span):
        part = values[max(first - start, 0) : first + span - start].to(torch.int64, copy=True)
        before = max(start - first, 0)
        if before or len(part) % _WINDOW:
            part = torch.nn.functional.pad(part, (before, -(before + len(part)) % _WINDOW))
        sums.append(part.view(-1, _WINDOW).mul_(factors).sum(1))
    windows = torch.cat(sums)
    return (windows * _odd_numbers(-2 - start // _WINDOW - torch.arange(len(windows), device=values.device))).sum()
