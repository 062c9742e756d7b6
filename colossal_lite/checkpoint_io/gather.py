"""Brings sharded tensors to rank 0, one at a time. No other rank ever holds a whole one."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from .. import shards
from ..peers import Peers


@dataclass
class Entry:
    """One item of a file. Every rank calls `fetch`, in the same order; rank 0 gets the value."""

    size: int
    fetch: Callable[[Peers], Any]


def plain_values(part: Tensor) -> Tensor:
    """The numbers that a tensor subclass, such as torchao's NF4Tensor, stands for."""
    if type(part) in (Tensor, torch.nn.Parameter):
        return part
    return part.get_original_weight() if hasattr(part, "get_original_weight") else part.dequantize()


def entry_of(value: Any, peers: Peers, snapshot: bool = False) -> Entry:
    """With `snapshot`, this rank's part is copied now, and later steps can't change what is fetched."""
    if not isinstance(value, Tensor):
        return Entry(0, lambda _: value)
    holders = _holders(value, peers)
    part = shards.local(value) if peers.rank in holders else None
    if snapshot and part is not None:
        part = plain_values(part).to("cpu", copy=True)
    shape, dtype = value.shape, value.dtype

    def fetch(channel: Peers) -> Tensor | None:
        if part is None:
            return None
        own = plain_values(part).cpu().contiguous()
        if len(holders) == 1:
            # torch.save would write all of a larger storage.
            return own if own.untyped_storage().nbytes() == own.nbytes else own.clone()
        if channel.rank != 0:
            if own.numel():
                dist.send(own.view(-1).view(torch.uint8), group=channel.side_group, group_dst=0)
            return None
        whole = torch.empty(shape, dtype=dtype, device="cpu")
        for position, holder in enumerate(holders):
            rows = whole[shards.chunk_rows(len(whole), position, len(holders))]
            if holder == 0:
                rows.copy_(own)
            elif rows.numel():
                dist.recv(rows.view(-1).view(torch.uint8), group=channel.side_group, group_src=holder)
        return whole

    return Entry(value.numel() * value.element_size(), fetch)


def entry_of_all(values: dict[str, Any], peers: Peers, snapshot: bool) -> Entry:
    entries = {key: entry_of(value, peers, snapshot) for key, value in values.items()}
    return Entry(sum(entry.size for entry in entries.values()), lambda channel: fetch_all(entries, channel))


def fetch_all(entries: dict[Any, Entry], channel: Peers) -> dict[Any, Any]:
    fetched = {id(entry): entry for entry in entries.values()}
    values = {identity: entry.fetch(channel) for identity, entry in fetched.items()}
    return {key: values[id(entry)] for key, entry in entries.items()}


def _holders(tensor: Tensor, peers: Peers) -> list[int]:
    """The ranks whose parts, in order, make up rank 0's copy. Only those ranks are sure to get the full list."""
    group = shards.shard_group(tensor)
    if group is None or group.size() == 1:
        return [0]
    if peers.group is None:
        raise ValueError("This model is sharded, so every rank has to take part. Save it through its Booster.")
    holders = [dist.get_group_rank(peers.group, rank) for rank in dist.get_process_group_ranks(group)]
    return holders if 0 in holders else []
