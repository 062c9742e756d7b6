"""A regression under TorchDDPPlugin, with gradient accumulation and an evaluation that counts each sample once.

python examples/ddp.py
torchrun --nproc_per_node 2 examples/ddp.py
"""

import argparse
from contextlib import nullcontext

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.utils.data import TensorDataset

import colossal_lite
from colossal_lite import Booster
from colossal_lite.accelerator import get_accelerator
from colossal_lite.cluster import DistCoordinator
from colossal_lite.plugins import TorchDDPPlugin

MICRO_BATCHES = 2


def make_data(size: int) -> TensorDataset:
    x = torch.randn(size, 4)
    return TensorDataset(x, x[:, :1] * x[:, 1:2] + x[:, 2:3].sin())


@torch.no_grad()
def mean_squared_error(model: nn.Module, loader) -> float:
    device = get_accelerator().get_current_device()
    total = torch.zeros((), device=device)
    for x, y in loader:
        total += F.mse_loss(model(x.to(device)), y.to(device), reduction="sum")
    # After the loop, not in it: the ranks may have had different numbers of batches.
    dist.all_reduce(total)
    return total.item() / len(loader.dataset)


def main(argv: list[str] | None = None) -> list[float]:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--epochs", type=int, default=8)
    args = parser.parse_args(argv)
    coordinator, device = DistCoordinator(), get_accelerator().get_current_device()
    plugin = TorchDDPPlugin()
    booster = Booster(plugin=plugin)

    # launch() gave every rank the same seed, so they all make the same data.
    loader = plugin.prepare_dataloader(make_data(960), batch_size=max(48 // plugin.world_size, 1), shuffle=True)
    held_out = plugin.prepare_dataloader(make_data(101), batch_size=25, evaluation=True)
    model = nn.Sequential(nn.Linear(4, 64), nn.GELU(), nn.Linear(64, 1))
    optimizer = torch.optim.AdamW(model.parameters(), lr=2e-2)
    model, optimizer, *_ = booster.boost(model, optimizer)

    errors = [mean_squared_error(model, held_out)]
    for epoch in range(args.epochs):
        for number, (x, y) in enumerate(loader, start=1):
            ends_step = number % MICRO_BATCHES == 0 or number == len(loader)
            with nullcontext() if ends_step else booster.no_sync(model):
                booster.backward(F.mse_loss(model(x.to(device)), y.to(device)) / MICRO_BATCHES, optimizer)
            if ends_step:
                optimizer.clip_grad_by_norm(1.0)
                optimizer.step()
                optimizer.zero_grad()
        errors.append(mean_squared_error(model, held_out))
        coordinator.print_on_master(f"epoch {epoch}: held-out error {errors[-1]:.4f}")
    return errors


if __name__ == "__main__":
    colossal_lite.launch_from_torch()
    main()
