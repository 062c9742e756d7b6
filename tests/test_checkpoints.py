"""save_checkpoint and load_checkpoint: exact resumes, and saves that are whole or absent."""

import itertools
import random
import resource
import shutil
import signal
import subprocess
import sys
import threading
from pathlib import Path
from unittest import mock

import numpy as np
import pytest
import torch
import torch.distributed as dist
from safetensors.torch import load_file

from colossal_lite import Booster, shards
from colossal_lite.checkpoint_io import slices
from colossal_lite.cluster import DistCoordinator
from colossal_lite.interface import precision
from colossal_lite.quantization import BnbQuantizationConfig
from colossal_lite.quantization.formats import WeightFormat
from tests.kill_saves import kill_during_saves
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
    trainable,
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


def other_bases(root):
    booster, model, _ = boosted("fsdp-qlora", tiny(vocab_size=3000))
    booster.save_checkpoint(root, 1, model)
    assert sum(file.stat().st_size for file in root.rglob("*.data")) < 40_000 + sum(
        p.numel() * 4 for p in trainable(model)
    )
    nudged, scaled = tiny(vocab_size=3000), tiny(vocab_size=3000)
    nudged.model.embed_tokens.weight.data[-1, -1] += 1e-6
    scaled.model.layers[1].mlp.up_proj.weight.data *= 2
    for base, name in ((nudged, "embed_tokens"), (scaled, "up_proj")):
        booster, model, _ = boosted("fsdp-qlora", base)
        with pytest.raises(RuntimeError, match=f"step-00000001 was trained on another base.*{name}"):
            booster.load_checkpoint(root, model)
    booster, model, optimizer = boosted("ddp", tiny(vocab_size=3000), quantization=nf4())
    assert booster.load_checkpoint(root, model).step == 1
    with pytest.raises(ValueError, match="saved without the optimizer"):
        booster.load_checkpoint(root, model, optimizer)
    booster, model, _ = boosted("fsdp-qlora", tiny(vocab_size=3000), lora_config=lora(None, r=4))
    with pytest.raises(RuntimeError, match=r"Wrong shape.*\(3, 64\) there and \(4, 64\) here"):
        booster.load_checkpoint(root, model)


def test_a_lora_checkpoint_holds_no_base_and_refuses_another(tmp_path):
    run_ranks(2, other_bases, tmp_path)


def rounding_another_way():
    """As another device's quantizer may: a few codes are their neighbours."""
    encode = WeightFormat._encode_blocks

    def encode_otherwise(self, values):
        codes, absmax = encode(self, values)
        codes[5::997] ^= 1
        return codes, absmax

    return mock.patch.object(WeightFormat, "_encode_blocks", encode_otherwise)


def saved_where_codes_differ(root, quantization):
    with rounding_another_way():
        booster, model, optimizer = boosted("fsdp", tiny(), quantization=quantization)
    booster.save_checkpoint(root, 1, train(model, optimizer, "llama"), optimizer)
    return weights(model)


def resumed_where_codes_differ(root, quantization, expected):
    for plugin in ("ddp", "fsdp", None):
        booster, model, optimizer = boosted(plugin, tiny(), quantization=quantization)
        booster.load_checkpoint(root, model, optimizer)
        assert_identical(weights(model), expected)
    # The weight that the codes came from no longer vouches for codes that were overwritten.
    shards.local(model.model.model.layers[0].mlp.up_proj.base_layer.stored.values)[9] ^= 1
    with pytest.raises(RuntimeError, match=r"another base model.*layers.0.mlp.up_proj"):
        booster.load_checkpoint(root, model)
    other = tiny()
    other.model.layers[1].mlp.down_proj.weight.data[-1, -1] += 1e-6
    booster, model, _ = boosted("fsdp", other, quantization=quantization)
    with pytest.raises(RuntimeError, match=r"another base model: 1 frozen.*layers.1.mlp.down_proj"):
        booster.load_checkpoint(root, model)


@pytest.mark.parametrize("quantization", [nf4(), BnbQuantizationConfig(load_in_8bit=True)], ids=["nf4", "int8"])
def test_a_base_is_known_by_its_weights_from_before_quantizing(quantization, tmp_path):
    expected = run_ranks(2, saved_where_codes_differ, tmp_path, quantization)[0]
    run_ranks(3, resumed_where_codes_differ, tmp_path, quantization, expected)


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


