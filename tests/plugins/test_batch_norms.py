"""Batch norms and their statistics over the ranks."""

import torch
from torch import nn

from colossal_lite.plugins.base import synchronize_batch_norms
from tests.models import (
    assert_identical,
    boosted,
    dense_plugins,
    global_batch,
    own_part,
)
from tests.ranks import run_ranks


class NormAndActivation(nn.BatchNorm1d):
    def forward(self, x):
        return super().forward(x).relu()


def test_synchronizing_batch_norms_keeps_the_models_function_and_parameters():
    shared = nn.BatchNorm1d(3)
    model, x = nn.Sequential(shared, NormAndActivation(3), shared).eval(), torch.randn(8, 3)
    expected, parameters = model(x), list(map(id, model.parameters()))
    model = synchronize_batch_norms(model, None)
    assert list(map(type, model)) == [nn.SyncBatchNorm, NormAndActivation, nn.SyncBatchNorm]
    assert list(map(id, model.parameters())) == parameters
    assert torch.equal(model(x), expected)
    assert type(synchronize_batch_norms(nn.BatchNorm3d(2), None)) is nn.SyncBatchNorm


def batch_norm_statistics(plugin):
    results = []
    for enabled in (False, True):
        torch.manual_seed(0)
        model = nn.Sequential(nn.Sequential(nn.Linear(7, 4), nn.BatchNorm1d(4), nn.Tanh()), nn.Linear(4, 1))
        _, model, _ = boosted(plugin, model, activation_checkpointing=enabled)
        model(own_part(global_batch("net", 0))["x"][:, 0]).sum().backward()
        results.append(dict(model.named_buffers()))
    return results


@dense_plugins
def test_running_statistics_count_a_batch_once_and_agree_across_ranks(plugin):
    first, second = run_ranks(2, batch_norm_statistics, plugin)
    assert first[0]["0.1.num_batches_tracked"] == 1
    for actual in (first[1], *second):
        assert_identical(actual, first[0])
