"""How a step's items are dealt to the ranks, and packed into rows."""

import heapq
import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

# Beyond this, a bin has enough small items that dealing them greedily already balances it.
_REFINED_UP_TO = 64
# What a micro-batch costs however short it is, in tokens: reading the weights, and launching the kernels. An allowance.
FIXED_TOKENS = 128


def deal(
    lengths: Sequence[int], ranks: int, budget: int, costs: Sequence[float] | None = None, stages: int = 1
) -> list[list[list[int]]]:
    """For each rank, the same number of micro-batches, alike in cost. Only a lone item may exceed `budget` tokens."""
    costs = lengths if costs is None else costs
    rounds = math.ceil(sum(min(length, budget) for length in lengths) / (ranks * budget)) or 1
    rounds = max(rounds, filling_rounds(sum(lengths), sum(length > 0 for length in lengths), ranks, stages))
    while True:
        bins = _balanced_bins(costs, ranks * rounds)
        if all(sum(lengths[i] > 0 for i in members) < 2 or _load(members, lengths) <= budget for members in bins):
            # Sorted, so that the micro-batches that run side by side are the most alike.
            bins.sort(key=lambda members: -_load(members, costs))
            return [bins[rank::ranks] for rank in range(ranks)]
        rounds += 1 + rounds // 16


def filling_rounds(tokens: int, items: int, copies: int, stages: int) -> int:
    """A pipeline takes (rounds + stages - 1) x (tokens / rounds + FIXED_TOKENS), which is least at this."""
    return min(round(math.sqrt((stages - 1) * tokens / copies / FIXED_TOKENS)), math.ceil(items / copies))


def _load(members: list[int], sizes: Sequence[float]) -> float:
    return sum(sizes[index] for index in members)


def _balanced_bins(costs: Sequence[float], count: int) -> list[list[int]]:
    bins: list[list[int]] = [[] for _ in range(count)]
    loads = [(0.0, position) for position in range(count)]
    for index in sorted(range(len(costs)), key=lambda index: -costs[index]):
        load, position = loads[0]
        bins[position].append(index)
        heapq.heapreplace(loads, (load + costs[index], position))
    while len(costs) <= _REFINED_UP_TO and _swap_to_balance(bins, costs):
        pass
    return bins


def _swap_to_balance(bins: list[list[int]], costs: Sequence[float]) -> bool:
    by_load = sorted(bins, key=lambda members: _load(members, costs))
    light, heavy = by_load[0], by_load[-1]
    gap = _load(heavy, costs) - _load(light, costs)
    swaps = ((abs(gap - 2 * (costs[a] - costs[b])), a, b) for a in heavy for b in light)
    remaining, a, b = min(swaps, default=(gap, 0, 0))
    # By a whole token, so that rounding can't swap two items back and forth.
    if improves := remaining <= gap - 1:
        heavy[heavy.index(a)], light[light.index(b)] = b, a
    return improves


def cost(config: Any, tokens: int, labels: int) -> float:
    """A sample's products, in units of one token's way through the blocks, whose weights are some 12 x width^2 each."""
    width, layers = getattr(config, "hidden_size", None), getattr(config, "num_hidden_layers", None)
    if not width or not layers:
        return tokens
    return tokens + (tokens**2 + labels * config.vocab_size / layers) / (12 * width)


def pack(samples: Sequence[tuple[np.ndarray, np.ndarray]], with_positions: bool = False) -> dict[str, Any]:
    """One row, on the host. Positions restart at each sample, which tells the model not to attend across them."""
    columns = {
        "input_ids": [ids for ids, _ in samples],
        "labels": [labels for _, labels in samples],
        "position_ids": [np.arange(len(ids)) for ids, _ in samples],
    }
    inputs = {name: torch.from_numpy(np.concatenate(parts))[None] for name, parts in columns.items()}
    if len(samples) == 1 and not with_positions:
        del inputs["position_ids"]
    return inputs | {"use_cache": False}
