"""A resumed run is the unbroken one, on any ranks and under any plugin."""

import itertools
import random

import numpy as np
import pytest
import torch
import torch.distributed as dist

from tests.models import (
    Net,
    adamw,
    assert_close,
    assert_identical,
    boosted,
    fill_with_junk,
    global_batch,
    lora,
    loss_of,
    nf4,
    tiny,
    train,
    weights,
)
from tests.ranks import run_ranks


class Samples(torch.utils.data.Dataset):
    def __init__(self, noisy):
        self.ids, self.noisy = global_batch("llama", 0, size=24)["input_ids"], noisy

    def __len__(self):
        return len(self.ids)

    def __getitem__(self, index):
        ids = self.ids[index].clone()
        if self.noisy:
            ids[:3] = torch.tensor([random.randrange(9), np.random.randint(9), torch.randint(9, ()).item()])
        return ids


def job(plugin, root, last_step, save_at=None, noisy=True, workers=0, use_async=False, adapter=None, **options):
    """Resumes from `root` if it can. An epoch has four steps."""
    config = lora(lora_dropout=0.2 * noisy) if plugin == "fsdp-qlora" or adapter else None
    model = tiny(attention_dropout=0.2 * noisy, tie_word_embeddings=True)
    booster, model, optimizer = boosted(plugin, model, adamw, config, nf4() if adapter else None, **options)
    scheduler = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: np.minimum(1, (step + 1) / 5))
    loader = booster.plugin.prepare_dataloader(
        Samples(noisy),
        6 // dist.get_world_size(),
        shuffle=True,
        num_workers=workers,
        multiprocessing_context="fork" if workers else None,
    )
    torch.manual_seed(dist.get_rank())
    if resuming := root.exists():
        fill_with_junk(model, only_trainable=True)
        for seed in (torch.manual_seed, random.seed, np.random.seed):
            seed(99)
    elif optimizer._loss_scale:
        optimizer._loss_scale.value = 2.0**21
    resumed = booster.load_checkpoint(root, model, optimizer, scheduler, loader)
    assert resumed.extra == {"note": [1, "two"]} if resuming else resumed is None
    start, losses = weights(model), []
    batches = itertools.chain.from_iterable(itertools.repeat(loader))
    for step in range(resumed.step if resumed else 0, last_step):
        if step == save_at:
            booster.save_checkpoint(
                root, step, model, optimizer, scheduler, loader, extra={"note": [1, "two"]}, use_async=use_async
            )
            start = weights(model)
        ids = next(batches)
        optimizer.zero_grad()
        loss = model.train()(input_ids=ids, labels=ids).loss
        booster.backward(loss, optimizer)
        optimizer.step()
        scheduler.step()
        losses.append(loss.item())
    booster.wait_for_saves()
    return weights(model), losses, start


@pytest.mark.parametrize(
    ("plugin", "save_at", "options"),
    [
        ("ddp", 2, {}),
        ("ddp", 0, {"use_async": True}),
        ("fsdp", 5, {"workers": 1, "use_async": True}),
        ("fsdp", 4, {"mixed_precision": "fp16"}),
        ("fsdp-qlora", 3, {"use_async": True, "plugin_options": {"cpu_offload": True}}),
    ],
)
def test_stop_and_resume_is_bit_identical(plugin, save_at, options, tmp_path):
    unbroken = run_ranks(2, job, plugin, tmp_path / "unused", 9, **options)
    saving = run_ranks(2, job, plugin, tmp_path / "root", 9, save_at, **options)
    resumed = run_ranks(2, job, plugin, tmp_path / "root", 9, **options)
    for expected, while_saving, actual in zip(unbroken, saving, resumed, strict=True):
        assert while_saving[1] == expected[1] and actual[1] == expected[1][save_at:]
        assert_identical(actual[0], expected[0])


@pytest.mark.parametrize(
    ("writer", "readers", "adapter"),
    [
        ("fsdp", [("fsdp", 1), ("fsdp", 3), ("ddp", 2)], False),
        ("ddp", [("fsdp", 2)], False),
        ("fsdp-qlora", [("fsdp-qlora", 3), ("ddp", 1)], True),
    ],
)
def test_a_run_continues_on_other_ranks_and_plugins(writer, readers, adapter, tmp_path):
    expected, _, start = run_ranks(2, job, writer, tmp_path / "root", 6, 2, noisy=False, adapter=adapter)[0]
    for plugin, ranks in readers:
        actual, _, loaded = run_ranks(ranks, job, plugin, tmp_path / "root", 6, noisy=False, adapter=adapter)[-1]
        assert_identical(loaded, start)
        assert_close(actual, expected, 1e-4, start)


def hybrid(root):
    booster, model, optimizer = boosted("fsdp", Net(), adamw, plugin_options={"shard_size": 2})
    saved = weights(train(model, optimizer, "net"))
    booster.save_checkpoint(root, 3, model, optimizer)
    booster.save_model(model, root / "model.pt")
    assert_identical(torch.load(root / "model.pt"), saved)
    booster, model, optimizer = boosted("fsdp", Net(seed=1), adamw)
    booster.load_checkpoint(root, model, optimizer)
    assert_identical(weights(model), saved)


def test_hybrid_sharding_with_empty_shards(tmp_path):
    run_ranks(4, hybrid, tmp_path)


def with_an_unused_parameter(plugin, root):
    def run():
        model = Net()
        model.spare = torch.nn.Parameter(torch.ones(3))
        return boosted(plugin, model, adamw)

    booster, model, optimizer = run()
    booster.save_checkpoint(root, 1, train(model, optimizer, "net", range(1)), optimizer)
    expected = weights(train(model, optimizer, "net"))
    booster, model, optimizer = run()
    booster.load_checkpoint(root, train(model, optimizer, "net"), optimizer)
    assert model.spare not in optimizer.state
    assert_identical(weights(train(model, optimizer, "net")), expected)


@pytest.mark.parametrize("plugin", ["ddp", "fsdp"])
def test_a_parameter_that_was_never_used(plugin, tmp_path):
    run_ranks(2, with_an_unused_parameter, plugin, tmp_path)


def continued(root, save):
    booster, model, optimizer = boosted("fsdp-qlora", tiny())
    if save:
        booster.save_checkpoint(root, 3, train(model, optimizer, "llama"), optimizer, use_async=True)
    else:
        booster.load_checkpoint(root, model, optimizer)
    start = weights(model)
    train(model, optimizer, "llama", range(3, 5))
    booster.wait_for_saves()
    return weights(model), start


def test_a_qlora_run_moves_from_gpus_to_the_cpu(on_gpus, tmp_path):
    expected, start = on_gpus(continued, tmp_path, save=True)[0]
    actual, loaded = run_ranks(1, continued, tmp_path, save=False)[0]
    assert_identical(loaded, start)
    assert_close(actual, expected, 0.01, start)


def resumed_on_meta(root):
    booster, model, _ = boosted("fsdp", Net())
    booster.save_checkpoint(root, 1, model)
    _, empty, _ = boosted("fsdp", Net().to("meta"))
    booster.load_checkpoint(root, empty)
    assert loss_of(empty, global_batch("net", 0)) == loss_of(model, global_batch("net", 0))


def test_a_model_built_on_meta_resumes(tmp_path):
    run_ranks(2, resumed_on_meta, tmp_path)
