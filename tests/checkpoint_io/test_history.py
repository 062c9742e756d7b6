"""A save is whole or absent, through damage, full disks and kills."""

import resource
import signal
from pathlib import Path

import pytest
import torch.distributed as dist

from tests.checkpoint_io.kill_saves import kill_during_saves
from tests.models import (
    Net,
    assert_identical,
    boosted,
    fill_with_junk,
    lora,
    tiny,
    train,
    weights,
)
from tests.ranks import run_ranks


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


def test_killing_a_rank_loses_nothing_committed(tmp_path):
    assert kill_during_saves(tmp_path, kills=6, seed=0)["last step"] >= 6
