"""Files and checkpoints of a model that is split by columns, as a plugin of the user's may do."""

import pytest
import torch
from peft import get_peft_model
from torch import nn
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import Shard

from colossal_lite import Booster
from colossal_lite.plugins import DPPluginBase, TorchFSDPPlugin
from tests.models import adamw, assert_close, assert_identical, fill_with_junk, lora, randomize_adapter, weights
from tests.ranks import run_ranks


class ByColumns(DPPluginBase):
    def configure(self, model, *others):
        fully_shard(model, shard_placement_fn=lambda parameter: Shard(parameter.ndim - 1))
        return model, *others


def run(plugin, adapter=False, seed=0):
    torch.manual_seed(seed)
    model = nn.Sequential(nn.Linear(6, 4), nn.Tanh(), nn.Linear(4, 2))
    model = randomize_adapter(get_peft_model(model, lora(None, r=2))) if adapter else model
    booster = Booster(plugin=plugin())
    model = booster.boost(model)[0]
    return booster, model, adamw(model)


def step(_, model, optimizer):
    inputs = torch.randn(3, 6, generator=torch.Generator().manual_seed(torch.distributed.get_rank()))
    model(inputs).square().sum().backward()
    optimizer.step()
    optimizer.zero_grad()
    return weights(model)


def moved(folder):
    for writer, reader in ((ByColumns, TorchFSDPPlugin), (TorchFSDPPlugin, ByColumns), (ByColumns, ByColumns)):
        booster, model, optimizer = first = run(writer)
        saved = step(*first)
        booster.save_model(model, folder / "model.pt")
        booster.save_optimizer(optimizer, folder / "optimizer.pt")
        booster.save_checkpoint(folder / "root", 1, model, optimizer)
        assert_identical(torch.load(folder / "model.pt"), saved)
        expected = step(*first)
        for from_files in (True, False):
            booster, model, optimizer = second = run(reader, seed=1)
            if from_files:
                booster.load_model(model, folder / "model.pt")
                booster.load_optimizer(optimizer, folder / "optimizer.pt")
            else:
                booster.load_checkpoint(folder / "root", model, optimizer)
            assert_identical(weights(model), saved)
            assert_close(step(*second), expected, 1e-5, saved)

    booster, model, _ = run(TorchFSDPPlugin, adapter=True)
    booster.save_checkpoint(folder / "lora", 1, model)
    saved, (booster, model, _) = weights(model), run(ByColumns, adapter=True)
    fill_with_junk(model, only_trainable=True)
    booster.load_checkpoint(folder / "lora", model)
    assert_identical(weights(model), saved)
    booster, model, _ = run(ByColumns, adapter=True, seed=1)
    with pytest.raises(RuntimeError, match="another base"):
        booster.load_checkpoint(folder / "lora", model)


def test_rows_and_columns_load_from_each_other(tmp_path):
    run_ranks(2, moved, tmp_path)
