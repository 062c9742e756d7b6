"""Mixed precision keeps trainable weights in fp32, and no other copy."""

import torch
from torch import nn

from tests.models import (
    boosted,
    dense_plugins,
    trainable,
    weights,
)
from tests.ranks import relative_error, run_ranks


def tiny_steps(plugin):
    model = nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 4, bias=False)).bfloat16()
    for parameter in model.parameters():
        nn.init.ones_(parameter)
    model[0].requires_grad_(False)
    _, model, optimizer = boosted(
        plugin, model, lambda m: torch.optim.Adam(trainable(m), lr=1e-6), mixed_precision="bf16"
    )
    for _ in range(10):
        model(torch.ones(2, 4)).sum().backward()
        optimizer.step()
        optimizer.zero_grad()
    return weights(model, only_trainable=False)


@dense_plugins
def test_bf16_weights_take_small_steps_and_frozen_ones_stay_16_bit(plugin):
    actual = run_ranks(2, tiny_steps, plugin)[0]
    assert relative_error(1 - actual["1.weight"], torch.full((4, 4), 1e-5)) < 0.05
    assert actual["0.weight"].dtype == torch.bfloat16


def saved_for_backward():
    _, model, _ = boosted("fsdp", nn.Sequential(*(nn.Linear(256, 256) for _ in range(4))), mixed_precision="bf16")
    saved = []
    with torch.autograd.graph.saved_tensors_hooks(lambda tensor: saved.append(tensor) or tensor, lambda t: t):
        loss = model(torch.ones(2, 256)).sum()
    held = sum(tensor.untyped_storage().nbytes() for tensor in saved)
    loss.backward()
    return held


def test_mixed_precision_keeps_no_whole_copy_of_a_sharded_weight():
    assert 0 < run_ranks(2, saved_for_backward)[0] < 256 * 256
