"""DistCoordinator."""

import sys

from colossal_lite.cluster import DistCoordinator
from tests.ranks import run_ranks


def coordinate(folder):
    coordinator, log = DistCoordinator(), folder / "log"
    with open(folder / f"printed{coordinator.rank}", "w") as sys.stdout:
        coordinator.print_on_master("hello")
    sys.stdout = sys.__stdout__
    with coordinator.priority_execution(executor_rank=1):
        assert log.exists() == (coordinator.rank != 1)
        log.touch()
    (folder / f"arrived{coordinator.rank}").touch()
    coordinator.block_all()
    assert len(list(folder.glob("arrived*"))) == 3
    return coordinator.on_master_only()(lambda number: number + 1)(4)


def test_coordinator(tmp_path):
    assert run_ranks(3, coordinate, tmp_path) == [5, None, None]
    assert [(tmp_path / f"printed{rank}").read_text() for rank in range(3)] == ["hello\n", "", ""]
