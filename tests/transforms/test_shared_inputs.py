"""Layers on one input run as one function, and as by themselves wherever that isn't the same."""

import copy

import pytest
import torch
from peft import get_peft_model
from torch import nn

from colossal_lite import Booster
from tests.models import assert_close, backward_nodes, gradients, lora, randomize_adapter
from tests.ranks import relative_error


class Three(nn.Module):
    def __init__(self, between):
        super().__init__()
        self.first, self.second, self.third = nn.Linear(6, 5), nn.Linear(6, 4, bias=False), nn.Linear(6, 3)
        self.between, self.used = between, 3

    def forward(self, x):
        a = self.first(x)
        self.between(x)
        b, c = self.second(x), self.third(x)
        return torch.cat([a, b, c][: self.used], -1).sin()


def unchanged(_):
    pass


def functions_in(between=unchanged, change=unchanged, second_order=False, **options):
    """Checks the results against peft's, and counts our functions."""
    torch.manual_seed(0)
    options = {"target_modules": ["first", "second", "third"]} | options
    stock = randomize_adapter(get_peft_model(Three(between), lora(None, **options)))
    models, results = (Booster().boost(copy.deepcopy(stock))[0], stock), []
    for model in models:
        change(model.get_base_model())
        torch.manual_seed(1)
        x = torch.randn(2, 7, 6, requires_grad=True)
        outputs = model(x * 1)
        nodes = backward_nodes(outputs)
        loss = outputs.sum()
        (torch.autograd.grad(loss, x, create_graph=True)[0].square().sum() if second_order else loss).backward()
        results.append((torch.cat([outputs.flatten(), x.grad.flatten()]), nodes))
    assert relative_error(results[0][0], results[1][0]) < 1e-6
    assert_close(*map(gradients, models), 1e-6)
    return results[0][1]["_StoredLinearBackward"]


@pytest.mark.parametrize("second_order", [False, True])
def test_three_layers_are_one_function(second_order):
    assert functions_in(second_order=second_order) == 1
    assert functions_in(second_order=second_order, rank_pattern={"second": 6}, alpha_pattern={"second": 12}) == 1


def test_an_unused_output_gives_its_adapter_no_gradient():
    assert functions_in(change=lambda model: setattr(model, "used", 2)) == 1


def test_they_run_alone_after_a_write_to_the_input_and_under_hooks_dropout_or_unlike_scalings():
    def hook(model):
        model.third.register_forward_pre_hook(lambda layer, args: args[0] * 2)

    assert functions_in(change=hook) == functions_in(lora_dropout=0.5) == functions_in(alpha_pattern={"third": 1}) == 3
    stock = Three(torch.Tensor.neg_)
    model = Booster(mixed_precision="bf16").boost(copy.deepcopy(stock))[0]
    with torch.no_grad():
        x = torch.randn(7, 6)
        assert relative_error(model(x.clone()), stock(x.clone())) < 0.02


def test_plain_layers_and_some_with_an_adapter_share_under_mixed_precision():
    stock = randomize_adapter(get_peft_model(Three(unchanged), lora(None, target_modules=["second"])))
    stock.get_base_model().third.requires_grad_()
    ours, x = Booster(mixed_precision="bf16").boost(copy.deepcopy(stock))[0], torch.randn(40, 6)
    outputs = ours(x)
    assert backward_nodes(outputs)["_StoredLinearBackward"] == 1
    (outputs.sum() + stock(x).sum()).backward()
    assert_close(gradients(ours), gradients(stock), 0.02)
