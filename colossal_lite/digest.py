"""A digest of a tensor's bits that can be taken in parts, on any device.

Part of the checkpoint format. It is the sum, modulo 2**64, of each element's bits times an odd number that depends on
its position, so the parts' sums add up, and any one changed element changes it.
"""

import functools

import torch
from torch import Tensor

_WINDOW = 1 << 16
_WINDOWS_AT_ONCE_ON_A_GPU = 256
_INTEGERS = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}


def partial_digest(values: Tensor, start: int) -> Tensor:
    """Of the flat `values`, which begin at element `start` of the whole. An int64 on their device."""
    if not len(values):
        return torch.zeros((), dtype=torch.int64, device=values.device)
    values = values.view(_INTEGERS[values.element_size()])
    stop, span = start + len(values), _WINDOW * (1 if values.is_cpu else _WINDOWS_AT_ONCE_ON_A_GPU)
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


def _odd_numbers(positions: Tensor) -> Tensor:
    mixed = (positions + 1) * 0x5851F42D4C957F2D
    return ((mixed ^ (mixed >> 29)) * 0x2545F4914F6CDD1D) | 1


@functools.cache
def _window_factors(device: torch.device) -> Tensor:
    return _odd_numbers(torch.arange(_WINDOW, device=device))
