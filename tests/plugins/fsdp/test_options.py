"""FSDP1's options, translated."""

import os
import socket
import warnings

import torch
import torch.distributed as dist
from torch.distributed.fsdp import ShardingStrategy

from colossal_lite import launch_from_slurm
from colossal_lite.distributed import shards
from colossal_lite.testing import free_port
from tests.models import Net, boosted
from tests.ranks import process_index, run_unlaunched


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
        results.append((shards.shard_count(model.head.weight), " ".join(str(w.message) for w in caught)))
    return results


def test_hybrid_sharding_counts_the_ranks_of_each_host():
    for results in run_unlaunched(4, hybrid_under_srun, free_port()):
        sizes, notes = zip(*results, strict=True)
        assert sizes == (2, 4, 1, 2)
        assert "HYBRID" not in notes[0] + notes[1] and "[1, 3] ranks" in notes[2] and "consecutive" in notes[3]
