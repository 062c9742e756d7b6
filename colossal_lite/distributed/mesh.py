"""The ranks as a grid with named dimensions. Every group that splits a job comes from here."""

from typing import Any, Self
from weakref import WeakKeyDictionary

import numpy as np
import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh

from ..accelerator import get_accelerator
from .peers import Peers, timeout_of

# The last varies fastest, so the ranks that send each other the most are neighbours on a host.
DIMENSIONS = ("stage", "replicate", "shard", "context")
# Along these, ranks train on different samples.
DATA_PARALLEL = ("replicate", "shard")
# A group's threads and sockets last as long as the process, so plugins that split the ranks alike share them.
_subgroups: WeakKeyDictionary[Any, dict[str, dist.ProcessGroup]] = WeakKeyDictionary()


class Mesh:
    """The ranks of `group`, by default all. Those that the other dimensions leave over are replicas.

    Methods take the names of dimensions, in the order of `DIMENSIONS`, and treat several as one.
    """

    def __init__(self, group: Any = None, *, shard: int = 1, context: int = 1, stage: int = 1) -> None:
        self.whole_group: Any = group or dist.group.WORLD
        self.peers = Peers(self.whole_group)
        self._grid = np.reshape(dist.get_process_group_ranks(self.whole_group), (stage, -1, shard, context))
        self._groups: dict[tuple[str, ...], Any] = {}

    @classmethod
    def from_groups(cls, shard: dist.ProcessGroup, replicate: dist.ProcessGroup) -> Self:
        mesh = cls(shard=shard.size())
        mesh._grid = np.reshape(Peers(replicate).gather(dist.get_process_group_ranks(shard)), mesh._grid.shape)
        mesh._groups = {("shard",): shard, ("replicate",): replicate}
        return mesh

    def size(self, *names: str) -> int:
        return self._own_block(names).size

    def rank(self, *names: str) -> int:
        own = self._own_block(names).flatten().tolist()
        return [rank for rank in dist.get_process_group_ranks(self.whole_group) if rank in own].index(dist.get_rank())

    def group(self, *names: str) -> Any:
        """This rank and those that differ from it along `names` alone. Every rank must make the first call."""
        if names not in self._groups and self.size(*names) < self._grid.size:
            if self.whole_group is not dist.group.WORLD:
                raise ValueError(
                    "For hybrid sharding on your own groups, pass process_group=(shard_group, replicate_group)."
                )
            self._groups[names] = _own_group([block.flatten().tolist() for block in self._blocks(names)])
        return self._groups.get(names, self.whole_group)

    def group_of_stages(self, stages: tuple[int, ...]) -> dist.ProcessGroup:
        """All the ranks of these stages. Every rank must make the first call."""
        inside = self._grid[list(stages)].flatten().tolist()
        # The others get one too: torch names some groups by how many a rank has.
        return _own_group([part for part in (inside, np.setdiff1d(self._grid, inside).tolist()) if part])

    def device_mesh(self, *names: str) -> DeviceMesh:
        groups, ranks = [self.group(name) for name in names], self._own_block(names)
        return DeviceMesh.from_group(groups, get_accelerator().name, ranks, mesh_dim_names=names)

    def _blocks(self, names: tuple[str, ...]) -> np.ndarray:
        axes = [DIMENSIONS.index(name) for name in names]
        return np.moveaxis(self._grid, axes, range(-len(axes), 0)).reshape(-1, *np.take(self._grid.shape, axes))

    def _own_block(self, names: tuple[str, ...]) -> np.ndarray:
        return next(block for block in self._blocks(names) if dist.get_rank() in block)


def host_group() -> dist.ProcessGroup:
    """The ranks of this rank's host. Every rank must call this."""
    hosts = Peers.world().hosts()
    return _own_group([[rank for rank, other in enumerate(hosts) if other == host] for host in dict.fromkeys(hosts)])


def _own_group(partition: list[list[int]]) -> dist.ProcessGroup:
    made, key = _subgroups.setdefault(dist.group.WORLD, {}), repr(partition)
    if key not in made:
        # New groups would start with torch's default, not with the timeout given to launch().
        made[key] = dist.new_subgroups_by_enumeration(partition, timeout_of(dist.group.WORLD))[0]
    return made[key]
