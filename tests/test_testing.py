"""The helpers for users' own tests."""

import inspect

import pytest
import torch
import torch.distributed as dist

import colossal_lite
from colossal_lite import testing
from colossal_lite.accelerator import get_accelerator


def spawned(rank, world_size, port, folder):
    colossal_lite.launch(rank=rank, world_size=world_size, host="localhost", port=port, verbose=False)
    total = torch.tensor(rank + 1, device=get_accelerator().get_current_device())
    dist.all_reduce(total)
    (folder / str(rank)).write_text(str(total.item()))


def test_spawn(tmp_path):
    testing.spawn(spawned, 2, folder=tmp_path)
    assert [(tmp_path / rank).read_text() for rank in "01"] == ["3", "3"]


def test_parameterize_stacks_and_hides_its_argument():
    @testing.parameterize("a", iter([1, 2]))
    @testing.parameterize("b", "xy")
    def record(seen, a, b):
        seen.append(f"{a}{b}")

    record(seen := [])
    assert seen == ["1x", "1y", "2x", "2y"]
    assert list(inspect.signature(record).parameters) == ["seen"]


def test_only_a_taken_port_is_tried_again():
    @testing.rerun_if_address_is_in_use()
    def fail_with(messages):
        if messages:
            raise OSError(messages.pop())
        return "done"

    assert fail_with(["Address already in use"] * 2) == "done"
    with pytest.raises(OSError, match="Disk full"):
        fail_with(["Disk full"])
    with pytest.raises(OSError, match="in use"):
        fail_with(["Address already in use"] * 100)
