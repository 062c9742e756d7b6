import platform
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import torch

from colossal_lite.finetune import host_memory
from tests.models import global_batch, loss_of, tiny
from tests.ranks import run_unlaunched

pytestmark = pytest.mark.skipif(platform.libc_ver()[0] != "glibc", reason="measures glibc's heap")


def private_megabytes():
    return int(Path("/proc/self/status").read_text().split("RssAnon:")[1].split()[0]) / 1000


def growth_over_many_shapes(bounded):
    if bounded:
        settings = SimpleNamespace(batch_size=2, micro_tokens=2048)
        job = SimpleNamespace(settings=settings, train=SimpleNamespace(lengths=np.array([30, 50]), pairs=False))
        host_memory.bound_kernel_caches(job, ranks=2)
    rows, weight = torch.ones(2, 1100, 64, dtype=torch.bfloat16)
    counts = np.random.default_rng(0).permutation(range(100, 1100))
    # Filling the bounded cache is a cost paid once, and its size depends on the CPU.
    for count in counts[:200]:
        rows[:count] @ weight[:500].T
    before = private_megabytes()
    for count in counts[200:]:
        rows[:count] @ weight[:500].T
    return private_megabytes() - before


def test_new_shapes_stop_costing_memory():
    (unbounded,), (bounded,) = (run_unlaunched(1, growth_over_many_shapes, bounded) for bounded in (False, True))
    if unbounded < 50:
        pytest.skip("this CPU's bf16 products keep no kernels")
    assert bounded < unbounded / 4


def megabytes_returned():
    # Each kept tensor pins the heap above a freed one.
    kept = [torch.ones(10_000) for _ in range(2000)][::2]
    before = private_megabytes()
    host_memory.return_freed_memory()
    return before - private_megabytes(), len(kept)


def test_the_heap_is_trimmed_every_few_blocks_in_both_passes(monkeypatch):
    model, trims = tiny(num_hidden_layers=6), []
    monkeypatch.setattr(host_memory, "return_freed_memory", lambda: trims.append(torch.is_grad_enabled()))
    host_memory.keep_heap_trimmed(model)
    loss_of(model, global_batch("llama", 0)).backward()
    assert trims == [True] * 4 + [False] * 2


def test_gaps_in_the_heap_go_back_to_the_system():
    ((returned, gaps),) = run_unlaunched(1, megabytes_returned)
    assert returned > 0.5 * gaps * 0.04
