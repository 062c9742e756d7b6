"""The quantized layers and the FP8 codec on the device, against the same arithmetic in plain torch on the CPU."""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ..accelerator import get_accelerator, native_dtypes
from ..comm.codec import Codec, Scratch
from ..quantization import BnbQuantizationConfig, quantize_model
from ..quantization.formats import WeightFormat
from ..quantization.layers import QuantizedStack
from ..quantization.stacks import LowRank, Stack
from .outcomes import relative_error, within

# A row isn't a whole number of blocks, which some kernels have got wrong.
_ROWS, _COLUMNS, _BLOCK = 192, 160, 64
_PLAIN = "plain torch"


def _nf4_levels() -> Tensor:
    """As Dettmers et al. (2023) define them: quantiles of a normal distribution, 7 below zero and 8 above."""
    outermost = 1 - (1 / 30 + 1 / 32) / 2
    below, above = (torch.special.ndtri(torch.linspace(0.5, outermost, count + 1)[1:]) for count in (7, 8))
    return torch.cat([-below, torch.zeros(1), above]) / above.max()


def _rounded_to_nf4(weight: Tensor) -> Tensor:
    blocks, levels = weight.view(-1, _BLOCK), _nf4_levels()
    scales = blocks.abs().amax(1, keepdim=True)
    return (levels[((blocks / scales)[..., None] - levels).abs().argmin(-1)] * scales).view_as(weight)


def _rounded_to_int8(weight: Tensor) -> Tensor:
    scales = weight.abs().amax(1, keepdim=True) / 127
    return (weight / scales).round() * scales


def _layer_error(config: BnbQuantizationConfig, rounded: Callable[[Tensor], Tensor], dtype: torch.dtype) -> float:
    """Of the outputs and the input's gradient together."""
    torch.manual_seed(0)
    device, layer = get_accelerator().get_current_device(), nn.Linear(_COLUMNS, _ROWS, bias=False)
    weight = layer.weight.data = torch.randn(_ROWS, _COLUMNS).half().float() / 16
    inputs, grad = torch.randn(16, _COLUMNS), torch.randn(16, _ROWS)
    quantized = quantize_model(nn.Sequential(layer), config).to(device)
    on_device = inputs.to(device, dtype, copy=True).requires_grad_()
    outputs = quantized(on_device)
    (grad_inputs,) = torch.autograd.grad(outputs, on_device, grad.to(outputs))
    expected = torch.cat([inputs @ rounded(weight).T, grad @ rounded(weight)], 1)
    return relative_error(torch.cat([outputs, grad_inputs], 1), expected)


def layers_4bit() -> str:
    # Unrounded weights would be off by 0.09.
    errors = {}
    for name, nested, dtype in (("NF4", False, torch.float32), ("doubly quantized", True, native_dtypes()[0])):
        config = BnbQuantizationConfig(
            load_in_4bit=True, bnb_4bit_quant_type="nf4", bnb_4bit_use_double_quant=nested, skip_modules=[]
        )
        errors[name] = (_layer_error(config, _rounded_to_nf4, dtype), 0.02 if nested else 0.01)
    return within(_PLAIN, errors)


def layers_8bit() -> str:
    # A quantizer that works in fp16 puts a few codes next to these, and each of those is off by 1/127.
    config = BnbQuantizationConfig(load_in_8bit=True, skip_modules=[])
    return within(_PLAIN, {"int8": (_layer_error(config, _rounded_to_int8, torch.float32), 0.004)})


def experts() -> str:
    """Codes and an adapter in grouped products, where some experts get no token."""
    torch.manual_seed(0)
    device, counts = get_accelerator().get_current_device(), torch.arange(40) % 3 * 5
    weight, chosen = torch.randn(40, 48, _COLUMNS).half().float() / 16, torch.arange(40).repeat_interleave(counts)
    layer = QuantizedStack(weight.to(device), WeightFormat("nf4", 40 * 48, _COLUMNS, _BLOCK), None)
    grad = torch.randn(len(chosen), 48)
    plain = [torch.randn(shape) / 4 for shape in ((len(chosen), _COLUMNS), (40, 48, 3), (40, 3, _COLUMNS))]
    rows, left, right = ours = [tensor.to(device, copy=True).requires_grad_() for tensor in plain]
    stack: Any = Stack(layer, adapters=(LowRank(left, right, 0.5),), is_transposed=True)
    outputs = F.grouped_mm(rows.to(native_dtypes()[0]), stack, offs=counts.cumsum(0).to(device, torch.int32))
    actual = outputs, *torch.autograd.grad(outputs, ours, grad.to(outputs))
    rows, left, right = (tensor.requires_grad_() for tensor in plain)
    outputs = ((_rounded_to_nf4(weight) + 0.5 * left @ right)[chosen] @ rows[:, :, None])[:, :, 0]
    errors = map(relative_error, actual, (outputs, *torch.autograd.grad(outputs, plain, grad)))
    return within(
        _PLAIN, {name: (error, 0.02) for name, error in zip(("outputs", "inputs", "B", "A"), errors, strict=True)}
    )


def fp8_codec() -> str:
    torch.manual_seed(0)
    device, errors = get_accelerator().get_current_device(), {}
    for name, dtype in (("e4m3", torch.float8_e4m3fn), ("e5m2", torch.float8_e5m2)):
        codec = Codec(name)
        blocks = torch.randn(64, codec.block_size) * torch.logspace(-3, 3, 64)[:, None]
        scales = blocks.abs().amax(1, keepdim=True) / torch.finfo(dtype).max
        values = blocks.flatten().to(device)
        message = torch.empty(codec.message_size(len(values)), dtype=torch.uint8, device=device)
        codec.encode(values, message, Scratch())
        codec.decode(message, decoded := torch.empty_like(values), Scratch())
        # The two round a tie differently. Values that weren't rounded at all would be off by 0.026 or more.
        expected = (blocks / scales).to(dtype).float()
        errors[name] = (relative_error(decoded.cpu().view_as(blocks) / scales, expected), 0.02)
    return within("torch's FP8 casts", errors)
