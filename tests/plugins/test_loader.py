"""`prepare_dataloader`: each rank's samples, epochs, evaluation and resuming."""

import warnings

import pytest
import torch
import torch.distributed as dist
from torch.utils.data import DataLoader, DistributedSampler

from colossal_lite.plugins import DPPluginBase, TorchDDPPlugin
from tests.models import (
    assert_close,
    boosted,
    every_plugin,
    global_batch,
    one_process,
    tiny,
    train,
    weights,
)
from tests.ranks import run_ranks


class Backwards(DistributedSampler):
    def __iter__(self):
        return reversed(list(super().__iter__()))


def load_with_a_sampler_class():
    loader = DPPluginBase().prepare_dataloader(range(8), 2, distributed_sampler_cls=Backwards, collate_fn=list)
    assert isinstance(loader, DataLoader) and isinstance(loader.sampler, Backwards)
    return list(loader)


def test_prepare_dataloader_takes_a_sampler_class_and_loader_options():
    assert run_ranks(2, load_with_a_sampler_class) == [[[6, 4], [2, 0]], [[7, 5], [3, 1]]]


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
