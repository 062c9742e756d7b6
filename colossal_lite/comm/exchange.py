"""The three collectives on flat tensors.

Sums are made in fp32 by the owner, whose own term is never rounded. Whatever is gathered is decoded from the same
message on every rank, its sender included, so all hold the same bits.
"""

from collections.abc import Generator, Sequence
from dataclasses import dataclass
from itertools import chain
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .codec import Codec
from .lane import Handle, Lane, Rounds
from .rows import Row, copy_all, deal, read_rows, write_rows


class Span(NamedTuple):
    """A range of bytes to be rounded, and the dtype of the floats in it. What lies between spans travels exactly."""

    start: int
    stop: int
    dtype: torch.dtype


@dataclass
class Exchange:
    """One collective on `group`, cut into pieces.

    Its flat inputs hold tensors of `sizes`, which never share a scale. Each of those may have a residual, which carries
    rounding errors to the next collective.
    """

    group: Any
    codec: Codec
    async_op: bool = False
    sizes: Sequence[int] = ()
    residuals: Sequence[Tensor] = ()

    def all_reduce(self, flat: Tensor, weight: float, turns: Sequence[int] | None = None) -> Handle:
        """Makes `flat` `weight` times its sum over ranks. `turns` are `deal`'s."""
        ranks = self.group.size()
        owed = deal(self.residuals, ranks, self.codec, turns) if self.residuals else []
        lane, sent = self._begin(flat.device, deal(self._split(flat), ranks, self.codec, turns), owed)
        if ranks == 1:
            return lane.run([], [flat], 0, self.async_op, lambda: flat.mul_(weight))

        def rounds(piece: range) -> Rounds:
            total, messages = yield from self._sum_at_owners(piece)
            self._encode(total, [lane.rank], piece, messages[lane.rank, None])
            yield from self._share(piece, messages, weight)

        return lane.run(map(rounds, self._pieces), [flat], 2 * sent, self.async_op)

    def reduce_scatter(self, output: Tensor, inputs: Sequence[Tensor], weight: float) -> Handle:
        """Makes `output` on rank r `weight` times the sum of all `inputs[r]`. A residual has a row for each rank."""
        target, *rows = (Row(self._split(flat), self.codec) for flat in (output, *inputs))
        owed = [Row(parts, self.codec) for parts in zip(*self.residuals, strict=True)]
        lane, sent = self._begin(output.device, rows, owed)

        def rounds(piece: range) -> Rounds:
            total, _ = yield from self._sum_at_owners(piece)
            write_rows([target], piece, total if weight == 1 else total.mul_(weight))

        return lane.run(map(rounds, self._pieces), [output, *inputs], sent, self.async_op)

    def all_gather(self, outputs: Sequence[Tensor], source: Tensor, spans: Sequence[Sequence[Span]] = ()) -> Handle:
        """Fills the flat `outputs[r]` from rank r's `source`, which `spans[r]` describes. By default all is rounded."""
        spans = spans or [[Span(0, output.nbytes, output.dtype)] for output in outputs]
        own = _Spans(source, spans[self.group.rank()], self.codec)
        targets = [_Spans(output, layout, self.codec) for output, layout in zip(outputs, spans, strict=True)]
        lane, sent = self._begin(source.device, [target.rounded for target in targets], [])
        if lane.ranks == 1:
            return lane.run([], [outputs[0], source], 0, self.async_op, lambda: outputs[0].copy_(source))
        exact_size = max(sum(target.exact_sizes) for target in targets)

        def exact_rounds() -> Rounds:
            copy_all(own.aligned, own.misaligned)
            if exact_size:
                messages = lane.messages("exact", exact_size)
                copy_all(own.split_exact(messages[lane.rank]), own.exact)
                yield lane.all_gather(messages)
                arrived = map(_Spans.split_exact, targets, messages)
                copy_all([part for target in targets for part in target.exact], list(chain(*arrived)))

        def rounds(piece: range) -> Rounds:
            messages = self._messages("incoming", piece)
            values = read_rows([own.rounded], piece, self._room("values", 1, piece))
            self._encode(values, [lane.rank], piece, messages[lane.rank, None])
            yield from self._share(piece, messages, 1)

        def finish() -> None:
            copy_all([part for t in targets for part in t.misaligned], [part for t in targets for part in t.aligned])

        used = [*outputs, source, *(copy for part in (own, *targets) for copy in part.aligned)]
        pieces = [exact_rounds(), *map(rounds, self._pieces)]
        return lane.run(pieces, used, sent + len(lane.peers) * exact_size, self.async_op, finish)

    def _split(self, flat: Tensor) -> Sequence[Tensor]:
        return flat.split(list(self.sizes)) if self.sizes else [flat]

    def _begin(self, device: torch.device, rows: Sequence[Row], owed: Sequence[Row]) -> tuple[Lane, int]:
        """Rank r owns `rows[r]`. Also returns the bytes that this rank sends in a round."""
        self._lane, self._rows, self._owed = Lane.of(self.group, device), rows, owed
        size, step = max(row.size for row in rows), self.codec.padded(self._lane.piece_size)
        self._pieces = [range(start, min(start + step, size)) for start in range(0, size, step)]
        return self._lane, len(self._lane.peers) * sum(self.codec.message_size(len(piece)) for piece in self._pieces)

    def _room(self, name: str, rows: int, piece: range) -> Tensor:
        return self._lane.scratch.take(name, rows * len(piece), torch.float32, self._lane.device).view(rows, -1)

    def _messages(self, name: str, piece: range) -> Tensor:
        # A piece takes over the room of the one that began `depth` pieces earlier, which has ended.
        slot = piece.start // len(self._pieces[0]) % self._lane.depth
        return self._lane.messages((name, slot), self.codec.message_size(len(piece)))

    def _sum_at_owners(self, piece: range) -> Generator[list[Any], None, tuple[Tensor, Tensor]]:
        """Returns the sum of this rank's row, and room for messages."""
        lane = self._lane
        outgoing, incoming = self._messages("outgoing", piece), self._messages("incoming", piece)
        batches = lane.batches(len(lane.peers))
        for batch in batches:
            rows = [self._rows[peer] for peer in lane.peers[batch]]
            values = read_rows(rows, piece, self._room("values", len(rows), piece))
            self._encode(values, lane.peers[batch], piece, outgoing[batch])
        yield lane.all_to_all(incoming[:-1], outgoing[:-1])
        total = read_rows(
            [self._rows[lane.rank]],
            piece,
            self._room("values" if lane.row_by_row else "total", 1, piece),
            copy=True,
        )
        for terms in (incoming[batch] for batch in batches):
            if lane.row_by_row:
                self.codec.decode(terms, total, lane.scratch, add=True)
            else:
                self.codec.decode(terms, values := self._room("values", len(terms), piece), lane.scratch)
                total.add_(values.sum(0))
        return total, incoming

    def _encode(self, values: Tensor, owners: Sequence[int], piece: range, messages: Tensor) -> None:
        if owed := [self._owed[owner] for owner in owners if self._owed]:
            values = read_rows(owed, piece, self._room("owed", len(owed), piece), copy=True).add_(values)
        self.codec.encode(values, messages, self._lane.scratch)
        if owed:
            self.codec.decode(messages, values, self._lane.scratch, weight=-1, add=True)
            # One overflow must not spoil every later step.
            write_rows(owed, piece, values.nan_to_num_(0, 0, 0))

    def _share(self, piece: range, messages: Tensor, weight: float) -> Rounds:
        yield self._lane.all_gather(messages)
        for batch in self._lane.batches(len(messages)):
            rows = self._rows[batch]
            values = read_rows(rows, piece, self._room("values", len(rows), piece), filled=False)
            self.codec.decode(messages[batch], values, self._lane.scratch, weight=weight)
            write_rows(rows, piece, values)


class _Spans:
    """A flat tensor's bytes, sorted into those that are rounded and those that are not."""

    def __init__(self, flat: Tensor, spans: Sequence[Span], codec: Codec) -> None:
        raw, spans = flat.view(torch.uint8) if len(flat) else flat, [span for span in spans if span.start < span.stop]
        gaps = zip([0, *(span.stop for span in spans)], [*(span.start for span in spans), len(raw)], strict=True)
        self.exact = [raw[start:stop] for start, stop in gaps if start < stop]
        self.exact_sizes = [part.numel() for part in self.exact]
        # FSDP packs mixed dtypes without padding, and a float that starts at an odd byte cannot be viewed in place.
        self.misaligned: list[Tensor] = []
        self.aligned: list[Tensor] = []
        rounded = []
        for start, stop, dtype in spans:
            if int((part := raw[start:stop]).storage_offset()) % dtype.itemsize:
                self.misaligned.append(part)
                self.aligned.append(part := torch.empty_like(part))
            rounded.append(part.view(dtype))
        self.rounded = Row(rounded, codec)

    def split_exact(self, message: Tensor) -> Sequence[Tensor]:
        return message[: sum(self.exact_sizes)].split(self.exact_sizes)
