"""Once a pass is known the ranks meet only around it, and one that departs from it still gets an error and no hang."""

import contextlib
import itertools
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch import nn

from colossal_lite.distributed.peers import Peers
from colossal_lite.plugins.fsdp import room as fsdp_room
from colossal_lite.plugins.fsdp.model import FSDPModel
from colossal_lite.quantization import FP8Config
from tests.models import (
    VOCABULARY,
    assert_close,
    assert_identical,
    boosted,
    global_batch,
    gradients,
    loss_of,
    own_part,
    sgd,
    tiny,
    weights,
)
from tests.ranks import relative_error, run_ranks
from tests.steps.common import decoder, make_items, pairwise, plain_loss


def host_collectives(action):
    with contextlib.ExitStack() as stack:
        methods = {name: getattr(Peers, name) for name in ("gather", "gather_number", "any")}
        spies = [
            stack.enter_context(mock.patch.object(Peers, n, side_effect=m, autospec=True)) for n, m in methods.items()
        ]
        action()
    return sum(spy.call_count for spy in spies)


def meetings_of_later_steps():
    counts = {}
    for plugin, keeps_gradients, layers in [("ddp", 1, 2), ("fsdp", 1, 1), ("fsdp", 0, 4), ("fsdp-qlora", 1, 3)]:
        fsdp_room._SMALL_GRADIENT_BYTES = keeps_gradients << 28
        booster, model, optimizer = boosted(plugin, tiny(num_hidden_layers=layers), activation_checkpointing=True)

        def step(pairs, loss_fn, booster=booster, model=model, optimizer=optimizer):
            items = make_items([(9, 9)] * pairs)
            return host_collectives(lambda: booster.forward_backward(model, items, optimizer, loss_fn, micro_tokens=20))

        def own_loop(model=model):
            return host_collectives(lambda: loss_of(model, own_part(global_batch("llama", 0))).backward())

        step(4, None), own_loop()
        counts[plugin, layers] = {step(2, None), step(8, None), step(6, pairwise)}, own_loop()
    return counts


def test_the_ranks_meet_a_few_times_a_step_at_any_depth_and_for_any_number_of_micro_batches():
    counts = run_ranks(2, meetings_of_later_steps)[0]
    assert counts.pop(("ddp", 2)) == ({4}, 3)
    assert list(counts.values()) == [({3}, 5)] * 3


class Routed(nn.Module):
    """Its blocks have one size, so mixed shards would go unnoticed. It can fail on the way, in either direction."""

    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.embedding, self.head = nn.Embedding(VOCABULARY, 32), nn.Linear(32, VOCABULARY)
        self.blocks = nn.ModuleList(nn.Linear(32, 32) for _ in range(3))
        self.routes = itertools.repeat((0, 1, 2))

    def forward(self, tokens):
        hidden = self.embedding(tokens)
        for stop in next(self.routes):
            if stop == "fail":
                raise KeyError("in forward")
            if stop == "fail later":
                hidden.register_hook(mock.Mock(side_effect=KeyError("in backward")))
            elif stop == "cut":
                hidden = hidden.detach()
            elif stop == "sum":
                dist.all_reduce(torch.ones(1), group=self.group)
            else:
                hidden = self.blocks[stop](hidden).tanh()
        return self.head(hidden)


USUAL = (0, 1, 2)
ITEMS = make_items((9, 8, 7, 6, 5, 4) * 2)
BRANCHES = "different branches"
# What the last rank does, and the error on the others and on that one.
DEPARTURES = [
    ((0, 2, 1), (BRANCHES, r"rank \d is at blocks\.2")),
    ((0, 1), (BRANCHES, r"rank \d is at the end")),
    ((0, 1, 2, 2), (BRANCHES, BRANCHES)),
    ((0, "cut", 1, 2), (BRANCHES, BRANCHES)),
    ((0, "fail"), ("in forward", "in forward")),
    ((0, "fail later", 1, 2), ("in backward", "in backward")),
]


def routed(**options):
    booster, model, optimizer = boosted("fsdp", Routed(), plugin_options=options)

    def step(*routes):
        model.unwrap().routes = itertools.chain(routes, itertools.repeat(USUAL))
        booster.forward_backward(model, ITEMS, optimizer)
        found = gradients(model)
        optimizer.step()
        optimizer.zero_grad()
        return found

    return model, step


def plain_gradients(model, route=USUAL):
    plain = Routed()
    plain.load_state_dict(weights(model))
    plain.routes = itertools.repeat(route)
    plain_loss(plain, ITEMS).backward()
    return gradients(plain)


def departures_within_a_step(options, keeps_gradients):
    fsdp_room._SMALL_GRADIENT_BYTES = keeps_gradients << 28
    is_last = dist.get_rank() == dist.get_world_size() - 1
    for route, messages in DEPARTURES:
        model, step = routed(**options)
        step()
        assert host_collectives(step) == 3
        with pytest.raises((RuntimeError, KeyError), match=messages[is_last]):
            step(USUAL, route if is_last else USUAL)
        assert not gradients(model)
        expected = plain_gradients(model)
        assert_close(step(), expected, 0.1 if "fp8_communication" in options else 1e-5)


