"""Booster's step time over that of the same DDP or FSDP2 loop written by hand. The two take turns, step by step."""

import argparse
import os
import statistics
import time

import ranks
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel

import colossal_lite
from colossal_lite.accelerator import get_accelerator
from colossal_lite.plugins import TorchDDPPlugin, TorchFSDPPlugin


def network(width):
    """Plain torch layers, which none of Booster's transforms speeds up, so that only its cost shows."""
    layers = (nn.TransformerEncoderLayer(width, 8, 4 * width, dropout=0.0, batch_first=True) for _ in range(6))
    return nn.Sequential(*layers).to(get_accelerator().get_current_device())


def by_hand(kind, width):
    model = network(width)
    if kind == "DDP":
        model = DistributedDataParallel(model)
    else:
        mesh = init_device_mesh(get_accelerator().name, (dist.get_world_size(),))
        for module in (*model, model):
            fully_shard(module, mesh=mesh)
    optimizer = torch.optim.AdamW(model.parameters())

    def step(inputs):
        model(inputs).square().mean().backward()
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()

    return step


def with_booster(kind, width):
    booster, model = (
        colossal_lite.Booster(plugin=(TorchDDPPlugin if kind == "DDP" else TorchFSDPPlugin)()),
        network(width),
    )
    model, optimizer, *_ = booster.boost(model, torch.optim.AdamW(model.parameters()))

    def step(inputs):
        booster.backward(model(inputs).square().mean(), optimizer)
        optimizer.clip_grad_by_norm(1.0)
        optimizer.step()
        optimizer.zero_grad()

    return step


def on_a_rank(width, steps):
    colossal_lite.launch_from_torch(verbose=False)
    inputs, seconds = torch.randn(4, 128, width, device=get_accelerator().get_current_device()), {}
    for kind in ("DDP", "FSDP"):
        loops, seconds[kind] = [by_hand(kind, width), with_booster(kind, width)], [[], []]
        for number in range(steps + 2):
            for which in (0, 1) if number % 2 else (1, 0):
                dist.barrier()
                started = time.perf_counter()
                loops[which](inputs)
                get_accelerator().synchronize()
                seconds[kind][which].append(time.perf_counter() - started)
    ranks.report(seconds=seconds)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--ranks", type=int, default=torch.cuda.device_count() or 2)
    parser.add_argument("--width", type=int, default=384)
    parser.add_argument("--steps", type=int, default=40)
    arguments = parser.parse_args()
    if "RANK" in os.environ:
        return on_a_rank(arguments.width, arguments.steps)
    result = ranks.run(arguments.ranks, __file__, "--width", arguments.width, "--steps", arguments.steps)[0]
    for kind, (hand, ours) in result["seconds"].items():
        ratios = [mine / theirs for mine, theirs in zip(ours[2:], hand[2:], strict=True)]
        low, middle, high = statistics.quantiles(ratios)
        print(f"{kind}: {middle:.3f} (quartiles {low:.3f}–{high:.3f}) of {statistics.median(hand[2:]):.2f} s by hand")


if __name__ == "__main__":
    main()
