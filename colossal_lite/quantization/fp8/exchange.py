"""The three collectives on flat tensors.

Sums are made in fp32 by the owner, whose own term is never rounded. Whatever is gathered is decoded from the same
message on every rank, its sender included, so all hold the same bits.
"""

from collections.abc import Iterator, Sequence
from itertools import chain
from typing import NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

from .codec import Codec
from .lane import Handle, Lane, Rounds
from .rows import Row, copy_all, deal


class Span(NamedTuple):
    """A range of bytes, and the dtype of the floats in it. Without a dtype it travels exactly."""

    start: int
    stop: int
    dtype: torch.dtype | None


def all_reduce(
    flat: Tensor,
    group: dist.ProcessGroup,
    codec: Codec,
    weight: float,
    *,
    sizes: Sequence[int] | None = None,
    turns: Sequence[int] | None = None,
    residuals: Sequence[Tensor] | None = None,
    async_op: bool = False,
) -> Handle:
    """Makes `flat` `weight` times its sum over ranks. It holds tensors of `sizes`, each with its own residual."""
    lane, ranks = Lane.of(group, flat.device), group.size()
    if ranks == 1:
        return lane.run([], [flat], 0, async_op, lambda: flat.mul_(weight))
    rows = deal(flat.split(list(sizes)) if sizes else [flat], ranks, codec, turns)
    exchange = Exchange(lane, codec, rows, deal(residuals, ranks, codec, turns) if residuals else None)
    return lane.run(exchange.all_reduce(weight), [flat], 2 * exchange.bytes_a_round, async_op)


def reduce_scatter(
    output: Tensor,
    inputs: Sequence[Tensor],
    group: dist.ProcessGroup,
    codec: Codec,
    weight: float,
    *,
    sizes: Sequence[int] | None = None,
    residuals: Sequence[Tensor] | None = None,
    async_op: bool = False,
) -> Handle:
    """Makes `output` on rank r `weight` times the sum of every rank's flat `inputs[r]`.

    Each input holds tensors of `sizes`. The residual of one of those has a row for each rank.
    """

    def row(flat: Tensor) -> Row:
        return Row(flat.split(list(sizes)) if sizes else [flat], codec)

    lane = Lane.of(group, output.device)
    owed = [Row([part[rank] for part in residuals], codec) for rank in range(lane.ranks)] if residuals else None
    exchange = Exchange(lane, codec, [row(flat) for flat in inputs], owed)
    return lane.run(exchange.reduce_scatter(row(output), weight), [output, *inputs], exchange.bytes_a_round, async_op)


def all_gather(
    outputs: Sequence[Tensor],
    source: Tensor,
    group: dist.ProcessGroup,
    codec: Codec,
    *,
    spans: Sequence[Sequence[Span]] | None = None,
    async_op: bool = False,
) -> Handle:
    """Fills the flat `outputs[r]` from rank r's `source`, which `spans[r]` describes. By default all is rounded."""
    lane = Lane.of(group, source.device)
    if lane.ranks == 1:
        return lane.run([], [outputs[0], source], 0, async_op, lambda: outputs[0].copy_(source))
    spans = spans or [[Span(0, output.nbytes, output.dtype)] for output in outputs]
    own = _Spans(source, spans[lane.rank], codec)
    targets = [_Spans(output, layout, codec) for output, layout in zip(outputs, spans, strict=True)]
    exchange = Exchange(lane, codec, [target.rounded for target in targets])
    exact_size = max(sum(target.exact_sizes) for target in targets)

    def gather_exact() -> Rounds:
        with lane.messages(exact_size) as messages:
            copy_all(own.split_exact(messages[lane.rank]), own.exact)
            yield lane.all_gather(messages)
            for target, message in zip(targets, messages, strict=True):
                copy_all(target.exact, target.split_exact(message))

    def pieces() -> Iterator[Rounds]:
        copy_all(own.stand_ins, own.misaligned)
        if exact_size:
            yield gather_exact()
        yield from exchange.all_gather(own.rounded)

    def finish() -> None:
        for target in targets:
            copy_all(target.misaligned, target.stand_ins)

    used = [*outputs, source, *chain.from_iterable(part.stand_ins for part in (own, *targets))]
    return lane.run(pieces(), used, exchange.bytes_a_round + len(lane.peers) * exact_size, async_op, finish)


