"""The device that a process computes on, and a driver that is broken."""

import subprocess
import sys

import pytest
import torch

from colossal_lite import Booster, accelerator, launch
from colossal_lite.accelerator import get_accelerator
from colossal_lite.errors import UserError
from colossal_lite.finetune import launcher
from colossal_lite.finetune.settings import Settings
from colossal_lite.testing import free_port
from tests.models import Net
from tests.ranks import process_index, run_unlaunched


def use_the_accelerator():
    accelerator = get_accelerator()
    assert (accelerator.name, accelerator.get_current_device()) == ("cpu", torch.device("cpu"))
    before = accelerator.max_memory_allocated()
    torch.ones(2**27, dtype=torch.uint8)
    accelerator.synchronize()
    accelerator.empty_cache()
    assert 2**26 < accelerator.max_memory_allocated() - before < 2**28


def test_the_accelerator_reports_peak_bytes():
    run_unlaunched(1, use_the_accelerator)


TOO_OLD = "The NVIDIA driver on your system is too old (found version 11040). Please update your GPU driver."


def break_cuda(patch, message=TOO_OLD, gpus=1):
    def init():
        raise RuntimeError(message)

    patch.delenv("CUDA_VISIBLE_DEVICES")
    patch.setattr(torch.version, "cuda", "13.0")
    patch.setattr(accelerator, "driver_version", lambda: "470.57")
    for name, value in {"is_available": lambda: False, "device_count": lambda: gpus, "init": init}.items():
        patch.setattr(torch.cuda, name, value)


def test_tests_and_their_children_see_no_gpu():
    code = "import os; print(repr(os.environ['CUDA_VISIBLE_DEVICES']))"
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "''\n"


@pytest.mark.parametrize("gpus", [0, 1])
def test_a_driver_that_is_too_old_is_an_error_unless_the_cpu_is_asked_for(gpus, monkeypatch):
    break_cuda(monkeypatch, gpus=gpus)
    with pytest.raises(RuntimeError, match=r"built for CUDA 13\.0.*driver 470\.57.*too old.*CUDA_VISIBLE_DEVICES"):
        Booster()
    with pytest.raises(UserError, match=r"driver 470\.57"):
        launcher.run(Settings("model", "data", "output"))
    Booster(device="cpu")
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    Booster()


def test_a_cuda_build_trains_on_a_machine_with_no_gpu(monkeypatch):
    break_cuda(monkeypatch, "Found no NVIDIA driver on your system.", gpus=0)
    assert Booster().boost(Net())[0].temperature.is_cpu


def test_a_cpu_build_beside_a_gpu_says_so(monkeypatch):
    break_cuda(monkeypatch, gpus=0)
    monkeypatch.setattr(torch.version, "cuda", None)
    with pytest.warns(UserWarning, match="built for the CPU alone"):
        Booster()


def one_bad_host(port):
    if process_index() == 1:
        break_cuda(pytest.MonkeyPatch())
    with pytest.raises(RuntimeError, match=r"Rank 1 on .*too old"):
        launch(process_index(), 3, "localhost", port)


def test_one_hosts_bad_driver_stops_every_rank_at_the_launch():
    run_unlaunched(3, one_bad_host, free_port(), timeout=60)
