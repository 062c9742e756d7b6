"""Mixtures of experts, and their quantized weights as bitsandbytes alone rounds them."""

import bitsandbytes.functional as bnb
import torch

from colossal_lite.quantization.convert import quantized_layers


def rounded(weight, kind="nf4", nested=True):
    if kind == "int8":
        codes, scales, _ = bnb.int8_vectorwise_quant(weight.flatten(0, -2).half())
        return (codes * scales[:, None] / 127).reshape(weight.shape)
    blocks = weight.reshape(-1, 64) if weight.numel() % 64 == 0 else weight.flatten()
    codes = bnb.quantize_4bit(blocks.contiguous(), quant_type=kind, compress_statistics=nested)
    return bnb.dequantize_4bit(*codes).reshape(weight.shape)


@torch.no_grad()
def round_like(ours, base):
    """Rounds those weights of the plain `base` that are quantized in `ours`. Returns their names."""
    inner = ours.get_base_model() if hasattr(ours, "get_base_model") else ours
    layers = {
        layer.dense_name(path).replace(".base_layer", ""): layer for path, layer in quantized_layers(inner).items()
    }
    for name, layer in layers.items():
        weight = base.get_parameter(name).T if layer.replaces_transposed else base.get_parameter(name)
        weight.copy_(rounded(weight, layer.format.kind, layer.format.nested))
    return list(layers)
