"""One parameter's Adam moments, in bitsandbytes' format, on the rows that this rank holds.

`state1` and `state2` have the parameter's shape and layout. They are fp32 values, or uint8 indices into `qmap1` and
`qmap2` that `absmax1` and `absmax2` scale by blocks. Blocks start at each shard's first element, so that a step needs
no communication: `absmax` has one row a shard, or is 1-D where the parameter is whole.
"""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor

from ..distributed.shards import laid_out_like, local, shard_count
from ..kernels import bnb

BLOCK_SIZE = 256  # Fixed in bitsandbytes' kernels.
# The CPU kernels make several fp32 copies of what they are given. Pieces of this size keep those in the cache.
_CPU_PIECE_PER_THREAD = 2**18
_DEVICE_PIECE = 2**30  # The CUDA kernels count elements in an int32.

State = dict[str, Any]


def block_count(elements: int) -> int:
    return -(-elements // BLOCK_SIZE)


def full_shard_length(parameter: Tensor, shards: int) -> int:
    """The elements in each shard but the last ones, which may be shorter or empty."""
    return parameter.numel() if shards == 1 else -(-len(parameter) // shards) * parameter.shape[1:].numel()


def is_large(parameter: Tensor, config: Mapping[str, Any]) -> bool:
    # The whole parameter's size, so that the number of ranks cannot change the kind of state.
    return parameter.numel() >= max(config["min_8bit_size"], 1)


def new_state(parameter: Tensor, config: Mapping[str, Any]) -> State:
    _check_supported(parameter)
    if config["optim_bits"] not in (8, 32):
        raise ValueError(f"optim_bits must be 8 or 32, not {config['optim_bits']!r}.")
    quantized = config["optim_bits"] == 8 and is_large(parameter, config)
    part, shards = local(parameter), shard_count(parameter)
    state: State = {"step": 0}
    for moment in (1, 2):
        zeros = torch.zeros(part.shape, dtype=torch.uint8 if quantized else torch.float32, device=part.device)
        state[f"state{moment}"] = laid_out_like(parameter, zeros)
        if quantized:
            blocks = block_count(full_shard_length(parameter, shards))
            absmax = torch.zeros(blocks, dtype=torch.float32, device=part.device)
            if shards > 1:
                absmax = laid_out_like(parameter, absmax[None], (shards, blocks))
            state[f"absmax{moment}"] = absmax
            state[f"qmap{moment}"] = bnb.dynamic_map(moment == 1, part.device)
    return state


def take_step(parameter: Tensor, gradient: Tensor, state: State, config: Mapping[str, Any]) -> None:
    """One Adam step with decoupled weight decay, under `no_grad`. `gradient` is this rank's part."""
    state["step"] += 1
    part = parameter
    tensors = [state[key] for key in ("state1", "state2", "absmax1", "absmax2") if key in state]
    if sharded := isinstance(parameter, DTensor):
        part, tensors = local(parameter), [local(tensor) for tensor in tensors]
    # The kernels read raw memory, all of it in the gradient's dtype.
    weights = part.contiguous()
    gradient = (gradient if gradient.dtype == part.dtype else gradient.to(part.dtype)).contiguous()

    length = part.numel()
    piece = _CPU_PIECE_PER_THREAD * torch.get_num_threads() if part.is_cpu else _DEVICE_PIECE
    if 0 < length <= piece and not sharded:
        _run_kernel(state, config, gradient, weights, *tensors)
    else:
        for start in range(0, length, piece):
            stop = min(start + piece, length)
            values = [tensor.view(-1)[start:stop] for tensor in (gradient, weights, *tensors[:2])]
            scales = [absmax.view(-1)[start // BLOCK_SIZE : block_count(stop)] for absmax in tensors[2:]]
            _run_kernel(state, config, *values, *scales)
    if weights is not part:
        part.copy_(weights)


def _run_kernel(state: State, config: Mapping[str, Any], *tensors: Tensor) -> None:
    gradient, weights, first, second, *scales = tensors
    beta1, beta2 = config["betas"][:2]
    lr, eps, decay, step = float(config["lr"]), config["eps"], config["weight_decay"], state["step"]
    skip_zeros = config.get("skip_zeros", False)
    # fmt: off
    if scales:
        bnb.functional().optimizer_update_8bit_blockwise(
            "adam", gradient, weights, first, second, beta1, beta2, 0.0, 0.0, eps, step, lr,
            state["qmap1"], state["qmap2"], *scales, decay, 1.0, skip_zeros,
        )
    else:
        bnb.functional().optimizer_update_32bit(
            "adam", gradient, weights, first, beta1, eps, step, lr, second, beta2,
            weight_decay=decay, skip_zeros=skip_zeros,
        )
    # fmt: on


def _check_supported(parameter: Tensor) -> None:
    if parameter.dtype not in (torch.float32, torch.bfloat16, torch.float16):
        raise TypeError(
            f"This optimizer takes fp32, bf16 and fp16 parameters, not {parameter.dtype}. Use torch.optim.AdamW."
        )
    if isinstance(parameter, DTensor):
        *outer, inner = parameter.placements
        if not all(placement.is_replicate() for placement in outer) or not (inner.is_shard(0) or inner.is_replicate()):
            raise ValueError(
                f"This optimizer takes parameters that are split by rows, not {parameter.placements}. "
                "Use fully_shard's default placement, or torch.optim.AdamW."
            )
