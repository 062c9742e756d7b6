"""The mesh's groups, on four real ranks."""

import pytest
import torch
import torch.distributed as dist
from torch.distributed.tensor import Replicate, Shard, distribute_tensor

from colossal_lite.distributed.mesh import DATA_PARALLEL, Mesh
from colossal_lite.distributed.peers import Peers, timeout_of
from tests.ranks import run_ranks


def members(mesh, *names):
    """As a collective on the group finds them."""
    group = mesh.group(*names)
    found = [None] * group.size()
    dist.all_gather_object(found, dist.get_rank(), group)
    assert (mesh.size(*names), found[mesh.rank(*names)]) == (len(found), dist.get_rank())
    assert timeout_of(group).total_seconds() == 60 and mesh.group(*names) is group
    return found


def use_meshes():
    rank, everyone = dist.get_rank(), [0, 1, 2, 3]
    neighbours, across = [rank & 2, rank | 1], [rank & 1, rank | 2]
    assert members(Mesh(), "replicate") == everyone and Mesh().group("replicate") is dist.group.WORLD
    hybrid, long, staged = Mesh(shard=2), Mesh(shard=2, context=2), Mesh(stage=2, shard=2)
    assert (members(hybrid, "shard"), members(hybrid, "replicate")) == (neighbours, across)
    assert (members(hybrid, *DATA_PARALLEL), members(hybrid, "stage")) == (everyone, [rank])
    assert (members(long, "context"), members(long, *DATA_PARALLEL)) == (neighbours, across)
    assert members(long, "shard", "context") == everyone
    assert (members(staged, "stage"), members(staged, *DATA_PARALLEL)) == (across, neighbours)

    own = Mesh.from_groups(shard=hybrid.group("replicate"), replicate=hybrid.group("shard"))
    assert (members(own, "shard"), members(own, *DATA_PARALLEL)) == (across, everyone)
    for mesh, part in ((hybrid, rank % 2), (own, rank // 2)):
        spread = distribute_tensor(torch.arange(2), mesh.device_mesh("replicate", "shard"), [Replicate(), Shard(0)])
        assert spread.to_local().tolist() == [part]
    assert staged.device_mesh("shard").mesh.tolist() == neighbours

    pair = Mesh(hybrid.group("shard"), shard=2)
    assert members(pair, "shard") == neighbours and pair.peers.gather(rank) == neighbours
    with pytest.raises(ValueError, match="process_group="):
        Mesh(hybrid.group("shard")).group("shard")
    assert Peers.world().size == 4


def test_each_dimension_has_its_ranks():
    run_ranks(4, use_meshes)
