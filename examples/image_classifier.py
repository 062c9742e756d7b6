"""A convolutional network with batch norm tells the direction of stripes in noisy images.

    python examples/image_classifier.py
    torchrun --nproc_per_node 2 examples/image_classifier.py --plugin fsdp --output stripes.pt

It is laid out as a ColossalAI script is: the criterion, loader and scheduler go through boost().
"""

import argparse

import torch
import torch.distributed as dist
from torch import nn
from torch.utils.data import TensorDataset

import colossal_lite
from colossal_lite.accelerator import get_accelerator
from colossal_lite.booster import Booster
from colossal_lite.cluster import DistCoordinator
from colossal_lite.plugins import TorchDDPPlugin, TorchFSDPPlugin

PLUGINS = {"ddp": TorchDDPPlugin, "fsdp": TorchFSDPPlugin}


def make_images(count: int) -> TensorDataset:
    rows, columns = torch.meshgrid(torch.arange(12), torch.arange(12), indexing="ij")
    directions = torch.stack([rows, columns, rows + columns, rows - columns])
    labels = torch.randint(len(directions), (count,))
    stripes = torch.sin(1.5 * directions[labels] + 2 * torch.pi * torch.rand(count, 1, 1))
    return TensorDataset(stripes[:, None] + torch.randn(count, 3, 12, 12), labels)


def make_model() -> nn.Module:
    def block(inputs: int, outputs: int) -> nn.Module:
        return nn.Sequential(nn.Conv2d(inputs, outputs, 3, bias=False), nn.BatchNorm2d(outputs), nn.ReLU(inplace=True))

    return nn.Sequential(block(3, 8), block(8, 16), nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(16, 4))


@torch.no_grad()
def evaluate(model: nn.Module, loader) -> float:
    device = get_accelerator().get_current_device()
    correct = torch.zeros((), device=device)
    model.eval()
    for images, labels in loader:
        correct += (model(images.to(device)).argmax(dim=1) == labels.to(device)).sum()
    dist.all_reduce(correct)
    return correct.item() / len(loader.dataset)


def main(argv: list[str] | None = None) -> float:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--plugin", choices=PLUGINS, default="ddp")
    parser.add_argument("--mixed-precision", choices=["auto", "bf16", "fp16"])
    parser.add_argument("--epochs", type=int, default=4)
    parser.add_argument("--output", help="a file for the weights, which torch.load() opens")
    args = parser.parse_args(argv)
    coordinator, device = DistCoordinator(), get_accelerator().get_current_device()
    plugin = PLUGINS[args.plugin]()
    booster = Booster(plugin=plugin, mixed_precision=args.mixed_precision)

    batch_size = max(32 // coordinator.world_size, 2)
    loader = plugin.prepare_dataloader(make_images(320), batch_size, shuffle=True, drop_last=True)
    held_out = plugin.prepare_dataloader(make_images(129), batch_size=64, evaluation=True)
    model = make_model()
    optimizer = torch.optim.Adam(model.parameters(), lr=1e-2)
    scheduler = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, args.epochs)
    model, optimizer, criterion, loader, scheduler = booster.boost(
        model, optimizer, nn.CrossEntropyLoss(), loader, scheduler
    )

    for epoch in range(args.epochs):
        loader.sampler.set_epoch(epoch)
        model.train()
        for images, labels in loader:
            booster.backward(criterion(model(images.to(device)), labels.to(device)), optimizer)
            optimizer.step()
            optimizer.zero_grad()
        scheduler.step()

    accuracy = evaluate(model, held_out)
    coordinator.print_on_master(f"held-out accuracy: {accuracy:.1%}")
    if args.output:
        booster.save_model(model, args.output)
    return accuracy


if __name__ == "__main__":
    colossal_lite.launch_from_torch()
    main()
