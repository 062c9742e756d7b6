"""With reshard_after_forward=N, backward gathers among N neighbours, and nothing else changes."""

import contextlib
from collections import Counter
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch.distributed.fsdp import ShardingStrategy

from colossal_lite._compat import is_in_backward
from colossal_lite.comm import rings
from colossal_lite.plugins import TorchFSDPPlugin
from colossal_lite.plugins.fsdp import room as fsdp_room
from tests.models import (
    Net,
    assert_close,
    assert_identical,
    boosted,
    global_batch,
    gradients,
    loss_of,
    own_part,
    sgd,
    weights,
)
from tests.ranks import run_ranks
from tests.steps.common import decoder, make_items, plain_loss

ITEMS = make_items((9, 8, 7, 6, 5, 4, 9, 3))
NEAR = {"reshard_after_forward": 2}


def against_one_process():
    counts, ring, rank = Counter(), rings.all_gather, dist.get_rank()

    def counted(group, **others):
        counts[is_in_backward(), tuple(dist.get_process_group_ranks(group))] += 1
        ring(group=group, **others)

    with mock.patch.object(rings, "all_gather", counted):
        booster, model, optimizer = boosted("fsdp", decoder(), plugin_options=NEAR)
    reference = decoder()
    start, plain_optimizer = weights(reference), sgd(reference)
    for _ in range(2):
        counts.clear()
        booster.forward_backward(model, ITEMS, optimizer, micro_tokens=9)
        # Each of two micro-batches has five units, and two of them are blocks.
        assert counts == {(False, (0, 1, 2, 3)): 10, (True, (rank & 2, rank | 1)): 4}
        booster.generate(model, [[3, 4]], max_new_tokens=1)
        booster.log_probs(model, ITEMS[:2])
        plain_loss(reference, ITEMS).backward()
        for stepping in (optimizer, plain_optimizer):
            stepping.step(), stepping.zero_grad()
    assert_close(weights(model), weights(reference), 1e-4, start)


def in_a_loop_of_ones_own(folder):
    booster, model, optimizer = boosted("fsdp", Net(), plugin_options=NEAR, fast_paths=False)
    reference = Net()
    start, plain_optimizer = weights(reference), sgd(reference)
    for step in range(3):
        first, second = (global_batch("net", 2 * step + half, size=4) for half in range(2))
        loss = loss_of(model, own_part(first)) + loss_of(model, own_part(second))
        with torch.no_grad():
            loss_of(model, first)
        if step == dist.get_rank() == 1:
            next(model.parameters())
        loss.backward()
        (loss_of(reference, first) + loss_of(reference, second)).backward()
        # What a forward with no backward has kept is out of date after the step.
        with torch.no_grad() if step == 1 and dist.get_rank() else contextlib.nullcontext():
            loss_of(model, first)
        for stepping in (optimizer, plain_optimizer):
            stepping.step(), stepping.zero_grad()
    loss_of(model, first)
    booster.save_model(model, folder / "model.pt")
    assert_close({name: torch.load(folder / "model.pt")[name] for name in start}, weights(reference), 1e-4, start)


def with_other_options():
    fsdp_room._SMALL_MODEL_BYTES = 0
    for plugin, plugin_options, options in (
        ("fsdp", {"fp8_communication": True}, {"mixed_precision": "bf16"}),
        ("fsdp-qlora", {"cpu_offload": True}, {"activation_checkpointing": True}),
    ):
        results = []
        for near in ({}, NEAR):
            model = decoder(num_hidden_layers=1)
            booster, model, optimizer = boosted(plugin, model, plugin_options=plugin_options | near, **options)
            booster.forward_backward(model, ITEMS, optimizer)
            results.append(gradients(model))
        assert_identical(*results)


def refusals():
    for value in (3, 8, -2, 2.5, "2"):
        with pytest.raises(ValueError, match="divides the 4"):
            TorchFSDPPlugin(reshard_after_forward=value)
    with pytest.raises(ValueError, match="contradicts"):
        TorchFSDPPlugin(sharding_strategy=ShardingStrategy.SHARD_GRAD_OP, **NEAR)
    with pytest.raises(ValueError, match="process_group of your own"):
        TorchFSDPPlugin(dist.new_group(), **NEAR)
    plugins = [TorchFSDPPlugin(reshard_after_forward=value) for value in (0, 1, 4)]
    assert [(p._reshard_after_forward, p._neighbours) for p in plugins] == [(False, None), (True, None), (True, None)]


def everything(folder):
    against_one_process(), in_a_loop_of_ones_own(folder), with_other_options(), refusals()


def test_backward_gathers_among_neighbours_with_the_results_of_one_process(tmp_path):
    run_ranks(4, everything, tmp_path)
