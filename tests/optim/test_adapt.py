import bitsandbytes as bnb
import pytest
import torch

from colossal_lite.optim import AdamW8bit
from colossal_lite.optim.adapt import adapt_optimizer
from tests.optim.common import assert_identical, load_state, make_weights, saved_state, shard, train
from tests.ranks import run_ranks


def shard_and_adapt(weights, optimizer):
    before = list(weights.parameters())
    replaced = dict(zip(before, shard(weights).parameters(), strict=True))
    for group in optimizer.param_groups:
        group["params"] = [replaced.get(parameter, parameter) for parameter in group["params"]]
    adapt_optimizer(optimizer, replaced or {})


def _train(optimizer_class):
    weights, plain = make_weights(), make_weights({"plain": (50, 101)})
    both = torch.nn.ModuleList([weights, plain])
    groups = [{"params": weights.parameters()}, {"params": plain.parameters(), "lr": 0.1}]
    optimizer = optimizer_class(groups, lr=0.01)
    scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 1, 0.5)
    shard_and_adapt(weights, optimizer)
    for step in range(4):
        result = train(both, optimizer, [step])
        scheduler.step()
        load_state(optimizer, saved_state(optimizer))
    assert type(optimizer) is optimizer_class
    assert optimizer.param_groups[1]["lr"] == 0.1 / 16
    return result, saved_state(optimizer)["state"]


def _compare_with_ours():
    expected = _train(AdamW8bit)
    assert_identical(_train(bnb.optim.AdamW8bit), expected)
    with pytest.warns(UserWarning, match="not paged"):
        assert_identical(_train(bnb.optim.PagedAdamW8bit), expected)
    torch.testing.assert_close(_train(bnb.optim.AdamW32bit)[0], _train(torch.optim.AdamW)[0], rtol=0, atol=1e-5)


def test_bitsandbytes_adam_steps_and_saves_as_ours_does():
    run_ranks(2, _compare_with_ours)


def _override():
    weights = make_weights()
    optimizer = bnb.optim.Adam8bit(weights.parameters())
    bnb.optim.GlobalOptimManager.get_instance().override_config(weights["uneven"], "optim_bits", 32)
    shard_and_adapt(weights, optimizer)
    train(weights, optimizer, [0])
    return [optimizer.state[weights[name]]["state1"].dtype for name in ("aligned", "uneven")]


def test_overrides_follow_a_parameter_onto_its_shards():
    assert run_ranks(2, _override) == [[torch.uint8, torch.float32]] * 2


def _refuse():
    for optimizer_class in (bnb.optim.Lion8bit, bnb.optim.LAMB8bit, bnb.optim.AdEMAMix8bit):
        weights = make_weights()
        with pytest.raises(ValueError, match=f"{optimizer_class.__name__} cannot step sharded"):
            shard_and_adapt(weights, optimizer_class(weights.parameters()))


def test_other_bitsandbytes_optimizers_are_refused_on_shards():
    run_ranks(2, _refuse)


@pytest.mark.parametrize("optimizer_class", [bnb.optim.Lion8bit, bnb.optim.Adam8bit, torch.optim.AdamW])
def test_whole_parameters_step_as_before_and_save_flat_state(optimizer_class):
    reference, weights = make_weights(), make_weights()
    first, second = (optimizer_class(weights.parameters()) for _ in range(2))
    adapt_optimizer(first, {})
    adapt_optimizer(second, {})
    train(weights, first, range(2))
    saved = saved_state(first)
    assert all(isinstance(value, int | torch.Tensor) for value in saved["state"][0].values())
    load_state(second, saved)
    expected = train(reference, optimizer_class(reference.parameters()), range(4))
    assert_identical(train(weights, second, range(2, 4)), expected)
