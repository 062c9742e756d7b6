import os
import subprocess
import sys
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel as DDP

from colossal_lite.comm.ddp import attach_to_ddp
from colossal_lite.quantization import FP8Config
from colossal_lite.quantization.fp8 import fp8_compress_ddp_grad_comm_hook_async, fp8_compress_ddp_grad_comm_hook_sync
from tests.comm.models import (
    Net,
    batch,
    check_rounded_mean,
    check_same_on_all_ranks,
    gradients,
    joined,
    reference_gradients,
)
from tests.ranks import relative_error, run_ranks
from tools.hosts import can_make_hosts, two_hosts

WAYS = (
    lambda ddp: ddp.register_comm_hook(None, fp8_compress_ddp_grad_comm_hook_async),
    lambda ddp: ddp.register_comm_hook(ddp.process_group, fp8_compress_ddp_grad_comm_hook_sync),
    lambda ddp: attach_to_ddp(ddp, FP8Config()),
)


def backward(ddp, *inputs):
    ddp.zero_grad()
    ddp(*inputs).backward()
    return gradients(ddp)


def means():
    for register in WAYS:
        for options in ({}, {"gradient_as_bucket_view": True, "static_graph": True}, {"find_unused_parameters": True}):
            ddp = DDP(Net(), bucket_cap_mb=0.05, **options)
            register(ddp)
            # The buckets are rebuilt on the way, which must not change one bit.
            first, *_, last = [backward(ddp, batch()) for _ in range(3)]
            assert torch.equal(joined(first), joined(last))
            check_rounded_mean(last, reference_gradients())
            check_same_on_all_ranks(joined(last))


@pytest.mark.parametrize("ranks", [2, 3])
def test_gradients_are_the_mean(ranks):
    run_ranks(ranks, means)


class Given(nn.Module):
    """Its gradients are its inputs."""

    def __init__(self, *sizes):
        super().__init__()
        self.weights = nn.ParameterList(torch.zeros(size) for size in sizes)

    def forward(self, *wanted):
        return sum((weight * gradient).sum() for weight, gradient in zip(self.weights, wanted, strict=True))


def noise(rank, size):
    return torch.randn(size, generator=torch.Generator().manual_seed(rank + size))


def far_apart():
    scales = {300: 1e2, 100: 1e-6, 200: 1e2, 7: 0}
    for register in WAYS:
        ddp = DDP(Given(*scales))
        register(ddp)
        actual = backward(ddp, *(noise(dist.get_rank(), size) * scale for size, scale in scales.items()))
        check_rounded_mean(actual, [(noise(0, size) + noise(1, size)) * scale / 2 for size, scale in scales.items()])
        check_same_on_all_ranks(joined(actual))


def test_large_and_small_parameters_in_one_bucket():
    run_ranks(2, far_apart)


def overlap():
    ddp = DDP(Net(), bucket_cap_mb=0.05)
    ddp.register_comm_hook(None, fp8_compress_ddp_grad_comm_hook_async)
    for _ in range(2):
        backward(ddp, batch())
    ddp.zero_grad()
    inputs = batch().requires_grad_()
    loss = ddp(inputs)
    # Rank 1 starts backward only when rank 0 is at the end of its own, which a hook that waits would never reach.
    if dist.get_rank() == 0:
        inputs.register_hook(lambda _: dist.barrier())
    else:
        dist.barrier()
    loss.backward()
    check_rounded_mean(gradients(ddp), reference_gradients())


def test_backward_goes_on_while_buckets_travel():
    run_ranks(2, overlap, timeout=60)


def absent_peer():
    group = dist.new_group(timeout=timedelta(seconds=2))
    ddp = DDP(Net(), process_group=group)
    attach_to_ddp(ddp, FP8Config())
    if dist.get_rank() == 0:
        with pytest.raises(RuntimeError, match="Timed out"):
            backward(ddp, batch())
    dist.barrier()


def test_a_failure_in_the_background_is_raised_by_backward():
    run_ranks(2, absent_peer, timeout=60)


def sparse():
    for register in WAYS:
        ddp = DDP(nn.Embedding(4, 3, sparse=True))
        register(ddp)
        ddp(torch.tensor([dist.get_rank()])).sum().backward()
        assert ddp.module.weight.grad.to_dense()[:, 0].tolist() == [0.5, 0.5, 0, 0]