@pytest.mark.parametrize(
    ("ranks", "options", "keeps_gradients"),
    [
        (2, {}, 1),
        (3, {"cpu_offload": True}, 0),
        (4, {"shard_size": 2, "fp8_communication": True}, 0),
        (4, {"reshard_after_forward": 2}, 0),
    ],
)
def test_one_rank_that_departs_or_fails_in_a_step_is_an_error_on_all_and_the_next_step_is_right(
    ranks, options, keeps_gradients
):
    run_ranks(ranks, departures_within_a_step, options, keeps_gradients)


def departing_together():
    fsdp_room._SMALL_GRADIENT_BYTES = 0
    model, step = routed()
    for route in (USUAL, USUAL, (0, 2), USUAL, USUAL, USUAL, (2, 1, 1, 0), USUAL):
        expected = plain_gradients(model, route)
        assert_close(step(*[route] * len(ITEMS)), expected, 1e-5)
    # After two departures it has to repeat four times, and each step has had more micro-batches than that.
    assert host_collectives(step) == 3

    results = []
    for fast_paths in (True, False):
        with mock.patch.object(FSDPModel, "_speed_up") if not fast_paths else contextlib.nullcontext():
            model, step = routed(fp8_communication=FP8Config(error_feedback=True))
        step(), step(), step(USUAL, (1, 0)), step()
        results.append((weights(model) | model.fp8_state.state_dict(), model.fp8_state.bytes_sent))
    assert_identical(results[0][0], results[1][0])
    assert results[0][1] == results[1][1]


def test_ranks_that_all_take_another_way_get_its_gradients_and_the_play_out_leaves_no_trace():
    run_ranks(2, departing_together)


def in_a_loop_of_ones_own():
    rank, tokens = dist.get_rank(), torch.arange(3, 9)[None] + dist.get_rank()

    def run(model, route):
        model.routes = itertools.repeat(route)
        return model(tokens).square().mean()

    for route, messages in DEPARTURES[:5]:
        _, model, optimizer = boosted("fsdp", Routed(), sgd)
        for _ in range(2):
            run(model, USUAL).backward()
            optimizer.zero_grad()
        with pytest.raises(
            (RuntimeError, KeyError), match="Rank 1 failed" if "fail" in route and not rank else messages[rank]
        ):
            run(model, route if rank else USUAL).backward()
        optimizer.zero_grad()
        run(model, USUAL).backward()
        plain = Routed()
        plain(torch.arange(3, 9) + torch.arange(2)[:, None]).square().mean().backward()
        assert_close(gradients(model), gradients(plain), 1e-5)

    with torch.no_grad():
        for route in ((2, 1), (0,), (0, 1, 2, 0)):
            _, model, _ = boosted("fsdp", Routed())
            run(model, USUAL)
            assert host_collectives(lambda model=model: run(model, USUAL)) == 2
            for own in (route if rank else USUAL, USUAL):
                assert relative_error(run(model, own), run(Routed(), own)) < 1e-6


def test_in_a_loop_of_ones_own_a_departure_is_an_error_in_training_and_works_in_evaluation():
    run_ranks(2, in_a_loop_of_ones_own)


def with_a_collective_of_its_own(on_own_group):
    model, step = routed()
    model.unwrap().group = dist.new_group() if on_own_group else None
    routes = [(0, 1, "sum", 2)] * len(ITEMS)
    assert min(host_collectives(lambda: step(*routes)) for _ in range(3)) > 20
    with pytest.raises(RuntimeError, match=BRANCHES):
        step((0, 1 + dist.get_rank(), "sum", 2))


@pytest.mark.parametrize("on_own_group", [False, True])
def test_a_pass_with_collectives_that_cant_be_played_out_stays_in_lockstep(on_own_group):
    run_ranks(2, with_a_collective_of_its_own, on_own_group)


def with_two_models_and_no_sync():
    booster, first, first_optimizer = boosted("fsdp", Routed())
    second = Routed()
    pairs = [(first, first_optimizer), booster.boost(second, sgd(second))[:2]]

    def accumulate(model, optimizer):
        with booster.no_sync(model):
            booster.forward_backward(model, ITEMS[:4], optimizer)
        booster.forward_backward(model, ITEMS[4:8], optimizer)

    counts = [host_collectives(lambda pair=pair: accumulate(*pair)) for pair in pairs * 2]
    assert counts[2:] == [5, 5]
    with pytest.raises(ValueError, match="same items and options"):
        accumulate(*pairs[dist.get_rank()])


def test_each_model_has_its_own_scripts_and_the_ranks_must_mean_the_same_one():
    run_ranks(2, with_two_models_and_no_sync)


def with_an_unused_parameter():
    fsdp_room._SMALL_GRADIENT_BYTES = 0
    model = decoder()
    model.model.layers[0].spare = nn.Linear(3, 3)
    booster, model, optimizer = boosted("fsdp", model)
    for _ in range(2):
        booster.forward_backward(model, ITEMS, optimizer, micro_tokens=12)
        assert [name for name, p in model.named_parameters() if p.grad is None] == [
            f"model.layers.0.spare.{name}" for name in ("weight", "bias")
        ]


def test_what_no_micro_batch_used_has_no_gradient():
    run_ranks(2, with_an_unused_parameter)
