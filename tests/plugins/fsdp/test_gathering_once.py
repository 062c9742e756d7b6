"""A model with an adapter stays gathered through the steps that have room for it, with the same numbers."""

from unittest import mock

import torch.distributed as dist

from colossal_lite.comm import rings
from colossal_lite.plugins.fsdp import room as fsdp_room
from tests.models import assert_identical, boosted, weights
from tests.ranks import run_ranks
from tests.steps.common import decoder, make_items

# Of two micro-batches, in five units of which two are blocks.
ONCE, BY_UNIT = 5, 14
NEED = 1 << 20


def gathers(lengths, spare, plugin_options=None, build=decoder, **options):
    """In a step of each length, and the weights after them. `spare` is the last rank's room beyond what is asked."""
    with mock.patch.object(rings, "all_gather", wraps=rings.all_gather) as gather:
        booster, model, optimizer = boosted("fsdp-qlora", build(), plugin_options=plugin_options, **options)
    counts, is_last = [], dist.get_rank() == 1
    fsdp_room.working_memory = lambda: 0 if is_last else NEED
    for step, (length, room) in enumerate(zip(lengths, spare, strict=True)):
        fsdp_room.free_memory = lambda _, room=room: NEED + 2 * model._room.model_bytes + room * is_last
        gather.reset_mock()
        booster.forward_backward(model, make_items([length] * 4, step), optimizer, micro_tokens=length)
        optimizer.step(), optimizer.zero_grad()
        counts.append(gather.call_count)
    return counts, weights(model)


def with_a_block_twice():
    model = decoder(use_cache=False)
    model.model.layers[1] = model.model.layers[0]
    return model


def every_rule():
    fsdp_room._SMALL_MODEL_BYTES = 0
    lengths = (8, 8, 10, 6, 10, 10)
    counts, found = gathers(lengths, (0, 0, 0, 0, -1, 0), mixed_precision="bf16")
    assert counts == [BY_UNIT, ONCE, BY_UNIT, ONCE, BY_UNIT, ONCE]
    counts, expected = gathers(lengths, [-1] * 6, mixed_precision="bf16")
    assert counts == [BY_UNIT] * 6
    assert_identical(found, expected)

    assert gathers([4], [-1], {"reshard_after_forward": False}, activation_checkpointing=True)[0] == [ONCE]
    assert gathers([4, 4], [0, 0], activation_checkpointing=True)[0] == [BY_UNIT] * 2
    assert gathers([4, 4], [0, 0], {"cpu_offload": True})[0] == [BY_UNIT] * 2
    assert gathers([4, 4], [0, 0], build=with_a_block_twice)[0][1] > ONCE
    # Its gradients are sent after each micro-batch.
    fsdp_room._SMALL_ADAPTER_BYTES = 0
    assert gathers([4, 4], [0, 0])[0] == [BY_UNIT] * 2


def test_steps_no_longer_than_one_that_has_run_gather_once_while_every_rank_has_room():
    run_ranks(2, every_rule)
