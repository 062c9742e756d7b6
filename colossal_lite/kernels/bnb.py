"""bitsandbytes' kernels, imported on first use: that takes seconds, and most of the library doesn't need them."""

import functools
from typing import Any

import torch
from torch import Tensor


@functools.cache
def functional() -> Any:
    import bitsandbytes.functional

    return bitsandbytes.functional


@functools.cache
def levels(kind: str, device: torch.device) -> Tensor:
    """The 16 values that an "nf4" or "fp4" code can stand for. It is shared, so never write to it."""
    with torch.inference_mode(False):
        return functional().get_4bit_type(kind, device="cpu").float().to(device)


@functools.cache
def dynamic_map(signed: bool, device: torch.device) -> Tensor:
    """The 256 values that an 8-bit code can stand for. It is shared, so never write to it."""
    with torch.inference_mode(False), torch.device("cpu"):
        return functional().create_dynamic_map(signed=signed).to(device)
