"""The fused activation and product against a model's own MLP."""

import copy

import pytest
import torch
from transformers.models.llama.modeling_llama import LlamaMLP

from colossal_lite import Booster
from tests.models import assert_close, backward_nodes, gradients, saved_tensors, tiny
from tests.ranks import relative_error


class Clamped(LlamaMLP):
    def forward(self, x):
        return self.down_proj(self.act_fn(self.gate_proj(x).clamp(max=0.1)) * self.up_proj(x))


def both(mlp_class=LlamaMLP, activation="silu"):
    stock = mlp_class(tiny(hidden_act=activation).config)
    return Booster().boost(copy.deepcopy(stock))[0], stock


@pytest.mark.parametrize("second_order", [False, True])
@pytest.mark.parametrize(
    ("mlp_class", "activation", "is_fused"),
    [(LlamaMLP, "silu", 1), (LlamaMLP, "gelu_pytorch_tanh", 1), (LlamaMLP, "gelu", 0), (Clamped, "silu", 0)],
)
def test_it_is_fused_only_where_it_is_the_same(mlp_class, activation, is_fused, second_order):
    models, x = both(mlp_class, activation), (4 * torch.randn(2, 5, 64)).requires_grad_()
    outputs = [model(x) for model in models]
    assert backward_nodes(outputs[0])["_GatedBackward"] == is_fused and relative_error(*outputs) < 1e-6
    for loss in (output.sin().sum() for output in outputs):
        (torch.autograd.grad(loss, x, create_graph=True)[0].square().sum() if second_order else loss).backward()
    assert_close(*map(gradients, models), 1e-5)


def test_it_keeps_three_wide_tensors_of_four():
    x = torch.randn(50, 64)
    kept = [{t.data_ptr() for t in saved_tensors(lambda m=m: m(x)) if t.shape == (50, 128)} for m in both()]
    assert list(map(len, kept)) == [3, 4]


def test_what_a_hook_has_kept_is_not_written_over():
    (model, stock), x, kept = both(), torch.randn(5, 64), []
    model.gate_proj.register_forward_hook(lambda *call: kept.append(call[2]))
    model(x).sum().backward()
    assert torch.equal(kept[0], stock.gate_proj(x))
