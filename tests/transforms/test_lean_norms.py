"""The lean RMS norm against transformers' own."""

import copy

import pytest
import torch

from colossal_lite import Booster
from tests.models import (
    gradients,
    loss_of,
    masked_batch,
    saved_tensors,
    tiny,
)
from tests.ranks import relative_error


@pytest.mark.parametrize("family", ["llama", "gemma"])
def test_a_bf16_model_is_as_close_to_fp32_as_without_us(family):
    exact = tiny(family, head_dim=16).bfloat16().float()
    for name, parameter in exact.named_parameters():
        if "norm" in name:
            parameter.data = (torch.rand_like(parameter) + 0.5).bfloat16().float()
    stock, ours = copy.deepcopy(exact).bfloat16(), Booster().boost(copy.deepcopy(exact).bfloat16())[0]
    for model in (exact, stock, ours):
        loss_of(model, masked_batch()).backward()
    assert ("forward" in vars(ours.model.norm)) == (family == "llama")
    for name, expected in gradients(exact).items():
        assert relative_error(gradients(ours)[name], expected) < 1.5 * relative_error(gradients(stock)[name], expected)


def test_a_norm_keeps_no_fp32_copy_of_its_input():
    inputs = torch.randn(50, 64).bfloat16().requires_grad_()

    def kept_bytes(fast_paths):
        norm = Booster(fast_paths=fast_paths).boost(tiny().bfloat16())[0].model.norm
        return sum({tensor.data_ptr(): tensor.nbytes for tensor in saved_tensors(lambda: norm(inputs))}.values())

    assert kept_bytes(True) < 1.1 * inputs.nbytes and kept_bytes(False) > 3 * inputs.nbytes
