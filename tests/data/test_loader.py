import numpy as np
import pytest
import torch

from colossal_lite.data import StepLoader
from tests.models import assert_close, boosted, weights
from tests.ranks import run_ranks
from tests.steps.common import decoder, make_items


def test_steps_are_lists_in_order_and_the_last_may_be_short():
    assert list(StepLoader(list("abcde"), 2)) == [["a", "b"], ["c", "d"], ["e"]]
    assert list(StepLoader(np.arange(5), 2, drop_last=True)) == [[0, 1], [2, 3]]
    assert [len(StepLoader(range(size), 2, drop_last=drops)) for size in (4, 5) for drops in (0, 1)] == [2, 2, 3, 2]


def test_each_loop_is_an_epoch_whose_order_depends_on_the_seed_alone():
    loader = StepLoader(range(20), 20, shuffle=True, seed=3)
    (first,), (second,) = loader, loader
    assert sorted(first) == sorted(second) == list(range(20)) and first != second
    torch.manual_seed(9)
    np.random.seed(9)
    assert [sample for step in StepLoader(range(20), 7, shuffle=True, seed=3) for sample in step] == first
    assert list(StepLoader(range(20), 20, shuffle=True, seed=4)) != [first]
    loader.set_epoch(1)
    assert list(loader) == [second] and loader.epoch == 2


@pytest.mark.parametrize("taken", [0, 1, 3, 4])
def test_it_resumes_anywhere_also_with_another_batch_size(taken):
    saved, unbroken = (StepLoader(range(10), 4, shuffle=True) for _ in range(2))
    order = [sample for _ in range(3) for step in unbroken for sample in step]
    steps = (step for _ in range(2) for step in saved)
    seen = [sample for _ in range(taken) for sample in next(steps)]
    resumed = StepLoader(range(10), 3, shuffle=True)
    resumed.load_state_dict(saved.state_dict())
    for epoch in range(resumed.epoch, 3):
        resumed.set_epoch(epoch)
        seen += [sample for step in resumed for sample in step]
    assert seen == order


def train_until(last, plugin, root):
    loader = StepLoader(make_items([5, 30, 12, 7, 21, 3, 16]), 3, shuffle=True)
    booster, model, optimizer = boosted(plugin, decoder())
    resumed = booster.load_checkpoint(root, model, optimizer, dataloader=loader)
    step = resumed.step if resumed else 0
    while True:
        for samples in loader:
            booster.forward_backward(model, samples, optimizer)
            optimizer.step()
            optimizer.zero_grad()
            if (step := step + 1) == last:
                booster.save_checkpoint(root, step, model, optimizer, dataloader=loader)
                return weights(model)


def test_a_run_resumes_through_a_checkpoint_on_other_ranks(tmp_path):
    (unbroken,) = run_ranks(1, train_until, 5, "ddp", tmp_path / "unbroken")
    for ranks, last, plugin in ((2, 2, "fsdp"), (1, 3, "ddp"), (3, 5, "fsdp")):
        results = run_ranks(ranks, train_until, last, plugin, tmp_path / "broken")
    assert_close(results[-1], unbroken, 1e-4, weights(decoder()))


@pytest.mark.parametrize(
    ("samples", "options", "message"),
    [
        (iter([1]), {}, "takes a sequence"),
        ("train.jsonl", {}, "takes a sequence"),
        ([], {}, "Give it some"),
        ([1], {"drop_last": True}, "Lower batch_size"),
        ([1], {"batch_size": 0}, "batch_size must be"),
        ([1], {"seed": -1}, "seed must be"),
    ],
)
def test_mistakes_are_named(samples, options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        StepLoader(samples, **{"batch_size": 2} | options)


def test_a_place_in_other_data_is_refused():
    with pytest.raises(ValueError, match="Use the same data"):
        StepLoader(range(5), 2).load_state_dict(StepLoader(range(6), 2).state_dict())
