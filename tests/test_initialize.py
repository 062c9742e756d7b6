"""The launchers."""

import ipaddress
import os
import random
import sys
import warnings
from pathlib import Path

import numpy as np
import pytest
import torch
import torch.distributed as dist
from torch import nn

import colossal_lite
from colossal_lite import Booster, testing
from colossal_lite.cluster import DistCoordinator
from colossal_lite.plugins import FSDPQLoRAPlugin, TorchDDPPlugin, TorchFSDPPlugin
from tests.ranks import process_index, run_unlaunched


def listening_addresses():
    links = {os.path.realpath(descriptor).rpartition("/")[2] for descriptor in Path("/proc/self/fd").iterdir()}
    rows = [line.split() for table in Path("/proc/self/net").glob("tcp*") for line in table.read_text().splitlines()]
    found = [row[1].partition(":")[0] for row in rows if row[3] == "0A" and f"socket:[{row[9]}]" in links]
    words = [np.frombuffer(bytes.fromhex(address), ">u4").astype("=u4") for address in found]
    return [ipaddress.ip_address(address.tobytes()) for address in words]


def join(launcher, port):
    rank = process_index()
    for name in ("GLOO_SOCKET_IFNAME", "LOCAL_RANK"):
        os.environ.pop(name, None)
    if launcher == "slurm":
        os.environ.update(SLURM_PROCID=str(rank), SLURM_NTASKS="2", SLURM_LOCALID=str(1 - rank))
        colossal_lite.launch_from_slurm("localhost", port, seed=7)
    elif launcher == "openmpi":
        names = ("OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE", "OMPI_COMM_WORLD_LOCAL_RANK")
        os.environ.update(zip(names, map(str, (rank, 2, 1 - rank)), strict=True))
        colossal_lite.launch_from_openmpi("127.0.0.1", port, seed=7)
    else:
        colossal_lite.launch(rank, 2, "localhost", port, "nccl", 1 - rank, 7)
    coordinator, total = DistCoordinator(), torch.tensor(rank + 1)
    dist.all_reduce(total)
    assert (coordinator.rank, coordinator.world_size, coordinator.local_rank) == (rank, 2, 1 - rank)
    assert (coordinator.is_master(), coordinator.is_node_master()) == (rank == 0, rank == 1)
    assert (total, dist.get_backend()) == (3, "gloo")
    assert (torch.initial_seed(), random.random()) == (7, random.Random(7).random())
    assert np.random.rand() == np.random.RandomState(7).rand()
    # Boosting makes a second group, which listens too.
    Booster(plugin=TorchFSDPPlugin()).boost(nn.Linear(2, 2))
    if sys.platform == "linux":
        assert {address.is_loopback for address in listening_addresses()} == {True}


@pytest.mark.parametrize("launcher", ["launch", "slurm", "openmpi"])
def test_launchers_join_seed_and_listen_on_loopback_only(launcher):
    run_unlaunched(2, join, launcher, testing.free_port())


def launch_under_plain_python():
    for needs_a_group in (DistCoordinator, TorchDDPPlugin, TorchFSDPPlugin, FSDPQLoRAPlugin):
        with pytest.raises(RuntimeError, match="launch_from_torch"):
            needs_a_group()
    with pytest.raises(RuntimeError, match=r"SLURM_PROCID.*srun"):
        colossal_lite.launch_from_slurm("localhost", 1)
    with pytest.raises(RuntimeError, match=r"OMPI_COMM_WORLD_RANK.*mpirun"):
        colossal_lite.launch_from_openmpi("localhost", 1)
    with pytest.raises(ValueError, match="rank 2 of 2"):
        colossal_lite.launch(2, 2, "localhost", 1)

    with warnings.catch_warnings(action="error"):
        colossal_lite.launch_from_torch()
    assert (dist.get_rank(), dist.get_world_size(), DistCoordinator().local_rank) == (0, 1, 0)
    assert all(address.is_loopback for address in (listening_addresses() if sys.platform == "linux" else ()))
    with pytest.raises(RuntimeError, match="Launch once"):
        colossal_lite.launch_from_torch()
    DistCoordinator().destroy()

    os.environ["SLURM_STEP_NUM_TASKS"] = "4"
    with pytest.warns(UserWarning, match="launch_from_slurm"):
        colossal_lite.launch_from_torch()


def test_plain_python_gives_a_group_of_one():
    run_unlaunched(1, launch_under_plain_python)
