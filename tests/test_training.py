"""The ways in which distributed training goes quietly wrong."""

import copy
import math
import warnings

import pytest
import torch
import torch.distributed as dist
from torch import nn

from colossal_lite import Booster, shards
from colossal_lite.plugins import TorchDDPPlugin
from tests.models import (
    PLUGINS,
    Net,
    adamw,
    assert_close,
    assert_identical,
    boosted,
    global_batch,
    gradients,
    lora,
    loss_of,
    own_part,
    tiny,
    train,
    trainable,
    weights,
)
from tests.ranks import relative_error, run_ranks

every_plugin = pytest.mark.parametrize("plugin", PLUGINS)
dense_plugins = pytest.mark.parametrize("plugin", ["ddp", "fsdp"])


def one_process(plugin, function, *args):
    """The same code on a single rank, which the parity tests tie to plain PyTorch."""
    return run_ranks(1, function, plugin, *args)[0]


def seeded_by_rank(plugin):
    booster = Booster(plugin=PLUGINS[plugin]())
    model = booster.enable_lora(tiny(seed=dist.get_rank()), lora_config=lora(init_lora_weights=False))
    model = booster.boost(model)[0]
    return weights(model, only_trainable=False)


@every_plugin
def test_all_ranks_start_from_rank_zero(plugin):
    expected = one_process(plugin, seeded_by_rank)
    for actual in run_ranks(2, seeded_by_rank, plugin):
        assert_identical(actual, expected)


def different_models(plugin):
    with pytest.raises(ValueError, match=r"different models: weight is \(\(2, 2\)"):
        boosted(plugin, nn.Linear(2, 2 + dist.get_rank()))


@dense_plugins
def test_different_models_are_refused_on_every_rank(plugin):
    run_ranks(2, different_models, plugin)


def grouped(plugin):
    model = Net()
    groups = [{"params": [p for p in model.parameters() if (p.ndim == 2) == flag]} for flag in (True, False)]
    inner = torch.optim.Adagrad(
        [groups[0] | {"weight_decay": 0.1}, groups[1] | {"lr": 0.3}], initial_accumulator_value=0.5
    )
    optimizer, scheduler = inner, torch.optim.lr_scheduler.StepLR(inner, 1, 0.5)
    if plugin:
        model, optimizer, _, _, scheduler = Booster(plugin=PLUGINS[plugin]()).boost(model, inner, None, None, scheduler)
        assert optimizer.unwrap() is inner
    train(model, optimizer, "net", scheduler=scheduler)
    return weights(model), [group["lr"] for group in optimizer.param_groups]


@dense_plugins
@pytest.mark.filterwarnings("error:.*lr_scheduler")
def test_optimizer_groups_state_and_schedule_survive_boost(plugin):
    (actual, rates), (expected, expected_rates) = run_ranks(2, grouped, plugin)[1], grouped(None)
    assert_close(actual, expected, 1e-4, weights(Net()))
    assert rates == expected_rates == [0.01 / 8, 0.3 / 8]


def accumulated(plugin):
    booster, model, optimizer = boosted(plugin, tiny())
    with booster.no_sync(model, optimizer):
        booster.backward(loss_of(model, own_part(global_batch("llama", 9))), optimizer)
    with pytest.raises(RuntimeError, match="outside no_sync"):
        optimizer.step()
    optimizer.zero_grad()
    with booster.no_sync(model):
        booster.backward(loss_of(model, own_part(global_batch("llama", 0))), optimizer)
    # Two forwards, then their two backwards: plain DDP would leave the second one unsynchronized.
    for loss in [loss_of(model, own_part(global_batch("llama", step))) for step in (1, 2)]:
        booster.backward(loss, optimizer)
    return gradients(model)


def in_one_batch(plugin):
    _, model, _ = boosted(plugin, tiny())
    sum(loss_of(model, global_batch("llama", step)) for step in range(3)).backward()
    return gradients(model)


@every_plugin
def test_accumulation(plugin):
    assert_close(run_ranks(2, accumulated, plugin)[1], one_process(plugin, in_one_batch), 1e-5)


def masked(plugin):
    _, model, optimizer = boosted(plugin, tiny(tie_word_embeddings=True), fused_loss=True)
    batch = global_batch("llama", 0)
    batch["labels"][1::2] = -100
    count = (batch["labels"][:, 1:] != -100).sum()
    model(**own_part(batch), num_items_in_batch=count / dist.get_world_size()).loss.backward()
    some = gradients(model)
    optimizer.zero_grad()
    batch["labels"][:] = -100
    loss = loss_of(model, own_part(batch))
    loss.backward()
    assert loss == 0 and optimizer.clip_grad_by_norm(1.0) == 0
    return some


@every_plugin
def test_masked_labels_on_one_rank_and_then_on_all(plugin):
    assert_close(run_ranks(2, masked, plugin)[1], one_process(plugin, masked), 1e-5)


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


