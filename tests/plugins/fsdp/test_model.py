"""FSDP's wrapper through unusual passes."""

import pytest
import torch
import torch.distributed as dist

from colossal_lite.distributed import shards
from tests.models import (
    Branching,
    Net,
    assert_close,
    boosted,
    global_batch,
    gradients,
    logits_of,
    loss_of,
    one_unit,
    own_part,
    tiny,
    train,
    weights,
)
from tests.ranks import run_ranks


def looked_at_and_unfrozen():
    model = Net()
    model.temperature.requires_grad_(False)
    _, model, _ = boosted("fsdp", model)
    model.temperature.requires_grad_(True)
    loss = loss_of(model, own_part(global_batch("net", 0)))
    if dist.get_rank() == 0:
        next(model.parameters())
    loss.backward()
    return gradients(model)


def test_fsdp_survives_a_look_at_the_parameters_on_one_rank_and_follows_unfreezing():
    loss_of(model := Net(), global_batch("net", 0)).backward()
    assert_close(run_ranks(2, looked_at_and_unfrozen)[1], gradients(model), 1e-5)


def accumulating_in_another_dtype():
    policy = torch.distributed.fsdp.MixedPrecision(torch.bfloat16, reduce_dtype=torch.float32)
    booster, model, optimizer = boosted(
        "fsdp", Branching(), plugin_options={"mixed_precision": policy, "auto_wrap_policy": one_unit}
    )
    x = own_part(global_batch("net", 0))["x"]
    for discard in (True, False):
        with booster.no_sync(model):
            model(x, dist.get_rank()).backward()
        if discard:
            optimizer.zero_grad()
    model(x, dist.get_rank()).backward()
    return gradients(model)


def test_no_sync_with_a_reduce_dtype_and_unused_parameters():
    model, x = Branching(), global_batch("net", 0)["x"]
    sum(model(x[rank::2], rank) for rank in range(2)).backward()
    assert_close(run_ranks(2, accumulating_in_another_dtype)[0], gradients(model), 0.02)


def after_failed_passes(plugin):
    _, model, optimizer = boosted(plugin, tiny(num_hidden_layers=3))
    start, middle = weights(model), model.model.layers[1]

    def fail(*_):
        raise RuntimeError("planted")

    for step in range(2):
        batch = own_part(global_batch("llama", step))
        with middle.mlp.register_forward_hook(fail), pytest.raises(RuntimeError, match="planted"):
            loss_of(model, batch)
        with torch.no_grad():
            loss_of(model, batch)
        train(model, optimizer, "llama", [step])
    return weights(model), start


def test_fsdp_forgets_a_pass_that_failed_or_had_no_backward():
    expected, start = run_ranks(1, after_failed_passes, None)[0]
    assert_close(run_ranks(2, after_failed_passes, "fsdp")[0][0], expected, 1e-4, start)


def on_one_rank():
    _, model, optimizer = boosted("fsdp", tiny())
    layer, addresses = model.model.layers[0], []
    layer.mlp.register_forward_hook(lambda mlp, *_: addresses.append(mlp.up_proj.weight.data_ptr()))
    train(model, optimizer, "llama")
    assert set(addresses) == {shards.local(layer.mlp.up_proj.weight).data_ptr()}
    # Shards that take the place of the first ones are still what is computed with.
    other, own, expected = boosted("fsdp", tiny(seed=1))[1], model.state_dict(), logits_of(model)
    model.load_state_dict(other.state_dict(), assign=True)
    assert torch.equal(logits_of(model), logits_of(other))
    model.load_state_dict(own, assign=True)
    assert torch.equal(logits_of(model), expected)


def test_one_rank_computes_on_its_shards_and_not_on_copies():
    run_ranks(1, on_one_rank)
