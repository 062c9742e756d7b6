"""A plugin of your own: data parallelism that averages each gradient as soon as backward has made it.

python examples/custom_plugin.py
torchrun --nproc_per_node 2 examples/custom_plugin.py
"""

from contextlib import contextmanager

import torch
import torch.distributed as dist
from torch import nn
from torch.utils.data import TensorDataset

import colossal_lite
from colossal_lite import Booster
from colossal_lite.accelerator import get_accelerator
from colossal_lite.cluster import DistCoordinator
from colossal_lite.plugins import DPPluginBase


class AllReducePlugin(DPPluginBase):
    """Every rank must use every trainable parameter in each step.

    The device, mixed precision, clipping, LoRA, the data loader and checkpoints come from Booster and the base class.
    """

    syncing = True

    def configure(self, model, optimizer=None, criterion=None, dataloader=None, lr_scheduler=None):
        for tensor in (*model.parameters(), *model.buffers()):
            dist.broadcast(tensor.detach(), src=0)
            if tensor.requires_grad:
                tensor.register_post_accumulate_grad_hook(self.average)
        return model, optimizer, criterion, dataloader, lr_scheduler

    def average(self, parameter: nn.Parameter) -> None:
        if self.syncing:
            dist.all_reduce(parameter.grad.div_(self.world_size))

    @contextmanager
    def no_sync(self, model, optimizer=None):
        self.syncing = False
        try:
            yield
        finally:
            self.syncing = True


def main() -> float:
    device = get_accelerator().get_current_device()
    plugin = AllReducePlugin()
    booster = Booster(plugin=plugin)

    x, truth = torch.randn(240, 8), torch.randn(1, 8)
    loader = plugin.prepare_dataloader(TensorDataset(x, x @ truth.T), max(24 // plugin.world_size, 1), shuffle=True)
    model = nn.Linear(8, 1, bias=False)
    model, optimizer, *_ = booster.boost(model, torch.optim.SGD(model.parameters(), lr=0.1))
    for _ in range(2):
        for inputs, targets in loader:
            booster.backward((model(inputs.to(device)) - targets.to(device)).square().mean(), optimizer)
            optimizer.step()
            optimizer.zero_grad()

    error = ((model.weight.cpu() - truth).norm() / truth.norm()).item()
    DistCoordinator().print_on_master(f"distance from the true weights: {error:.2%}")
    return error


if __name__ == "__main__":
    colossal_lite.launch_from_torch()
    main()