class _Spans:
    """A flat tensor's bytes, sorted into those that are rounded and those that are not."""

    def __init__(self, flat: Tensor, spans: Sequence[Span], codec: Codec) -> None:
        self.exact: list[Tensor] = []
        # FSDP packs mixed dtypes without padding, and a float that starts at an odd byte cannot be viewed in place.
        self.misaligned: list[Tensor] = []
        self.stand_ins: list[Tensor] = []
        rounded = []
        for start, stop, dtype in spans:
            if start == stop:
                continue
            part = flat.view(torch.uint8)[start:stop]
            if dtype is None:
                self.exact.append(part)
            elif int(part.storage_offset()) % dtype.itemsize:
                self.misaligned.append(part)
                self.stand_ins.append(torch.empty_like(part))
                rounded.append(self.stand_ins[-1].view(dtype))
            else:
                rounded.append(part.view(dtype))
        self.rounded = Row(rounded, codec)
        self.exact_sizes = [part.numel() for part in self.exact]

    def split_exact(self, message: Tensor) -> Sequence[Tensor]:
        return message[: sum(self.exact_sizes)].split(self.exact_sizes)


class Exchange:
    """One collective, cut into pieces. Rank r owns `rows[r]`. `residuals` carry rounding errors to the next one."""

    def __init__(self, lane: Lane, codec: Codec, rows: Sequence[Row], residuals: Sequence[Row] | None = None) -> None:
        self.lane, self.codec, self.rows, self.residuals = lane, codec, rows, residuals
        size, step = max(row.size for row in rows), codec.padded(self.lane.piece_size)
        self.pieces = [range(start, min(start + step, size)) for start in range(0, size, step)]
        self.bytes_a_round = len(self.lane.peers) * sum(codec.message_size(len(piece)) for piece in self.pieces)

    def reduce_scatter(self, output: Row, weight: float) -> Iterator[Rounds]:
        return (self._reduce_scatter(piece, output, weight) for piece in self.pieces)

    def all_reduce(self, weight: float) -> Iterator[Rounds]:
        return (self._all_reduce(piece, weight) for piece in self.pieces)

    def all_gather(self, source: Row) -> Iterator[Rounds]:
        return (self._all_gather(piece, source) for piece in self.pieces)

    def _reduce_scatter(self, piece: range, output: Row, weight: float) -> Rounds:
        size = self.codec.message_size(len(piece))
        with self.lane.messages(size) as outgoing, self.lane.messages(size) as incoming:
            yield self._scatter(piece, incoming, outgoing)
            total = self._sum(piece, incoming)
            output.write(piece, total if weight == 1 else total.mul_(weight))

    def _all_reduce(self, piece: range, weight: float) -> Rounds:
        size = self.codec.message_size(len(piece))
        with self.lane.messages(size) as outgoing, self.lane.messages(size) as incoming:
            yield self._scatter(piece, incoming, outgoing)
            self._encode(self._sum(piece, incoming), self.lane.rank, piece, incoming)
            yield self.lane.all_gather(incoming)
            self._decode_all(piece, incoming, weight)

    def _all_gather(self, piece: range, source: Row) -> Rounds:
        scratch = self.lane.scratch
        with self.lane.messages(self.codec.message_size(len(piece))) as messages:
            self.codec.encode(source.read(piece, scratch, "values"), messages[self.lane.rank], scratch)
            yield self.lane.all_gather(messages)
            self._decode_all(piece, messages, 1)

    def _scatter(self, piece: range, incoming: Tensor, outgoing: Tensor) -> list:
        for peer in self.lane.peers:
            self._encode(self.rows[peer].read(piece, self.lane.scratch, "values"), peer, piece, outgoing)
        return self.lane.all_to_all(incoming, outgoing)

    def _sum(self, piece: range, incoming: Tensor) -> Tensor:
        total = self.rows[self.lane.rank].read(piece, self.lane.scratch, "values", copy=True)
        for peer in self.lane.peers:
            self.codec.decode(incoming[peer], total, self.lane.scratch, add=True)
        return total

    def _encode(self, values: Tensor, owner: int, piece: range, messages: Tensor) -> None:
        scratch = self.lane.scratch
        if self.residuals is None:
            self.codec.encode(values, messages[owner], scratch)
            return
        owed = self.residuals[owner].read(piece, scratch, "residual", copy=True).add_(values)
        self.codec.encode(owed, messages[owner], scratch)
        self.codec.decode(messages[owner], owed, scratch, weight=-1, add=True)
        # One overflow must not spoil every later step.
        self.residuals[owner].write(piece, owed.nan_to_num_(0, 0, 0))

    def _decode_all(self, piece: range, messages: Tensor, weight: float) -> None:
        for owner, row in enumerate(self.rows):
            with row.writing(piece, self.lane.scratch) as values:
                self.codec.decode(messages[owner], values, self.lane.scratch, weight=weight)
