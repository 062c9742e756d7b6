"""Ranks agree, or fail together."""

import subprocess
import sys

import pytest
import torch.distributed as dist

from colossal_lite.distributed import peers as peers_module
from colossal_lite.distributed.peers import Peers
from tests.ranks import run_ranks


def agree_and_fail(folder):
    peers, rank = Peers.world(), dist.get_rank()
    assert peers.gather_number(rank * 2) == [0, 2, 4] and peers.any([rank == 1, False]) == [True, False]
    with pytest.raises(KeyError, match="planted") as failure, peers.failing_together():
        if rank == 2:
            raise KeyError("planted")
    assert getattr(failure.value, "__notes__", []) == ["This happened on rank 2."] * (rank != 2)
    assert peers.on_rank_zero(divmod, 7, 2) == ((3, 1) if rank == 0 else None)
    with pytest.raises(ZeroDivisionError):
        peers.on_rank_zero(divmod, 7, 0)

    assert peers.make_shared_folder(folder / "shared", "new-").is_dir()
    peers_module._VISIBILITY_WAIT_S = 0.1
    with pytest.raises(OSError, match=r"Rank 1 doesn't see.*all hosts share"):
        peers.make_shared_folder(folder / ("elsewhere" if rank == 1 else "apart"), "new-")


def test_an_error_on_one_rank_is_raised_on_all_and_the_group_goes_on(tmp_path):
    run_ranks(3, agree_and_fail, tmp_path)
    assert [len(list((tmp_path / name).iterdir())) for name in ("shared", "apart")] == [1, 0]


def gathered_under_keys():
    peers = Peers.world()
    return [peers.gather_once(key, (key, turn, peers.rank)) for turn, key in enumerate("aba")]


def test_a_message_with_a_known_key_doesnt_travel_again():
    first, second = [("a", 0, 0), ("a", 0, 1)], [("b", 1, 0), ("b", 1, 1)]
    assert run_ranks(2, gathered_under_keys) == [[first, second, first]] * 2


# As may happen on a busy host, gloo's worker still waits for the GIL, to free a tensor, when the script ends.
ENDS_ON_A_COLLECTIVE = """
import ctypes, os, sys, torch, torch.distributed as dist, colossal_lite
colossal_lite.launch_from_torch()
group, core = dist.group.WORLD, min(os.sched_getaffinity(0))
for thread in map(int, os.listdir("/proc/self/task")):
    os.sched_setaffinity(thread, {core})
    if thread != os.getpid():
        os.sched_setscheduler(thread, os.SCHED_IDLE, os.sched_param(0))
sleep_with_the_gil = ctypes.PyDLL(None).usleep
sys.setswitchinterval(10)
for _ in range(20):
    dist.all_reduce(torch.ones(1), group=group, async_op=True)
sleep_with_the_gil(200_000)
"""


@pytest.mark.skipif(sys.platform != "linux", reason="needs Linux's scheduling classes")
def test_a_script_that_ends_on_a_collective_isnt_aborted_at_exit():
    result = subprocess.run([sys.executable, "-c", ENDS_ON_A_COLLECTIVE], capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