def flip_a_byte(file):
    content = bytearray(file.read_bytes())
    content[len(content) // 2] ^= 1
    file.write_bytes(content)


def damaged(root):
    booster, model, optimizer = boosted("fsdp", Net())
    saved = {}
    for step in range(1, 5):
        saved[step] = weights(train(model, optimizer, "net"))
        booster.save_checkpoint(root, step, model, optimizer)
    for step, name, damage in (
        (4, "rank-00001.data", flip_a_byte),
        (3, "rank-00000.data", lambda file: file.write_bytes(file.read_bytes()[:-1])),
        (2, "checkpoint.json", flip_a_byte),
        (1, "rank-00001.data", Path.unlink),
    ):
        if dist.get_rank() == 0:
            damage(root / f"step-{step:08d}" / name)
        fill_with_junk(model)
        with pytest.raises(ValueError, match=f"step-0000000{step}/{name}"):
            booster.load_checkpoint(root, model, optimizer, step=step if step > 1 else None)
        if step > 1:
            with pytest.warns(UserWarning, match=f"DAMAGED.*step-0000000{step}/{name}"):
                assert booster.load_checkpoint(root, model, optimizer).step == step - 1
            assert_identical(weights(model), saved[step - 1])


def test_damage_is_named_and_the_one_before_is_taken(tmp_path):
    run_ranks(2, damaged, tmp_path)


def test_keep_last_deletes_only_old_checkpoints_and_only_our_files(tmp_path):
    booster, model, optimizer = boosted(None, Net())
    (tmp_path / "step-00000000").mkdir()
    for step in (1, 2, 3, 4, 4):
        booster.save_checkpoint(tmp_path, step, train(model, optimizer, "net"), keep_last=2)
        if step == 1:
            (tmp_path / "step-00000001/notes.txt").write_text("mine")
    assert sorted(path.name[11:] for path in tmp_path.iterdir()) == ["00", "01", "03", "04.1"]
    assert [path.name for path in (tmp_path / "step-00000001").iterdir()] == ["notes.txt"]
    expected = weights(model)
    fill_with_junk(model)
    assert booster.load_checkpoint(tmp_path, model).step == 4
    assert_identical(weights(model), expected)
    with pytest.raises(FileNotFoundError, match=r"steps \[3, 4\]"):
        booster.load_checkpoint(tmp_path, model, step=1)
    with pytest.raises(TypeError, match="extra holds an object"):
        booster.save_checkpoint(tmp_path, 5, model, extra={"path": object()}, keep_last=1)
    assert booster.load_checkpoint(tmp_path, model, step=3).step == 3


def disk_full(root):
    booster, model, optimizer = boosted("fsdp", tiny(), lora_config=lora(r=32))
    booster.save_checkpoint(root, 1, model, optimizer)
    booster.save_lora_as_pretrained(model, root / "adapter")
    before = {path: path.read_bytes() for path in root.rglob("*") if path.is_file()}
    train(model, optimizer, "llama")
    signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
    for full_rank, save in (
        (1, lambda: booster.save_checkpoint(root, 1, model, optimizer, keep_last=1)),
        (1, lambda: (booster.save_checkpoint(root, 2, model, optimizer, use_async=True), booster.wait_for_saves())),
        (0, lambda: booster.save_model(model, root / "model.pt")),
        (0, lambda: booster.save_optimizer(optimizer, root / "adapter", shard=True)),
        (0, lambda: booster.save_lora_as_pretrained(model, root / "adapter", use_safetensors=True)),
    ):
        limit = 10_000 if dist.get_rank() == full_rank else resource.RLIM_INFINITY
        resource.setrlimit(resource.RLIMIT_FSIZE, (limit, resource.RLIM_INFINITY))
        with pytest.raises(Exception, match="File too large"):
            save()
        resource.setrlimit(resource.RLIMIT_FSIZE, (resource.RLIM_INFINITY,) * 2)
        dist.barrier()
        assert {path: path.read_bytes() for path in root.rglob("*") if path.is_file()} == before
        dist.barrier()
    booster.save_checkpoint(root, 2, model, optimizer)


def test_a_failed_write_is_raised_on_every_rank_and_loses_nothing(tmp_path):
    run_ranks(2, disk_full, tmp_path)


def rank_zero_alone(root):
    booster, model, optimizer = boosted("fsdp-qlora", tiny())
    booster.checkpoint_io.arrival_timeout = 0.2
    if dist.get_rank() == 0:
        for save in (
            booster.save_model,
            booster.save_lora_as_pretrained,
            lambda m, r: booster.save_checkpoint(r, 1, m),
        ):
            with pytest.raises(RuntimeError, match="Every rank must call"):
                save(model, root)
    dist.barrier()
    booster.checkpoint_io.arrival_timeout = 60
    booster.save_checkpoint(root, 1, model, optimizer)
    with pytest.raises(RuntimeError, match=r"Every rank must call save_model.*rank 1 called save_optimizer"):
        booster.save_optimizer(optimizer, root / "file") if dist.get_rank() else booster.save_model(
            model, root / "file"
        )
    with pytest.raises(OSError, match="shared folder"):
        booster.load_checkpoint(root / "elsewhere" if dist.get_rank() else root, model)


def test_a_save_on_rank_zero_alone_is_an_error_and_the_group_survives(tmp_path):
    run_ranks(2, rank_zero_alone, tmp_path)


def destroyed_while_saving(root, politely):
    booster, model, _ = boosted("fsdp", Net())
    booster.save_checkpoint(root, 1, model)
    write_slices, started, destroyed = slices.write_slices, threading.Event(), threading.Event()

    def write_late(*args):
        started.set()
        if not politely:
            destroyed.wait(60)
        write_slices(*args)

    slices.write_slices = write_late
    booster.save_checkpoint(root, 2, model, keep_last=1, use_async=True)
    if politely:
        return DistCoordinator().destroy()
    started.wait(60)
    dist.barrier()
    dist.destroy_process_group()
    destroyed.set()
    with pytest.raises(Exception, match="wait_for_saves"):
        booster.wait_for_saves()


@pytest.mark.parametrize("politely", [True, False])
def test_destroying_the_group_during_a_save_loses_nothing(politely, tmp_path):
    run_ranks(2, destroyed_while_saving, tmp_path, politely)
    model = Net(seed=1)
    assert Booster().load_checkpoint(tmp_path, model).step == 1 + politely
    assert_identical(weights(model), weights(Net()))


def resumed_on_meta(root):
    booster, model, _ = boosted("fsdp", Net())
    booster.save_checkpoint(root, 1, model)
    _, empty, _ = boosted("fsdp", Net().to("meta"))
    booster.load_checkpoint(root, empty)
    assert loss_of(empty, global_batch("net", 0)) == loss_of(model, global_batch("net", 0))


def test_a_model_built_on_meta_resumes(tmp_path):
    run_ranks(2, resumed_on_meta, tmp_path)


AT_EXIT = """
import sys, torch, colossal_lite
colossal_lite.launch_from_torch()
booster = colossal_lite.Booster(plugin=colossal_lite.plugins.TorchFSDPPlugin())
model = booster.boost(torch.nn.Linear(2000, 2000))[0]
booster.save_checkpoint(sys.argv[1], 7, model, use_async=True)
booster.save_model(model, sys.argv[1] + "/file/model.pt", use_async=True)
"""


def test_pending_saves_finish_at_exit_and_their_errors_fail_the_process(tmp_path):
    (tmp_path / "file").touch()
    result = subprocess.run([sys.executable, "-c", AT_EXIT, tmp_path], capture_output=True, text=True)
    assert result.returncode == 1 and "NotADirectoryError" in result.stderr
    assert Booster().load_checkpoint(tmp_path, torch.nn.Linear(2000, 2000)).step == 7


def test_killing_a_rank_loses_nothing_committed(tmp_path):
    assert kill_during_saves(tmp_path, kills=6, seed=0)["last step"] >= 6


FORMAT_1 = Path(__file__).parent / "format_1"


def stored_base():
    base = Net()
    base.load_state_dict(load_file(FORMAT_1 / "base.safetensors"))
    return base


def continue_format_1(root, **options):
    """The stored run: QLoRA on two CPU ranks, saved after three steps."""
    base = stored_base()
    booster, model, optimizer = boosted("fsdp-qlora", base, adamw, lora(None, modules_to_save=["head"]), **options)
    scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 2, 0.5)
    loader = booster.plugin.prepare_dataloader(range(12), 2 // dist.get_world_size())
    fill_with_junk(model, only_trainable=True)
    resumed = booster.load_checkpoint(root, model, optimizer, scheduler, loader)
    assert (resumed.step, resumed.extra, next(iter(loader))[0]) == (3, {"note": "format 1"}, 6 + dist.get_rank())
    return weights(model), weights(train(model, optimizer, "net", range(3, 5), scheduler))


@pytest.mark.parametrize("ranks", [1, 2])
def test_a_stored_checkpoint_of_format_1_opens(ranks, tmp_path):
    shutil.copytree(FORMAT_1, tmp_path / "root")
    start, actual = run_ranks(ranks, continue_format_1, tmp_path / "root")[0]
    expected = load_file(FORMAT_1 / "two_steps_later.safetensors")
    assert_close(actual, {name: expected[name] for name in actual}, 1e-4, start)


def format_1_on_a_gpu_without_bf16(root):
    precision.native_dtypes = lambda: [torch.float16, torch.float32]
    with rounding_another_way(), pytest.warns(UserWarning, match="taken to be the same base"):
        continue_format_1(root)
    with pytest.warns(UserWarning, match="began in fp32 and stays in it"):
        return continue_format_1(root, mixed_precision="auto")


def test_a_stored_checkpoint_moves_to_a_gpu_and_keeps_its_precision():
    start, actual = run_ranks(1, format_1_on_a_gpu_without_bf16, FORMAT_1, gpu="fake")[0]
    expected = load_file(FORMAT_1 / "two_steps_later.safetensors")
    assert_close(actual, {name: expected[name] for name in actual}, 1e-4, start)
    with rounding_another_way(), pytest.raises(RuntimeError, match="another base"):
        booster, model, _ = boosted(None, stored_base(), adamw, lora(None, modules_to_save=["head"]), nf4())
        booster.load_checkpoint(FORMAT_1, model)
