"""FSDP over a quantized base: its codes and scales are sharded and travel packed, and only the adapters train."""

import os
import warnings
from typing import Any

import torch
from torch import nn

from ..quantization import BnbQuantizationConfig
from ..quantization.convert import quantized_layers
from .fsdp import TorchFSDPPlugin


def default_quantization() -> BnbQuantizationConfig:
    return BnbQuantizationConfig(load_in_4bit=True, bnb_4bit_quant_type="nf4", bnb_4bit_use_double_quant=True)


class FSDPQLoRAPlugin(TorchFSDPPlugin):
    """`TorchFSDPPlugin`, but `enable_lora` quantizes by default: NF4 with double quantization."""

    def enable_lora(
        self,
        model: nn.Module,
        pretrained_dir: str | os.PathLike[str] | None = None,
        lora_config: Any = None,
        bnb_quantization_config: BnbQuantizationConfig | None = None,
    ) -> nn.Module:
        return super().enable_lora(
            model, pretrained_dir, lora_config, bnb_quantization_config or default_quantization()
        )

    def _before_transforms(self, model: nn.Module, compute_dtype: torch.dtype | None) -> nn.Module:
        if not quantized_layers(model):
            warnings.warn(
                "FSDPQLoRAPlugin got a model with no quantized layer, and shards it as it is. Call "
                "booster.enable_lora() before boost(), or use TorchFSDPPlugin.",
                stacklevel=3,
            )
        return super()._before_transforms(model, compute_dtype)