def test_sparse_gradients_travel_exactly():
    run_ranks(2, sparse)


def options():
    ddp = DDP(Net())
    with pytest.warns(UserWarning, match="compresses nothing"):
        state = attach_to_ddp(ddp, FP8Config(gradients=False))
    expected = reference_gradients()
    assert relative_error(joined(backward(ddp, batch())), joined(expected)) < 1e-5
    assert (state.bytes_sent, state.bytes_saved) == (joined(expected).nbytes, 0)

    ddp = DDP(Net())
    state = attach_to_ddp(ddp, FP8Config(format="e5m2", block_size=33))
    assert 0.045 < relative_error(joined(backward(ddp, batch())), joined(expected)) < 0.08
    assert state.bytes_sent + state.bytes_saved == joined(expected).nbytes
    assert state.bytes_sent / joined(expected).nbytes == pytest.approx(37 / 33 / 4, rel=0.02)
    assert state.state_dict() == {}


def test_options_and_byte_counts():
    run_ranks(2, options)


def feedback():
    wanted, mean = noise(dist.get_rank(), 2000), sum(noise(rank, 2000) for rank in range(3)) / 3

    def start():
        ddp = DDP(Given(2000, 2000), bucket_cap_mb=0.001)
        return ddp, attach_to_ddp(ddp, FP8Config(error_feedback=True))

    def step(ddp, state, scale=1, skipped=False):
        result = joined(backward(ddp, wanted * scale, -wanted * scale))
        state.finish_step(skipped)
        return result

    unbroken = start()
    steps = [step(*unbroken) for _ in range(20)]
    assert relative_error(steps[0][:2000], mean) > 0.02
    assert relative_error(sum(steps) / 20, torch.cat([mean, -mean])) < 0.003

    ddp, state = start()
    step(ddp, state)
    assert not step(ddp, state, float("inf") if dist.get_rank() == 1 else 5, skipped=True).isfinite().any()
    state.rescale(0.5)
    assert torch.equal(step(ddp, state, 0.5), steps[1] / 2)
    state.rescale(2)
    saved = state.state_dict()
    assert saved.keys() == {"weights.0", "weights.1"}

    ddp, state = start()
    state.load_state_dict(saved)
    assert torch.equal(joined(step(ddp, state) for _ in range(3)), joined(steps[2:5]))
    state.load_state_dict({})
    assert torch.equal(step(ddp, state), steps[0])
    step(ddp, state, float("nan"))
    assert step(ddp, state).isfinite().all()
    with pytest.raises(ValueError, match=r"weights\.0.*same model"):
        state.load_state_dict({"weights.0": torch.zeros(3)})


def test_error_feedback_cancels_rounding_across_rebuilds_skips_and_restarts():
    run_ranks(3, feedback)


ON_EACH_HOST = """
import os, pathlib, torch, torch.distributed as dist
from colossal_lite.comm.ddp import attach_to_ddp
from colossal_lite.quantization import FP8Config

dist.init_process_group("gloo")
counter = pathlib.Path("/sys/class/net", os.environ["GLOO_SOCKET_IFNAME"], "statistics/tx_bytes")
for fp8 in (False, True):
    ddp = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(2000, 1000))
    state = attach_to_ddp(ddp, FP8Config()) if fp8 else None
    dist.barrier()
    before = int(counter.read_text())
    ddp(torch.randn(2, 2000)).sum().backward()
    dist.barrier()
    print(int(counter.read_text()) - before)
print(state.bytes_sent, flush=True)
dist.destroy_process_group()
"""


def test_the_kernel_counts_a_quarter_of_the_bytes():
    if not can_make_hosts():
        pytest.skip("needs root and iproute2, to make network namespaces")
    with two_hosts() as hosts:
        job = {"MASTER_ADDR": hosts[0].address, "MASTER_PORT": "29500", "WORLD_SIZE": "2", "PYTHONPATH": os.getcwd()}
        workers = [
            host.start([sys.executable, "-c", ON_EACH_HOST], {**job, "RANK": str(rank)}, stdout=subprocess.PIPE)
            for rank, host in enumerate(hosts)
        ]
        for worker in workers:
            fp32, fp8, reported = map(int, worker.communicate(timeout=180)[0].split())
            assert fp8 <= 0.27 * fp32
            assert reported == pytest.approx(fp8, rel=0.03)
