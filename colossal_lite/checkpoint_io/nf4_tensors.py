"""torchao's NF4Tensor, recognized without importing torchao."""

from typing import Any

import torch
from torch import Tensor

from ..distributed import shards

# FSDP cuts these evenly. Every rank has all of the others.
_SPLIT = ("quantized_data", "quantized_scalers", "quantization_factor")


def is_nf4(tensor: Any) -> bool:
    return isinstance(tensor, Tensor) and hasattr(shards.local(tensor), "quantized_scalers")


def inner_tensors(tensor: Tensor) -> dict[str, Tensor]:
    """The plain tensors that make it up exactly. Writing to them writes to `tensor`."""
    part: Any = shards.local(tensor)
    inner = {name: getattr(part, name) for name in part.__tensor_flatten__()[0]}
    for name in _SPLIT:
        inner[name] = shards.laid_out_like(tensor, inner[name], (len(inner[name]) * shards.shard_count(tensor),))
    return inner


def load_dense(tensor: Tensor, values: Tensor) -> None:
    """Quantizing again would round the scales again, so weights that already equal `values` are left alone."""
    part: Any = shards.local(tensor)
    values = values.to(part.device, part.dtype)
    if torch.equal(part.get_original_weight(), values[shards.local_region(tensor)]):
        return
    # From the whole, because the ranks share one mean of the scales.
    quantized = type(part).from_tensor(values, part.block_size, part.scaler_block_size)
    for name, target in inner_tensors(tensor).items():
        shards.local(target).copy_(getattr(quantized, name)[shards.local_region(target)])
