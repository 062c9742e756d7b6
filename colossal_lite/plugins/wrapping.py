"""What the DDP and FSDP plugins share: they place the weights themselves, and wrap the model."""

from typing import Any

import torch.distributed as dist
from torch import nn

from ..comm.config import FP8Config
from ..interface import ModelWrapper, OptimizerWrapper
from ..quantization.convert import swap_modules
from ..transforms.context import Context, current_context
from .base import Configured, DPPluginBase
from .optimizer_swap import optimizer_following


class WrappingPlugin(DPPluginBase):
    _places_weights = True

    def __init__(self, fp8_communication: bool | FP8Config) -> None:
        super().__init__()
        if not isinstance(fp8_communication, bool | FP8Config):
            raise TypeError(f"fp8_communication takes True, False or an FP8Config, got {fp8_communication!r}.")
        self._fp8 = FP8Config() if fp8_communication is True else fp8_communication

    def configure(
        self, model: Any, optimizer: Any = None, criterion: Any = None, dataloader: Any = None, lr_scheduler: Any = None
    ) -> Configured:
        with optimizer_following(model, optimizer):
            wrapped = self._wrap(model, optimizer, current_context())
        return wrapped, optimizer and OptimizerWrapper(optimizer), criterion, dataloader, lr_scheduler

    def _wrap(self, model: nn.Module, optimizer: Any, context: Context) -> ModelWrapper:
        """May replace the parameters. The optimizer is there to be checked; it follows them afterwards."""
        raise NotImplementedError

    def _before_transforms(self, model: nn.Module, context: Context) -> nn.Module:
        # SyncBatchNorm has no CPU kernel.
        if self.world_size > 1 and context.device_type != "cpu":
            return synchronize_batch_norms(model, self._mesh.whole_group)
        return model


def synchronize_batch_norms(model: nn.Module, group: dist.ProcessGroup) -> nn.Module:
    """torch's converter also replaces subclasses, and loses what their forward adds, such as a fused activation."""
    converted = {
        module: nn.SyncBatchNorm.convert_sync_batchnorm(module, group)
        for module in model.modules()
        if type(module).forward is nn.BatchNorm2d.forward
    }
    if model in converted:
        return converted[model]
    swap_modules(model, converted)
    return model
