"""Which samples make a step, and how they are dealt to the ranks. A step's samples never depend on the rank count."""

import functools
import heapq
import math
from typing import Any

import numpy as np
import torch

from ..accelerator import get_accelerator
from ..distributed.peers import Peers
from .samples import Samples

# Beyond this, a bin has enough small samples that dealing them greedily already balances it.
_REFINED_UP_TO = 64


def step_samples(step: int, count: int, batch_size: int, seed: int) -> list[int]:
    """An epoch's last step may be short."""
    epoch, position = divmod(step, math.ceil(count / batch_size))
    return _epoch_order(count, seed, epoch)[position * batch_size : (position + 1) * batch_size].tolist()


@functools.lru_cache(maxsize=1)
def _epoch_order(count: int, seed: int, epoch: int) -> np.ndarray:
    # RandomState's stream is frozen, so a run resumes in the same order after an upgrade of numpy.
    return np.random.RandomState([seed, epoch]).permutation(count)


def deal(lengths: dict[int, int], ranks: int, budget: int) -> list[list[list[int]]]:
    """For each rank, the same number of micro-batches, alike in tokens. Only a lone sample may exceed `budget`."""
    rounds = math.ceil(sum(min(length, budget) for length in lengths.values()) / (ranks * budget))
    while True:
        bins = _balanced_bins(lengths, ranks * rounds)
        if all(len(members) < 2 or sum(lengths[index] for index in members) <= budget for members in bins):
            # Sorted, so that the micro-batches that run side by side are the most alike.
            bins.sort(key=lambda members: -sum(lengths[index] for index in members))
            return [bins[rank::ranks] for rank in range(ranks)]
        rounds += 1 + rounds // 16


def _balanced_bins(lengths: dict[int, int], count: int) -> list[list[int]]:
    bins: list[list[int]] = [[] for _ in range(count)]
    loads = [(0, position) for position in range(count)]
    for index in sorted(lengths, key=lambda index: -lengths[index]):
        load, position = loads[0]
        bins[position].append(index)
        heapq.heapreplace(loads, (load + lengths[index], position))
    while len(lengths) <= _REFINED_UP_TO and _swap_to_balance(bins, lengths):
        pass
    return bins


def _swap_to_balance(bins: list[list[int]], lengths: dict[int, int]) -> bool:
    by_load = sorted(bins, key=lambda members: sum(lengths[index] for index in members))
    light, heavy = by_load[0], by_load[-1]
    gap = sum(lengths[index] for index in heavy) - sum(lengths[index] for index in light)
    swaps = ((abs(gap - 2 * (lengths[a] - lengths[b])), a, b) for a in heavy for b in light)
    remaining, a, b = min(swaps, default=(gap, 0, 0))
    if remaining < gap:
        heavy[heavy.index(a)], light[light.index(b)] = b, a
    return remaining < gap


def pack(samples: list[tuple[np.ndarray, np.ndarray]], device: torch.device | None = None) -> dict[str, Any]:
    """One row. Positions restart at each sample, which tells the model not to attend across them."""
    device = device or get_accelerator().get_current_device()
    columns = {
        "input_ids": [ids for ids, _ in samples],
        "labels": [labels for _, labels in samples],
        "position_ids": [np.arange(len(ids)) for ids, _ in samples],
    }
    inputs = {name: torch.from_numpy(np.concatenate(parts))[None].to(device) for name, parts in columns.items()}
    if len(samples) == 1:
        del inputs["position_ids"]
    return inputs | {"use_cache": False}


def micro_batches(samples: Samples, indices: list[int], peers: Peers, budget: int) -> list[tuple[dict[str, Any], int]]:
    """This rank's packed rows, each with its count of labels. That is 0 for a stand-in, whose loss must not count."""
    own = deal({index: int(samples.lengths[index]) for index in indices}, peers.size, budget)[peers.rank]
    # A rank with nothing to do still has to take part in the others' collectives.
    stand_in = [(samples[indices[0]][0][:2],) * 2]
    rows = (pack([samples[index] for index in members] or stand_in) for members in own)
    return [(row, int(samples.label_counts[members].sum())) for row, members in zip(rows, own, strict=True)]
