"""Presents scattered stretches of tensors as one run of fp32 blocks, without copying more than a piece at a time."""

from bisect import bisect_left, bisect_right
from collections.abc import Sequence
from itertools import accumulate

import torch
from torch import Tensor

from .._compat import foreach_copy_
from .codec import Codec


class Row:
    """Flat `segments` laid end to end, then zeros for ever. Each starts a block, so no two share a scale."""

    def __init__(self, segments: Sequence[Tensor], codec: Codec) -> None:
        self._segments = [segment for segment in segments if segment.numel()]
        *self._starts, self.size = accumulate((codec.padded(part.numel()) for part in self._segments), initial=0)

    def parts(self, piece: range) -> list[tuple[Tensor, slice]]:
        """What `piece` holds of each segment, and where in the piece."""
        parts = []
        for index in range(max(bisect_right(self._starts, piece.start) - 1, 0), bisect_left(self._starts, piece.stop)):
            segment, origin = self._segments[index], self._starts[index]
            start, stop = max(origin, piece.start), min(origin + segment.numel(), piece.stop)
            if start < stop:
                part = segment if stop - start == segment.numel() else segment[start - origin : stop - origin]
                parts.append((part, slice(start - piece.start, stop - piece.start)))
        return parts


def read_rows(rows: Sequence[Row], piece: range, room: Tensor, *, filled: bool = True, copy: bool = False) -> Tensor:
    """For the values of `piece`, row by row: a lone row's own memory if that is possible and allowed, else `room`."""
    parts = [(part, at, place) for at, row in enumerate(rows) for part, place in row.parts(piece)]
    is_covered = sum(part.numel() for part, _, _ in parts) == room.numel()
    if not copy and len(parts) == 1 and is_covered and parts[0][0].dtype == torch.float32:
        return parts[0][0][None]
    if filled:
        room = room if is_covered else room.zero_()
        copy_all([room[at, place] for _, at, place in parts], [part for part, _, _ in parts])
    return room


def write_rows(rows: Sequence[Row], piece: range, values: Tensor) -> None:
    """Costs nothing for a row's own memory."""
    parts = [(part, at, place) for at, row in enumerate(rows) for part, place in row.parts(piece)]
    parts = [(part, at, place) for part, at, place in parts if part.data_ptr() != values.data_ptr()]
    copy_all([part for part, _, _ in parts], [values[at, place] for _, at, place in parts])


def copy_all(targets: Sequence[Tensor], sources: Sequence[Tensor]) -> None:
    if targets:
        foreach_copy_(list(targets), list(sources))


def deal(tensors: Sequence[Tensor], ranks: int, codec: Codec, turns: Sequence[int] | None = None) -> list[Row]:
    """Shares out the blocks of each flat tensor among `ranks` owners, starting with rank `turns[i] % ranks`.

    Who owns a value depends on its own tensor alone, so the result is the same however DDP fills its buckets.
    """
    owned: list[list[Tensor]] = [[] for _ in range(ranks)]
    for tensor, turn in zip(tensors, turns or [0] * len(tensors), strict=True):
        if tensor.numel():
            for index, share in enumerate(tensor.split(codec.padded(-(-tensor.numel() // ranks)))):
                owned[(turn + index) % ranks].append(share)
    return [Row(segments, codec) for segments in owned]
