"""Loads Adam moments that were saved on any number of ranks, in 8 or 32 bits, by us or by bitsandbytes."""

from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor
from torch.optim import Optimizer

from ..distributed.shards import first_element, local, local_region, shard_count, whole
from ..kernels import bnb
from .moments import BLOCK_SIZE, State, block_count, full_shard_length, new_state

# bitsandbytes' own state_dict() nests each parameter's tensors under this key.
_NESTED = "__bnb_optimizer_quant_state__"
# These describe how the live optimizer keeps its state. Saved moments are converted to suit them.
_LIVE_OPTIONS = ("optim_bits", "min_8bit_size", "bnb_analysis")

# (group index, index in the group, saved state, saved group) -> live state
Restore = Callable[[int, int, State, Mapping[str, Any]], State]


def load_state_dict(optimizer: Optimizer, state_dict: dict[str, Any], restore: Restore) -> None:
    """torch's `load_state_dict`, with `restore` in place of its cast of all state to the parameter's dtype."""
    restored: dict[Tensor, State] = {}

    def take_state(_: Optimizer, saved: dict[str, Any]) -> dict[str, Any]:
        live_groups, saved_groups = optimizer.param_groups, saved["param_groups"]
        if [len(group["params"]) for group in live_groups] != [len(group["params"]) for group in saved_groups]:
            return saved  # torch reports this.
        groups = []
        for group_index, (live, group) in enumerate(zip(live_groups, saved_groups, strict=True)):
            for index, key in enumerate(group["params"]):
                if state := saved["state"].get(key):
                    restored[live["params"][index]] = restore(group_index, index, state | state.get(_NESTED, {}), group)
            options = {name: live[name] for name in optimizer.defaults if name in live}
            groups.append(options | group | {name: live[name] for name in _LIVE_OPTIONS if name in live})
        return {"state": {}, "param_groups": groups}

    # As hooks, so that the user's own hooks see the saved state before and the live state after.
    with (
        optimizer.register_load_state_dict_pre_hook(take_state),
        optimizer.register_load_state_dict_post_hook(lambda _: optimizer.state.update(restored), prepend=True),
    ):
        Optimizer.load_state_dict(optimizer, state_dict)


def restored_state(parameter: Tensor, saved: State, config: Mapping[str, Any]) -> State:
    """Each saved tensor may be whole, or laid out like `parameter`. The result shares no memory with `saved`."""
    _check_saved(parameter, saved)
    state = new_state(parameter, config)
    state["step"] = int(saved["step"])
    for moment in (1, 2):
        _restore_moment(parameter, saved, state, moment)
    return state


def _restore_moment(parameter: Tensor, saved: State, state: State, moment: int) -> None:
    target = local(state[f"state{moment}"]).view(-1)
    values, start = saved[f"state{moment}"], first_element(parameter)
    if shard_count(parameter) > 1:
        values = local(values) if isinstance(values, DTensor) else values[local_region(parameter)]
    else:
        values = whole(values)
    values = values.to(target.device).reshape(-1)
    live_absmax = state.get(f"absmax{moment}")

    if values.dtype == torch.uint8:
        absmax = torch.atleast_2d(whole(saved[f"absmax{moment}"])).to(target.device, torch.float32)
        code_map = whole(saved[f"qmap{moment}"]).to(target.device, torch.float32)
        shard_length = full_shard_length(parameter, len(absmax))
        if absmax.shape[1:] != (block_count(shard_length),):
            raise ValueError(
                f"The saved 8-bit state of a {tuple(parameter.shape)} parameter has scales of shape "
                f"{tuple(absmax.shape)}, which is not one for every {BLOCK_SIZE} values. It comes from another model "
                "or an old bitsandbytes. Load the weights alone and start the optimizer afresh."
            )
        if live_absmax is not None and _same_blocks(parameter, len(absmax)) and code_map.equal(state[f"qmap{moment}"]):
            if len(values):
                first = start // shard_length * absmax.shape[1] + start % shard_length // BLOCK_SIZE
                blocks = block_count(len(values))
                local(live_absmax).view(-1)[:blocks] = absmax.flatten()[first : first + blocks]
                target.copy_(values)
            return
        values = _dequantized(values, start, code_map, absmax, shard_length)

    if live_absmax is None:
        target.copy_(values)
    elif len(values):
        code_map = state[f"qmap{moment}"]
        codes, quantization = bnb.functional().quantize_blockwise(values.float(), code_map, blocksize=BLOCK_SIZE)
        target.copy_(codes)
        local(live_absmax).view(-1)[: block_count(len(values))] = quantization.absmax


def _same_blocks(parameter: Tensor, saved_shards: int) -> bool:
    """Whether blocks begin at the same elements as they did, so that the bytes can be taken as they are."""
    counts = {saved_shards, shard_count(parameter)}
    return len(counts) == 1 or all(n == 1 or full_shard_length(parameter, n) % BLOCK_SIZE == 0 for n in counts)


def _dequantized(codes: Tensor, start: int, code_map: Tensor, absmax: Tensor, shard_length: int) -> Tensor:
    """`codes` begin at element `start` of the whole, which was saved in shards of `shard_length` elements."""
    values = code_map[codes.int()]
    for shard, scales in enumerate(absmax):
        origin = shard * shard_length
        low, high = max(start, origin), min(start + len(codes), origin + shard_length)
        if low < high:
            scales = scales[(low - origin) // BLOCK_SIZE : block_count(high - origin)].repeat_interleave(BLOCK_SIZE)
            values[low - start : high - start] *= scales[(low - origin) % BLOCK_SIZE :][: high - low]
    return values


def _check_saved(parameter: Tensor, saved: State) -> None:
    needed = {"step", "state1", "state2"}
    if "state1" in saved and saved["state1"].dtype == torch.uint8:
        needed |= {"absmax1", "absmax2", "qmap1", "qmap2"}
    if missing := needed - saved.keys():
        raise ValueError(
            f"The saved optimizer state has {sorted(saved)} and lacks {sorted(missing)}. "
            "Load it into the kind of optimizer that saved it."
        )
    for key in ("state1", "state2"):
        if saved[key].shape != parameter.shape:
            raise ValueError(
                f"The saved optimizer state has shape {tuple(saved[key].shape)} for a parameter of shape "
                f"{tuple(parameter.shape)}. Build the optimizer over the same parameters, in the same order."
            )
