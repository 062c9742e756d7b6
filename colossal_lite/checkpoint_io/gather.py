"""Brings sharded tensors to rank 0, one at a time. No other rank ever holds a whole one."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from ..distributed import shards
from ..distributed.peers import Peers
from ..distributed.stages import homes

NEEDS_EVERY_RANK = "This model is sharded, so every rank has to take part. Save it through its Booster."


@dataclass(eq=False)
class Entry:
    """One item of a file. Every rank calls `fetch`, in the same order; rank 0 gets the value."""

    size: int
    fetch: Callable[[Peers], Any]
    like: Tensor | None = None  # on the meta device, if the value is a tensor


def tensor_entry(like: Tensor, fetch: Callable[[Peers], Any]) -> Entry:
    return Entry(like.numel() * like.element_size(), fetch, torch.empty(like.shape, dtype=like.dtype, device="meta"))


def mapped(entry: Entry, convert: Callable[[Any], Tensor], like: Tensor) -> Entry:
    """Rank 0 converts the value when it is fetched."""
    return tensor_entry(like, lambda channel: channel.on_rank_zero(convert, entry.fetch(channel)))


def plain_values(part: Tensor) -> Tensor:
    """The numbers that a tensor subclass, such as torchao's NF4Tensor, stands for."""
    if type(part) in (Tensor, torch.nn.Parameter):
        return part
    return part.get_original_weight() if hasattr(part, "get_original_weight") else part.dequantize()


def entry_of(value: Any, peers: Peers, snapshot: bool = False) -> Entry:
    """With `snapshot`, this rank's part is copied now, and later steps can't change what is fetched."""
    if not isinstance(value, Tensor):
        return Entry(0, lambda _: value)
    is_split = shards.shard_count(value) > 1 or value in homes
    layout = homes.get(value) or (getattr(value, "device_mesh", None), getattr(value, "placements", None))
    if is_split and peers.group is None:
        raise ValueError(NEEDS_EVERY_RANK)
    part, region, shape = shards.local(value), shards.local_region(value), value.shape
    if snapshot and (is_split or peers.rank == 0):
        part = plain_values(part).to("cpu", copy=True)

    def fetch(channel: Peers) -> Tensor | None:
        if not is_split:
            return _compact(part) if channel.rank == 0 else None
        regions = channel.gather_once((shape, layout), region)
        whole = torch.empty(shape if channel.rank == 0 else 0, dtype=part.dtype, device="cpu")
        # Of the ranks that hold the same part, the first sends it.
        if channel.rank > 0 and regions.index(region) == channel.rank and part.numel():
            dist.send(_compact(part).view(-1).view(torch.uint8), group=channel.side_group, group_dst=0)
        for rank, place in enumerate(regions if channel.rank == 0 else ()):
            if rank == 0:
                whole[place] = _compact(part)
            elif regions.index(place) == rank and (received := whole[place].contiguous()).numel():
                dist.recv(received.view(-1).view(torch.uint8), group=channel.side_group, group_src=rank)
                whole[place] = received
        return whole

    return tensor_entry(value, fetch)


def joined(entries: dict[Any, Entry]) -> Entry:
    """Fetches a dict. An entry that is there under several keys travels once."""

    def fetch(channel: Peers) -> dict[Any, Any]:
        values = {entry: entry.fetch(channel) for entry in dict.fromkeys(entries.values())}
        return {key: values[entry] for key, entry in entries.items()}

    return Entry(sum(entry.size for entry in entries.values()), fetch)


def _compact(part: Tensor) -> Tensor:
    # torch.save would write all of a larger storage.
    values = plain_values(part).cpu().contiguous()
    return values if values.untyped_storage().nbytes() == values.nbytes else values.clone()
