"""Clipping by the norm over all ranks."""

import math

import pytest
import torch.distributed as dist
from torch import nn

from colossal_lite.distributed import shards
from tests.models import (
    Net,
    assert_close,
    boosted,
    dense_plugins,
    global_batch,
    gradients,
    loss_of,
    own_part,
)
from tests.ranks import relative_error, run_ranks


def lopsided_batch():
    batch = global_batch("net", 0)
    batch["y"][1::2] *= 50
    return batch


def clipped(plugin, norm_type):
    _, model, optimizer = boosted(plugin, Net())
    loss_of(model, own_part(lopsided_batch())).backward()
    norm, by_norm = optimizer.clip_grad_by_norm(0.1, norm_type), gradients(model)
    optimizer.clip_grad_by_value(0.001)
    assert max(values.abs().max() for values in gradients(model).values()) == pytest.approx(0.001)
    if dist.get_rank() == 1 or plugin == "ddp":
        shards.local(model.layers[0].weight.grad).fill_(math.nan)
    with pytest.raises(RuntimeError, match="non-finite"):
        optimizer.clip_grad_by_norm(1.0, norm_type, error_if_nonfinite=True)
    return norm, by_norm


@dense_plugins
@pytest.mark.parametrize("norm_type", [2.0, math.inf])
def test_clipping_uses_the_global_norm(plugin, norm_type):
    model = Net()
    loss_of(model, lopsided_batch()).backward()
    expected = nn.utils.clip_grad_norm_(model.parameters(), 0.1, norm_type)
    for norm, actual in run_ranks(2, clipped, plugin, norm_type):
        assert relative_error(norm, expected) < 1e-5
        assert_close(actual, gradients(model), 1e-5)
