"""The optimizers under Booster's plugins and checkpoints."""

import functools

import bitsandbytes as bnb
import pytest
import torch
import torch.distributed as dist
from torch import nn

from colossal_lite import Booster
from colossal_lite.optim import AdamW8bit, AnalysisAdam
from colossal_lite.plugins import FSDPQLoRAPlugin, TorchDDPPlugin, TorchFSDPPlugin
from tests.optim.common import assert_identical, saved_state, values
from tests.ranks import relative_error, run_ranks

PLUGINS = [TorchDDPPlugin, TorchFSDPPlugin, FSDPQLoRAPlugin]
CLIPPED = functools.partial(AdamW8bit, percentile_clipping=50)


def make_model(dtype=torch.float32):
    torch.manual_seed(0)
    # The first weight has 6,144 elements, and the second is cut inside a block.
    return nn.Sequential(nn.Linear(64, 96), nn.Tanh(), nn.Linear(96, 67), nn.Tanh(), nn.Linear(67, 1)).to(dtype)


def train(model, optimizer, steps, scheduler=None, split=True):
    for step in steps:
        x = torch.randn(12, 64, generator=torch.Generator().manual_seed(step)).to(next(model.parameters()).dtype)
        x = x[dist.get_rank() :: dist.get_world_size()] if split else x
        (model(x) - x[:, :1]).square().mean().backward()
        optimizer.step()
        optimizer.zero_grad()
        if scheduler is not None:
            scheduler.step()
    return values(model.unwrap() if hasattr(model, "unwrap") else model)


def boosted(plugin, optimizer_class, dtype=torch.float32):
    booster, model = Booster(plugin=plugin()), make_model(dtype)
    return booster, *booster.boost(model, optimizer_class(model.parameters(), lr=0.002))[:2]


def movement_error(actual, expected, start):
    return max(relative_error(actual[name] - start[name], expected[name] - start[name]) for name in start)


def _follow_one_plain_process(optimizer_class):
    def prepared():
        model = make_model()
        groups = [{"params": model[0].parameters(), "lr": 0.001}, {"params": model[2:].parameters()}]
        optimizer = optimizer_class(groups, lr=0.002)
        scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 1, 0.8)
        return model, optimizer, scheduler, train(model, optimizer, [0], scheduler, split=False)

    model, optimizer, scheduler, start = prepared()
    expected = train(model, optimizer, range(1, 5), scheduler, split=False)
    for plugin in [*PLUGINS, functools.partial(TorchFSDPPlugin, cpu_offload=True)]:
        model, optimizer, scheduler, _ = prepared()
        model, wrapped, *_ = Booster(plugin=plugin()).boost(model, optimizer, lr_scheduler=scheduler)
        assert wrapped.unwrap() is optimizer
        error = movement_error(train(model, wrapped, range(1, 5), scheduler), expected, start)
        assert error < (1e-3 if plugin is TorchDDPPlugin else 0.03)
        assert optimizer.state[model.unwrap()[0].weight]["state1"].dtype == torch.uint8


@pytest.mark.parametrize("optimizer_class", [CLIPPED, bnb.optim.AdamW8bit])
def test_an_optimizer_with_groups_state_and_a_scheduler_follows_one_plain_process(optimizer_class):
    run_ranks(2, _follow_one_plain_process, optimizer_class)


def _save(folder, plugin, optimizer_class, dtype=torch.float32):
    booster, model, optimizer = boosted(plugin, optimizer_class, dtype)
    booster.save_checkpoint(folder / "run", 0, model, optimizer)
    start = train(model, optimizer, range(3))
    booster.save_checkpoint(folder / "run", 3, model, optimizer)
    booster.save_optimizer(optimizer, folder / "optimizer.pt")
    booster.save_optimizer(optimizer, folder / "split", shard=True)
    return start, saved_state(optimizer)["state"], train(model, optimizer, range(3, 6))


def _resume(folder, plugin, optimizer_class, dtype=torch.float32):
    booster, model, optimizer = boosted(plugin, optimizer_class, dtype)
    results = []
    for source in (None, "optimizer.pt", "split"):
        train(model, optimizer, [99])
        booster.load_checkpoint(folder / "run", model, None if source else optimizer)
        if source:
            booster.load_optimizer(optimizer, folder / source)
        results.append((saved_state(optimizer)["state"], train(model, optimizer, range(3, 6))))
    booster.load_checkpoint(folder / "run", model, optimizer, step=0)
    return results, train(model, optimizer, range(6))


