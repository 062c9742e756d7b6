"""What the library makes of the machine: its driver, its precision and its hosts."""

import os
import socket
import subprocess
import sys
import warnings

import pytest
import torch
import torch.distributed as dist
from torch.distributed.fsdp import ShardingStrategy

from colossal_lite import Booster, accelerator, launch, launch_from_slurm, shards
from colossal_lite.finetune import launcher
from colossal_lite.finetune.errors import UserError
from colossal_lite.finetune.settings import Settings
from colossal_lite.interface import precision
from colossal_lite.testing import free_port
from tests.models import Net, assert_identical, boosted, tiny, train, weights
from tests.ranks import process_index, run_ranks, run_unlaunched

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


def test_auto_is_fp16_on_a_gpu_without_bf16(monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    for has_bf16, expected in ((False, "fp16"), (True, "bf16")):
        monkeypatch.setattr(torch.cuda, "is_bf16_supported", lambda including_emulation, has=has_bf16: has)
        assert Booster(mixed_precision="auto").precision == expected


NATIVE = {
    "T4": [torch.float16, torch.float32],
    "A100": [torch.bfloat16, torch.float16, torch.float32],
    "CPU": [torch.float32],
}


def run_on(machine, mixed_precision, dtype, root, save):
    precision.native_dtypes = lambda: NATIVE[machine]
    booster, model, optimizer = boosted("fsdp-qlora", tiny().to(dtype), mixed_precision=mixed_precision)
    if save:
        booster.save_checkpoint(root, 2, train(model, optimizer, "llama", range(2)), optimizer)
    else:
        booster.load_checkpoint(root, model, optimizer)
    return booster.precision, optimizer._loss_scale, weights(train(model, optimizer, "llama", range(2, 4)))


def moved_between_machines(folder):
    for dtype in (torch.float16, torch.bfloat16):
        for first, second, expected in (("T4", "A100", "fp16"), ("CPU", "T4", "fp32"), ("CPU", "A100", "fp32")):
            root = folder / f"{dtype} {first} {second}"
            unbroken = run_on(first, "auto", dtype, root, save=True)
            with pytest.warns(UserWarning, match=f"began in {expected} and stays"):
                resumed = run_on(second, "auto", dtype, root, save=False)
            explicit = run_on(second, expected, dtype, root, save=False)
            for run in (resumed, explicit):
                assert run[:2] == unbroken[:2] and run[0] == expected
                assert_identical(run[2], unbroken[2])
    run_on("A100", "auto", torch.bfloat16, folder / "bf16", save=True)
    with pytest.warns(UserWarning, match="can only emulate"):
        assert run_on("T4", "auto", torch.bfloat16, folder / "bf16", save=False)[:2] == ("fp32", None)
    assert run_on("T4", "fp16", torch.bfloat16, folder / "bf16", save=False)[0] == "fp16"


def test_under_auto_a_run_resumes_in_the_precision_that_it_began_in(tmp_path):
    run_ranks(2, moved_between_machines, tmp_path)


def hybrid_under_srun(port):
    rank = process_index()
    os.environ.update(SLURM_PROCID=str(rank), SLURM_NTASKS="4", SLURM_LOCALID="0")
    torch.cuda.device_count = lambda: 1
    launch_from_slurm("localhost", port, verbose=False)
    results = []
    for hosts in ("aabb", "aaaa", "aaab", "abab"):
        socket.gethostname = lambda hosts=hosts: hosts[dist.get_rank()]
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            options = {"sharding_strategy": ShardingStrategy.HYBRID_SHARD}
            _, model, _ = boosted("fsdp", Net(), plugin_options=options)
        results.append((shards.shard_group(model.head.weight).size(), " ".join(str(w.message) for w in caught)))
    return results


def test_hybrid_sharding_counts_the_ranks_of_each_host():
    for results in run_unlaunched(4, hybrid_under_srun, free_port()):
        sizes, notes = zip(*results, strict=True)
        assert sizes == (2, 4, 1, 2)
        assert "HYBRID" not in notes[0] + notes[1] and "[1, 3] ranks" in notes[2] and "consecutive" in notes[3]
