"""Activation checkpointing gives the same gradients and keeps less."""

import pytest
import torch
import torch.distributed as dist
from torch import nn

from colossal_lite import Booster
from tests.models import (
    assert_close,
    boosted,
    global_batch,
    gradients,
    lora,
    own_part,
    tiny,
)
from tests.ranks import run_ranks


def with_and_without_checkpointing(plugin, family):
    results = []
    for enabled in (False, True):
        config = lora(family, lora_dropout=0.3)
        _, model, _ = boosted(plugin, tiny(family), lora_config=config, activation_checkpointing=enabled)
        saved = []
        torch.manual_seed(dist.get_rank())
        with torch.autograd.graph.saved_tensors_hooks(
            lambda tensor, saved=saved: saved.append(1) or tensor, lambda t: t
        ):
            loss = model.train()(**own_part(global_batch(family, 0)), use_cache=True).loss
        loss.backward()
        results.append((gradients(model), len(saved)))
    return results


@pytest.mark.parametrize(
    ("plugin", "family"), [("ddp", "llama"), ("fsdp", "gpt2"), ("fsdp-qlora", "llama"), ("fsdp-qlora", "t5")]
)
def test_activation_checkpointing_with_dropout_and_a_cache(plugin, family):
    (expected, saved_without), (actual, saved_with) = run_ranks(2, with_and_without_checkpointing, plugin, family)[1]
    assert_close(actual, expected, 1e-6)
    assert saved_with < saved_without / 2


def test_a_graph_may_be_gone_through_twice():
    model = Booster(activation_checkpointing=True).boost(nn.Sequential(nn.Linear(3, 3), nn.BatchNorm1d(3)))[0]
    loss = model(torch.randn(5, 3)).pow(3).sum()
    loss.backward(retain_graph=True)
    once = gradients(model)
    loss.backward()
    assert_close(gradients(model), {name: 2 * gradient for name, gradient in once.items()}, 1e-6)
    assert model.module[1].num_batches_tracked == 1