def _round_trip(*arguments):
    _, state, expected = _save(*arguments, torch.bfloat16)
    results, from_step_0 = _resume(*arguments, torch.bfloat16)
    assert_identical(results, [(state, expected)] * 3)
    assert_identical(from_step_0, expected)


@pytest.mark.parametrize(
    ("plugin", "optimizer_class"),
    [
        (TorchDDPPlugin, bnb.optim.AdamW8bit),
        (TorchFSDPPlugin, CLIPPED),
        (FSDPQLoRAPlugin, bnb.optim.Adam8bit),
    ],
)
def test_state_beside_bf16_parameters_stays_8_bit_and_resumes_bit_for_bit(tmp_path, plugin, optimizer_class):
    run_ranks(2, _round_trip, tmp_path, plugin, optimizer_class)
    on_disk = torch.load(tmp_path / "optimizer.pt")["state"][0]
    assert (on_disk["state1"].dtype, on_disk["absmax1"].dtype) == (torch.uint8, torch.float32)
    # Two bytes of weight and two of state for each element, and a little for the rest.
    size = sum(file.stat().st_size for file in max((tmp_path / "run").glob("*3")).iterdir())
    assert size < 4 * (96 * 64 + 67 * 96) + 50_000


def test_resumes_on_other_ranks_and_plugins(tmp_path):
    start, state, expected = run_ranks(2, _save, tmp_path, TorchFSDPPlugin, CLIPPED)[0]
    for ranks, plugin in [(3, TorchFSDPPlugin), (1, TorchDDPPlugin)]:
        for loaded, actual in run_ranks(ranks, _resume, tmp_path, plugin, CLIPPED)[0][0]:
            assert_identical(loaded[0]["state1"], state[0]["state1"])
            assert movement_error(actual, expected, start) < 0.03


def _load_from_plain_bitsandbytes(path):
    model = make_model()
    optimizer = bnb.optim.AdamW8bit(model.parameters())
    train(model, optimizer, range(2), split=False)
    if dist.get_rank() == 0:
        torch.save(optimizer.state_dict(), path)
    dist.barrier()
    for optimizer_class in (bnb.optim.AdamW8bit, AdamW8bit):
        booster, _, boosted_optimizer = boosted(TorchFSDPPlugin, optimizer_class)
        booster.load_optimizer(boosted_optimizer, path)
        assert_identical(
            saved_state(boosted_optimizer)["state"][0]["state2"], optimizer.state[model[0].weight]["state2"]
        )


def test_loads_a_file_from_plain_bitsandbytes(tmp_path):
    run_ranks(2, _load_from_plain_bitsandbytes, tmp_path / "optimizer.pt")


def _override_and_refuse():
    model = make_model()
    optimizer = bnb.optim.Adam8bit(model.parameters())
    bnb.optim.GlobalOptimManager.get_instance().override_config(model[0].weight, "optim_bits", 32)
    boosted_model, optimizer, *_ = Booster(plugin=TorchFSDPPlugin()).boost(model, optimizer)
    train(boosted_model, optimizer, [0])
    assert [optimizer.state[model[index].weight]["state1"].dtype for index in (0, 2)] == [torch.float32, torch.uint8]
    with pytest.raises(ValueError, match="Lion8bit cannot step sharded"):
        boosted(TorchFSDPPlugin, bnb.optim.Lion8bit)


def test_boost_keeps_bitsandbytes_overrides_and_refuses_what_cannot_be_sharded():
    run_ranks(2, _override_and_refuse)


def _analyse(folder):
    reference = make_model()
    expected = AnalysisAdam(reference.named_parameters(), lr=0.002)
    train(reference, expected, range(3), split=False)
    for plugin in PLUGINS[:2]:
        booster, model, optimizer = boosted(plugin, AnalysisAdam)
        train(model, optimizer, range(2))
        booster.save_checkpoint(folder / plugin.__name__, 2, model, optimizer)
        booster, model, optimizer = boosted(plugin, AnalysisAdam)
        booster.load_checkpoint(folder / plugin.__name__, model, optimizer)
        train(model, optimizer, [2])
        torch.testing.assert_close(optimizer.summary(), expected.summary(), rtol=1e-3, atol=0)
        optimizer.save(folder / f"from_rank_{dist.get_rank()}")


def test_analysis_has_the_models_names_and_counts_each_value_once(tmp_path):
    run_ranks(2, _analyse, tmp_path)
    assert {path.name for path in tmp_path.glob("from_rank_0/*.safetensors")} == {
        "0.weight.safetensors",
        "2.weight.safetensors",
    }
    assert not (tmp_path / "from_rank_1").exists()