def overflowing(plugin):
    booster, model, optimizer = boosted(plugin, tiny(), mixed_precision="fp16")
    start, loss = weights(model), loss_of(model, own_part(global_batch("llama", 0)))
    booster.backward(loss * (1e30 if dist.get_rank() == 1 else 1), optimizer)
    optimizer.step()
    optimizer.zero_grad()
    assert_identical(weights(model), start)
    assert optimizer._loss_scale.value == 2**15
    booster.backward(loss_of(model, own_part(global_batch("llama", 0))), optimizer)
    norm = optimizer.clip_grad_by_norm(math.inf)
    _, exact, optimizer = boosted(plugin, tiny())
    loss_of(exact, own_part(global_batch("llama", 0))).backward()
    assert relative_error(norm, optimizer.clip_grad_by_norm(math.inf)) < 0.01


@every_plugin
def test_an_overflow_on_one_rank_skips_the_step_on_all(plugin):
    run_ranks(2, overflowing, plugin)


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


class Branching(nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.branches = nn.ModuleList(nn.Linear(7, 7) for _ in range(3))

    def forward(self, x, branch):
        return self.branches[branch](x).square().mean()


def decaying(model):
    return torch.optim.SGD(model.parameters(), lr=0.1, weight_decay=0.1)


def branching(plugin, options):
    _, model, optimizer = boosted(plugin, Branching(), decaying, plugin_options=options)
    for step in range(3):
        model(own_part(global_batch("net", step))["x"], (dist.get_rank() + step) % 2).backward()
        assert model.branches[2].weight.grad is None
        optimizer.step()
        optimizer.zero_grad()
    return weights(model)


def one_unit(**_):
    return False


@pytest.mark.parametrize(
    ("plugin", "options"),
    [("ddp", {}), ("ddp", {"find_unused_parameters": True}), ("fsdp", {"auto_wrap_policy": one_unit})],
)
def test_ranks_may_take_different_branches(plugin, options):
    model = Branching()
    optimizer = decaying(model)
    for step in range(3):
        x = global_batch("net", step)["x"]
        (sum(model(x[rank::2], (rank + step) % 2) for rank in range(2)) / 2).backward()
        optimizer.step()
        optimizer.zero_grad()
    for actual in run_ranks(2, branching, plugin, options):
        assert_close(actual, weights(model), 1e-5, weights(Branching()))


def branching_across_units():
    _, model, _ = boosted("fsdp", Branching())
    x = global_batch("net", 0)["x"]
    with pytest.raises(RuntimeError, match=r"rank 1 is at branches\.1.*auto_wrap_policy"):
        model(x, dist.get_rank())
    with torch.no_grad():
        assert relative_error(model(x, dist.get_rank()), Branching()(x, dist.get_rank())) < 1e-6


def test_different_units_are_an_error_in_training_and_work_in_evaluation():
    run_ranks(2, branching_across_units)


def unfrozen_later():
    model = Net()
    model.head.requires_grad_(False)
    _, model, _ = boosted("ddp", model)
    model.head.requires_grad_(True)
    model.layers[0].requires_grad_(False)
    loss_of(model, own_part(global_batch("net", 0))).backward()
    return gradients(model)


def test_ddp_follows_freezing_and_unfreezing_after_boost():
    model = Net()
    model.layers[0].requires_grad_(False)
    loss_of(model, global_batch("net", 0)).backward()
    assert_close(run_ranks(2, unfrozen_later)[1], gradients(model), 1e-5)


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
def test_bf16_weights_take_small_steps_and_frozen_ones_stay_narrow(plugin):
    actual = run_ranks(2, tiny_steps, plugin)[0]
    assert relative_error(1 - actual["1.weight"], torch.full((4, 4), 1e-5)) < 0.05
    assert actual["0.weight"].dtype == torch.bfloat16


def tied(plugin):
    model = tiny(tie_word_embeddings=True)
    buffers = copy.deepcopy(dict(model.named_buffers()))
    _, boosted_model, optimizer = boosted(plugin, model, mixed_precision="bf16")
    train(boosted_model, optimizer, "llama", range(1))
    assert model.lm_head.weight is model.model.embed_tokens.weight
    assert_identical(dict(model.named_buffers()), buffers)
    assert {buffer.dtype for buffer in model.buffers()} == {torch.float32}


@every_plugin
def test_ties_and_buffers_survive(plugin):
    run_ranks(2, tied, plugin)


def interrupted(plugin, family):
    _, model, optimizer = boosted(plugin, tiny(family), adamw)
    expected = weights(train(model, optimizer, family))
    _, model, optimizer = boosted(plugin, tiny(family), adamw)
    prompt = own_part(global_batch(family, 7))["input_ids"][:1]
    length = 2 + 3 * dist.get_rank()
    for step in range(3):
        with torch.inference_mode():
            loss_of(model, own_part(global_batch(family, 7)))
        generated = model.generate(input_ids=prompt, min_new_tokens=length, max_new_tokens=length, do_sample=False)
        loss_of(model, own_part(global_batch(family, 8)))
        loss_of(model, own_part(global_batch(family, step))).backward()
        loss_of(model, own_part(global_batch(family, 8)))
        optimizer.step()
        optimizer.zero_grad()
        if step == 0:
            first = generated
    assert_identical(weights(model), expected)
    return prompt, first


@pytest.mark.parametrize(
    ("plugin", "family"), [("ddp", "llama"), ("fsdp", "llama"), ("fsdp", "t5"), ("fsdp-qlora", "llama")]
)
def test_generation_and_extra_forwards_change_nothing(plugin, family):
    for rank, (prompt, generated) in enumerate(run_ranks(2, interrupted, plugin, family)):
        if plugin != "fsdp-qlora":
            length = 2 + 3 * rank
            assert torch.equal(generated, tiny(family).generate(prompt, min_new_tokens=length, max_new_tokens=length))


def evaluated(plugin):
    booster, model, optimizer = boosted(plugin, tiny())
    ids, results = global_batch("llama", 0)["input_ids"], []
    for count in (5, 1):
        with torch.no_grad():
            loader = booster.plugin.prepare_dataloader(ids[:count], batch_size=1, evaluation=True)
            results.append([model(input_ids=batch, labels=batch).loss.item() for batch in loader])
    return results, weights(train(model, optimizer, "llama"))


@every_plugin
def test_evaluation_counts_each_sample_once(plugin):
    (first, trained), (second, _) = run_ranks(2, evaluated, plugin)
    expected, expected_weights = one_process(plugin, evaluated)
    for part, other, whole in zip(first, second, expected, strict=True):
        assert sorted(part + other) == pytest.approx(sorted(whole), rel=1e-5)
    assert [len(losses) for losses in expected] == [5, 1]
    assert_close(trained, expected_weights, 1e-5)


def epochs():
    plugin = TorchDDPPlugin()
    loader = plugin.prepare_dataloader(range(11), batch_size=4 // dist.get_world_size(), shuffle=True, drop_last=True)
    orders = [[batch.tolist() for batch in loader] for _ in range(2)]
    next(iter(loader))
    orders.append([batch.tolist() for batch in loader])
    for epoch in (1, 3):
        loader.sampler.set_epoch(epoch)
        orders.append([batch.tolist() for batch in loader])
    return orders


def test_the_loader_advances_its_epoch_and_its_batches_dont_depend_on_the_rank_count():
    (whole,), halves = run_ranks(1, epochs), run_ranks(2, epochs)
    assert whole[0] != whole[1] != whole[2] and whole[3:] == whole[1:3]
    for epoch, *parts in zip(whole, *halves, strict=True):
        assert [sorted(batch) for batch in epoch] == [sorted(a + b) for a, b in zip(*parts, strict=True)]


def warnings_after_resuming(batches_taken):
    loader = TorchDDPPlugin().prepare_dataloader(range(10), batch_size=2)
    loader.load_state_dict(loader.state_dict() | {"samples": 4})
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        list(zip(range(batches_taken), loader, strict=False))
        list(loader)
        list(loader)
    return [str(warning.message) for warning in caught]


def warnings_by_batches_taken():
    return [warnings_after_resuming(count) for count in (0, 1, 2, 9)]


def test_peeking_at_a_resumed_loader_warns_once():
    ((untouched, peeked, broken_off, finished),) = run_ranks(1, warnings_by_batches_taken)
    assert untouched == broken_off == finished == []
    assert len(peeked) == 1 and "before load_checkpoint()" in peeked[0]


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


class TwoHeads(Branching):
    def forward(self, x):
        return [branch(x).square().mean() for branch in self.branches]


def losses_of_different_heads():
    _, model, _ = boosted("fsdp", TwoHeads())
    x = own_part(global_batch("net", 0))["x"]
    for used in ([dist.get_rank()], [1] if dist.get_rank() else [0, 1]):
        with pytest.raises(RuntimeError, match=r"different branches.*auto_wrap_policy"):
            sum(loss for head, loss in enumerate(model(x)) if head in used).backward()


def test_losses_on_different_units_are_an_error():
    run_ranks(2, losses_of_different_heads)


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


def test_a_16_bit_weight_unfrozen_after_boost_is_refused():
    model = nn.Linear(2, 2).bfloat16()
    model.bias.requires_grad_(False)
    model, optimizer, *_ = Booster(mixed_precision="bf16").boost(model, torch.optim.SGD(model.parameters()))
    model.bias.requires_grad_(True)
    model(torch.ones(2)).sum().backward()
    with pytest.raises(RuntimeError, match="unfrozen after boost"):
        optimizer.step()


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
