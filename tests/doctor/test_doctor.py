"""`colossal-lite doctor`, as users start it, with and without planted faults."""

import json
import os
import re
import subprocess
import sys

import pytest

from colossal_lite.comm import rings
from colossal_lite.doctor import checks, worker
from colossal_lite.kernels import rms_norm
from colossal_lite.testing import free_port
from colossal_lite.transforms import order
from tests.ranks import run_ranks

# Python runs this file first in every process, the workers too.
FAULTS = """
import os, sys
if "--multiprocessing-fork" in sys.argv:
    import bitsandbytes.functional as bnb
    import colossal_lite.doctor.training as training

    int8 = bnb.int8_vectorwise_quant
    bnb.int8_vectorwise_quant = lambda values: (int8(values)[0] // 2 * 2, *int8(values)[1:])
    adam = training.AdamW8bit
    training.AdamW8bit = lambda *a, **k: os.kill(os.getpid(), 9) if os.environ["RANK"] == "1" else adam(*a, **k)
    fp8 = training.FP8Config
    training.FP8Config = lambda **k: 1 / 0 if os.environ["RANK"] == "1" else fp8(**k)
"""


def by_name(output):
    results = json.loads(output)["checks"]
    assert [list(result) for result in results] == [["name", "status", "detail"]] * len(checks.CHECKS)
    return {result["name"]: result for result in results}


def test_a_sound_pair_of_hosts_is_clean_under_torchrun(tmp_path):
    port = free_port()
    hosts = [
        subprocess.Popen(
            [
                *(sys.executable, "-m", "torch.distributed.run", "--nnodes=2", f"--node-rank={node}"),
                *("--master-addr=127.0.0.1", f"--master-port={port}", "-m", "colossal_lite", "doctor", "--json"),
            ],
            env=os.environ | {"GLOO_SOCKET_IFNAME": "lo", "TMPDIR": str(tmp_path)},
            stdout=subprocess.PIPE,
            text=True,
        )
        for node in range(2)
    ]
    try:
        first, second = (host.communicate(timeout=300)[0] for host in hosts)
    finally:
        for host in hosts:
            host.terminate()
    results = by_name(first)
    assert [host.returncode for host in hosts] == [0, 0] and second == "", first
    assert "gloo, 2 rank(s) on 2 host(s)" in results["backend"]["detail"]
    off = [result for result in results.values() if result["status"] != "ok"]
    assert all(result["name"].startswith("fast path") and result["detail"].startswith("Off. ") for result in off)
    always_on = ("LoRA", "loss", "rotary", "gated MLP", "packing", "attention")
    assert {results[f"fast path: {name}"]["status"] for name in always_on} == {"ok"}
    assert not list(tmp_path.glob("colossal-lite-*"))


def test_a_wrong_kernel_a_crash_and_an_error_on_one_rank_each_fail_their_check_alone(tmp_path):
    (tmp_path / "sitecustomize.py").write_text(FAULTS)
    path = os.pathsep.join([str(tmp_path), *filter(None, [os.environ.get("PYTHONPATH")])])
    command = [sys.executable, "-m", "colossal_lite", "doctor", "--nproc", "2", "--json"]
    run = subprocess.run(command, env=os.environ | {"PYTHONPATH": path}, capture_output=True, text=True, timeout=400)
    failed = {name: result["detail"] for name, result in by_name(run.stdout).items() if result["status"] == "failed"}
    assert run.returncode == 1 and list(failed) == ["8-bit layers", "FP8 communication", "8-bit Adam"], failed
    assert "Likely fix: Install a bitsandbytes" in failed["8-bit layers"]
    assert failed["FP8 communication"].startswith("On rank 1: ZeroDivisionError")
    assert failed["8-bit Adam"].startswith("On rank 1: The process was killed by signal 9")


def outcomes(*names):
    return {check.name: worker.outcome_of(check) for check in checks.CHECKS if check.name in names}


def with_summed_gradients_and_no_packing():
    reduce = rings.reduce_scatter
    rings.reduce_scatter = lambda output_tensor, **options: (reduce(output_tensor, **options), output_tensor.mul_(2))[0]
    order.TRANSFORMS[:] = [transform for transform in order.TRANSFORMS if transform.name != "packed_attention"]
    return outcomes("DDP", "FSDP", "FSDP-QLoRA", "fast path: packing")


def test_a_sum_in_place_of_a_mean_and_a_missing_fast_path_are_seen():
    results = run_ranks(2, with_summed_gradients_and_no_packing)[0]
    assert [kind for kind, _ in results.values()] == ["ok", "wrong", "wrong", "skipped"], results


@pytest.mark.parametrize("gpu", ["fake", pytest.param("nccl", marks=pytest.mark.gpu)])
def test_the_checks_pass_on_a_gpu(gpu):
    names = [check.name for check in checks.CHECKS]
    # The fake device would be as slow as the CPU at a GPU's sizes.
    results = run_ranks(1, outcomes, *(names if gpu == "nccl" else names[2:-2]), gpu=gpu, timeout=400)[0]
    assert {name: outcome for name, outcome in results.items() if outcome[0] not in ("ok", "skipped")} == {}
    assert {results[f"fast path: {name}"][0] for name in ("loss", "norms", "packing", "attention")} == {"ok"}
    assert results["FSDP-QLoRA"][0] == "ok"
    assert re.search("matched their plain versions here: .*RMS norm", results["fast path: GPU kernels"][1])


def with_a_wrong_norm_kernel():
    rms_norm.KERNEL.fused = lambda inputs, weight, _: inputs * weight
    return outcomes("fast path: GPU kernels")["fast path: GPU kernels"]


def test_a_kernel_that_fails_its_check_and_those_that_are_missing_are_named():
    status, detail = run_ranks(1, with_a_wrong_norm_kernel, gpu="fake")[0]
    assert status == "skipped" and re.search(
        r"RMS norm failed: .* off by .*\[gpu\]' adds: .*rotary.*here: .*flash", detail
    )
