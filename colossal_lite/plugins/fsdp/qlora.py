"""FSDP over a quantized base: its codes and scales are sharded and travel packed, and only the adapters train."""

import warnings
from typing import Any

from torch import nn

from ...checkpoint_io import FSDPQLoRACheckpointIO
from ...quantization.config import default_quantization
from ...quantization.convert import quantized_layers
from ...transforms.context import Context
from .plugin import TorchFSDPPlugin


class FSDPQLoRAPlugin(TorchFSDPPlugin):
    """`TorchFSDPPlugin`, but `enable_lora` quantizes by default: NF4 with double quantization."""

    _checkpoint_io_class = FSDPQLoRACheckpointIO

    def enable_lora(
        self, model: nn.Module, pretrained_dir: Any = None, lora_config: Any = None, bnb_quantization_config: Any = None
    ) -> nn.Module:
        quantization = bnb_quantization_config or default_quantization()
        return super().enable_lora(model, pretrained_dir, lora_config, quantization)

    def _before_transforms(self, model: nn.Module, context: Context) -> nn.Module:
        if not quantized_layers(model):
            warnings.warn(
                "FSDPQLoRAPlugin got a model with no quantized layer, and shards it as it is. Call "
                "booster.enable_lora() before boost(), or use TorchFSDPPlugin.",
                stacklevel=3,
            )
        return super()._before_transforms(model, context)
