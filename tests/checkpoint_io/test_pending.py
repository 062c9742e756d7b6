"""Asynchronous saves, and how their errors come out."""

import subprocess
import sys
import threading
import time

import pytest
import torch
import torch.distributed as dist

from colossal_lite import Booster
from colossal_lite.checkpoint_io import slices
from colossal_lite.cluster import DistCoordinator
from tests.models import (
    Net,
    assert_identical,
    boosted,
    weights,
)
from tests.ranks import run_ranks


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


AT_EXIT = """
import atexit, sys, torch, colossal_lite
atexit.register(print, "my own handler ran")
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
    assert result.stdout == "my own handler ran\n"
    assert Booster().load_checkpoint(tmp_path, torch.nn.Linear(2000, 2000)).step == 7


def test_a_failure_belongs_to_its_booster_and_a_load_waits_for_anyones_save(tmp_path, monkeypatch):
    saving, other, write_slices = Booster(), Booster(), slices.write_slices
    monkeypatch.setattr(slices, "write_slices", lambda *args: (time.sleep(0.3), write_slices(*args)))
    (tmp_path / "file").touch()
    saving.save_checkpoint(tmp_path, 3, Net(), use_async=True)
    saving.save_model(Net(), tmp_path / "file/model.pt", use_async=True)
    assert other.load_checkpoint(tmp_path, Net(seed=1)).step == 3
    other.wait_for_saves()
    with pytest.raises(NotADirectoryError):
        saving.wait_for_saves()
    saving.wait_for_saves()
