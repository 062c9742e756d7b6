"""Quantized layers hold bitsandbytes' numbers, in shards, and no dense weight."""

import bitsandbytes.functional as bnb
import pytest
import torch
from torch import nn

from colossal_lite.distributed import shards
from colossal_lite.quantization import Linear4bit, quantize_model
from tests.models import (
    boosted,
    logits_of,
    lora,
    nf4,
    sgd,
    tiny,
    train,
)
from tests.ranks import relative_error, run_ranks

SHAPES = [(64, 64), (5, 7), (1, 1), (33, 100), (576, 576)]


def stack_of_layers():
    torch.manual_seed(0)
    return nn.Sequential(*(nn.Linear(columns, rows) for rows, columns in SHAPES))


def sharded_codes(config):
    _, model, _ = boosted("fsdp", stack_of_layers(), quantization=config)
    layers = [layer for layer in model.modules() if isinstance(layer, Linear4bit)]
    return [
        (shards.whole(layer.stored.values), layer.stored.scales.full_tensor(), layer.dequantize()) for layer in layers
    ]


@pytest.mark.parametrize("quant_type", ["nf4", "fp4"])
@pytest.mark.parametrize("nested", [False, True])
def test_codes_and_scales_are_bitsandbytes_own_for_any_shape(quant_type, nested):
    config = nf4(bnb_4bit_quant_type=quant_type, bnb_4bit_use_double_quant=nested, skip_modules=[])
    for layer, (codes, scales, dense) in zip(stack_of_layers(), run_ranks(3, sharded_codes, config)[2], strict=True):
        expected, state = bnb.quantize_4bit(layer.weight.data, quant_type=quant_type, compress_statistics=nested)
        assert torch.equal(codes, expected.flatten())
        pieces = (state.offset.reshape(1), state.state2.absmax, state.absmax) if nested else (state.absmax,)
        expected_scales = torch.cat([piece.view(torch.uint8) for piece in pieces])
        assert torch.equal(scales.view(torch.uint8)[: len(expected_scales)], expected_scales)
        assert relative_error(dense, layer.weight) < 0.15


def held_bytes():
    _, model, _ = boosted("fsdp-qlora", tiny(hidden_size=128, intermediate_size=384), lora_config=lora())
    train(model, sgd(model), "llama", range(1))
    tensors = [*model.parameters(), *model.buffers()]
    assert not any(getattr(module, "source", None) is not None for module in model.modules())
    return sum(shards.local(tensor).untyped_storage().nbytes() for tensor in tensors)


def test_a_rank_holds_its_share_of_the_quantized_bytes():
    (whole,) = run_ranks(1, held_bytes)
    assert whole < 0.25 * sum(p.nbytes for p in tiny(hidden_size=128, intermediate_size=384).parameters())
    for ranks in (2, 3):
        assert run_ranks(ranks, held_bytes) == pytest.approx([whole / ranks] * ranks, rel=0.05)


@pytest.mark.parametrize("family", ["llama", "mixtral"])
def test_a_quantized_model_runs_in_float64(family):
    model = quantize_model(tiny(family), nf4())
    expected = logits_of(model)
    assert relative_error(logits_of(model.double()), expected.double()) < 1e-5


def test_backward_keeps_no_dense_weight():
    layer = quantize_model(nn.Sequential(nn.Linear(64, 128)), nf4(skip_modules=[]))[0]
    x, saved = torch.randn(3, 64, requires_grad=True), []
    with torch.autograd.graph.saved_tensors_hooks(lambda tensor: saved.append(tensor.dtype) or tensor, lambda t: t):
        layer(x)
    assert saved == [torch.uint8, torch.int32]
    layer(x).sum().backward()
    assert relative_error(x.grad[0], layer.weight.sum(0)) < 1e-6
    assert (layer.weight.shape, layer.weight.dtype) == ((128, 64), torch.float32)
    with pytest.raises(RuntimeError, match="read-only"):
        layer.weight.data += 1
    before = layer.dequantize(torch.float32)
    assert torch.equal(layer.half().dequantize(torch.float32), before) and layer.weight.dtype == torch.float16
