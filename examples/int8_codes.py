"""Shards your own int8 layers with IntCodes, and trains their scales and low-rank adapters.

    python examples/int8_codes.py
    torchrun --nproc_per_node 2 examples/int8_codes.py

The same network trains twice, to the same loss: under torch's FullyShardedDataParallel, and under Booster.
"""

import argparse

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.distributed.fsdp import FullyShardedDataParallel
from torch.distributed.fsdp.wrap import ModuleWrapPolicy

import colossal_lite
from colossal_lite import Booster
from colossal_lite.accelerator import get_accelerator
from colossal_lite.plugins import TorchFSDPPlugin
from colossal_lite.quantization import IntCodes

WIDTH = 32
SAMPLES_PER_STEP = 120


class Int8Linear(nn.Module):
    """Frozen int8 weights, with a trainable scale for each row and a trainable low-rank adapter."""

    def __init__(self, weight, rank=4):
        super().__init__()
        row_max = weight.abs().amax(dim=1, keepdim=True)
        self.codes = IntCodes((127 * weight / row_max).round().to(torch.int8))
        self.scale = nn.Parameter(row_max)
        self.down = nn.Parameter(torch.randn(rank, weight.shape[1]) / weight.shape[1] ** 0.5)
        self.up = nn.Parameter(torch.zeros(weight.shape[0], rank))

    def forward(self, x):
        weight = self.codes() * (self.scale / 127)
        return F.linear(x, weight) + F.linear(F.linear(x, self.down), self.up)


def network(layers):
    return nn.Sequential(layers[0], nn.Tanh(), layers[1]).to(get_accelerator().get_current_device())


def make_task():
    """An int8 network, and a teacher to imitate, whose weights differ from it by a low-rank change."""
    torch.manual_seed(0)
    dense = [nn.Linear(WIDTH, WIDTH, bias=False).requires_grad_(False) for _ in range(2)]
    student = network([Int8Linear(layer.weight) for layer in dense])
    for layer in dense:
        layer.weight += torch.randn(WIDTH, 2) @ torch.randn(2, WIDTH) / 20
    return student, network(dense)


def make_optimizer(model):
    return torch.optim.AdamW([parameter for parameter in model.parameters() if parameter.requires_grad], lr=0.02)


def train(model, teacher, optimizer, backward, steps):
    """Returns each step's loss, averaged over the ranks."""
    generator, losses = torch.Generator().manual_seed(1), []
    for _ in range(steps):
        x = torch.randn(SAMPLES_PER_STEP, WIDTH, generator=generator)[dist.get_rank() :: dist.get_world_size()]
        x = x.to(get_accelerator().get_current_device())
        loss = F.mse_loss(model(x), teacher(x))
        backward(loss)
        optimizer.step()
        optimizer.zero_grad()
        losses.append(loss.detach())
    total = torch.stack(losses)
    dist.all_reduce(total)
    return (total / dist.get_world_size()).tolist()


def train_with_torch_fsdp(steps):
    model, teacher = make_task()
    # A unit's parameters must share one dtype and all be frozen or all trainable, so the codes get units of their own.
    model = FullyShardedDataParallel(
        model, auto_wrap_policy=ModuleWrapPolicy([IntCodes]), device_id=get_accelerator().get_current_device()
    )
    return train(model, teacher, make_optimizer(model), torch.Tensor.backward, steps)


def train_with_booster(steps):
    model, teacher = make_task()
    booster = Booster(plugin=TorchFSDPPlugin())
    model, optimizer, *_ = booster.boost(model, make_optimizer(model))
    return train(model, teacher, optimizer, lambda loss: booster.backward(loss, optimizer), steps)


def main(argv=None):
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--steps", type=int, default=60)
    args = parser.parse_args(argv)
    if args.steps < 1:
        parser.error("--steps must be at least 1")
    if not dist.is_initialized():
        colossal_lite.launch_from_torch()

    losses = {"FullyShardedDataParallel": train_with_torch_fsdp(args.steps), "Booster": train_with_booster(args.steps)}
    if dist.get_rank() == 0:
        for name, values in losses.items():
            print(f"{name}: loss {values[0]:.5f} -> {values[-1]:.5f}")
    return losses


if __name__ == "__main__":
    main()
    dist.destroy_process_group()
