"""Messages between neighbouring stages: any structure of tensors, whose shapes go ahead on the host."""

from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from ..._compat import tree_leaves, tree_map_only
from ...accelerator import get_accelerator
from ...distributed.peers import Peers

NOTHING = object()


@dataclass(frozen=True)
class _Outline:
    shape: torch.Size
    dtype: torch.dtype
    requires_grad: bool


def tensors_in(message: Any) -> list[Tensor]:
    return [leaf for leaf in tree_leaves(message) if isinstance(leaf, Tensor)]


class Link:
    """`line` has one rank of each stage. All of them make it at once."""

    def __init__(self, line: Peers) -> None:
        self._stage, self._count, self._device = line.rank, line.size, get_accelerator().get_current_device()
        self._host_group = line.side_group
        # gloo sends only from host memory.
        is_direct = line.size > 1 and self._device.type != "cpu" and dist.get_backend(line.group) != "gloo"
        self._group, self._via = (line.group, self._device) if is_direct else (line.side_group, torch.device("cpu"))
        if is_direct:
            # NCCL needs all of a group's ranks for its first call.
            dist.all_reduce(torch.zeros(1, device=self._device), group=self._group)

    def swap(self, side: int, message: Any = NOTHING, receives: bool = True) -> Any:
        """With the stage before (-1) or after (1). Beyond the ends, nothing goes and an empty list comes.

        A tensor arrives as a leaf, which requires a gradient if the sender's did.
        """
        if not 0 <= (other := self._stage + side) < self._count:
            return []
        try:
            return self._swap(other, message, receives)
        except Exception as error:
            error.leaves_others_waiting = True  # type: ignore[attr-defined]
            raise

    def _swap(self, other: int, message: Any, receives: bool) -> Any:
        header: list[Any] = [None]
        # These block, so one of the two listens first.
        for sends in (other > self._stage, other < self._stage):
            if sends and message is not NOTHING:
                outline = tree_map_only(Tensor, lambda t: _Outline(t.shape, t.dtype, t.requires_grad), message)
                dist.send_object_list([outline], group=self._host_group, group_dst=other, device=torch.device("cpu"))
            elif receives and not sends:
                dist.recv_object_list(header, group=self._host_group, group_src=other, device=torch.device("cpu"))
        outlines = [leaf for leaf in tree_leaves(header) if isinstance(leaf, _Outline)]
        rooms = [torch.empty(outline.shape, dtype=outline.dtype, device=self._via) for outline in outlines]
        sent = [tensor.detach().to(self._via).contiguous() for tensor in tensors_in(message)]
        transfers = [(dist.irecv, room) for room in rooms] + [(dist.isend, tensor) for tensor in sent]
        operations = [
            dist.P2POp(operation, tensor.view(-1).view(torch.uint8), group=self._group, group_peer=other)
            for operation, tensor in transfers
            if tensor.numel()
        ]
        # As one batch: under NCCL, two sends that face each other would wait for ever.
        for work in dist.batch_isend_irecv(operations) if operations else ():
            work.wait()
        arrived = (room.to(self._device) for room in rooms)
        return tree_map_only(_Outline, lambda outline: next(arrived).requires_grad_(outline.requires_grad), header[0])
