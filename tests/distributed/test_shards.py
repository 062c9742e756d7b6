"""A tensor's local part, under every kind of placement, against torch's own cutting."""

import math

import pytest
import torch
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard, distribute_tensor

from colossal_lite.distributed import shards
from colossal_lite.interface.gradients import global_norm
from tests.ranks import run_ranks

PLACEMENTS = [
    (Replicate(), Replicate()),
    (Replicate(), Shard(0)),
    (Replicate(), Shard(1)),
    (Shard(2), Replicate()),
    (Shard(0), Shard(1)),
    (Shard(1), Shard(1)),
]


def use_every_placement():
    mesh = init_device_mesh("cpu", (2, 2))
    # Uneven, and with empty parts.
    for shape in ((4, 6, 2), (5, 7, 3), (1, 1, 1)):
        values = torch.randn(shape, generator=torch.Generator().manual_seed(0))
        for placements in PLACEMENTS:
            tensor = distribute_tensor(values, mesh, placements)
            assert torch.equal(values[shards.local_region(tensor)], tensor.to_local())
            assert torch.equal(shards.whole(tensor), values)
            assert shards.shard_count(tensor) == 2 ** sum(placement.is_shard() for placement in placements)
            assert torch.equal(shards.follow_parameter(tensor, values.double()).full_tensor(), values.double())
            tensor.grad = tensor.clone()
            for order in (2.0, math.inf):
                torch.testing.assert_close(global_norm([tensor], order), torch.linalg.vector_norm(values, order))
    with pytest.raises((ValueError, RuntimeError), match=r"(?i)partial"):
        shards.whole(DTensor.from_local(values, mesh, [Partial(), Replicate()]))


def test_parts_lie_where_torch_puts_them():
    run_ranks(4, use_every_placement)
