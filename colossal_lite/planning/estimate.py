"""Replays a traced micro-batch with what a plugin adds to it: shards, gathered units, gradients and their buffers."""

import math
from dataclasses import dataclass
from itertools import groupby

from ..finetune.settings import Settings
from ..optim.moments import block_count
from ..plugins.fsdp.room import has_room_for, is_small, keeps_whole_gradients
from .recorder import Trace, Unit, Weight

# AdamW8bit's default: smaller parameters keep fp32 moments.
_SMALLEST_8BIT = 4096


@dataclass(frozen=True)
class Estimate:
    """Bytes on one rank. Each part is given at its largest; they aren't all largest at once, so `peak` is less."""

    weights: int
    gradients: int
    optimizer: int
    activations: int
    gathered: int
    peak: int
    traffic: int  # sent in one step
    host: int  # of activations that wait in host memory, and of all that cpu_offload keeps there


def estimate(trace: Trace, settings: Settings, ranks: int, micro_batches: int, *, room: int | None = None) -> Estimate:
    """With `room`, the bytes that a rank may use, a model stays gathered as it would after its first step on a GPU."""
    model_bytes, has_adapter = _shard_bytes(trace.weights, 1), not settings.full
    defers_sync = keeps_whole_gradients(has_adapter, _shard_bytes(_trained(trace.weights), 1))
    by_unit = _estimate(trace, settings, ranks, micro_batches, defers_sync or settings.plugin == "ddp", is_whole=False)
    if settings.plugin == "ddp" or settings.cpu_offload or not (has_adapter and defers_sync) or by_unit.host:
        return by_unit
    has_room = room is not None and has_room_for(model_bytes, room - by_unit.peak)
    if has_room or (settings.memory == "fast" and is_small(model_bytes)):
        return _estimate(trace, settings, ranks, micro_batches, defers_sync, is_whole=True)
    return by_unit


def _estimate(
    trace: Trace, settings: Settings, ranks: int, micro_batches: int, defers_sync: bool, is_whole: bool
) -> Estimate:
    sharded = settings.plugin != "ddp"
    shards = ranks if sharded else 1
    everything = trace.weights
    weights = _shard_bytes(everything, shards) + trace.buffer_bytes
    optimizer = sum(moment_bytes(weight, shards, settings.optimizer) for weight in everything if weight.trains)
    gradients = _shard_bytes(_trained(everything), shards)
    if is_whole:
        replay = _Replay(trace, 0, gathered=_gathered_bytes(everything, ranks, settings.cpu_offload))
    else:
        replay = _ShardedReplay(trace, ranks, settings.cpu_offload) if sharded else _Replay(trace, gradients)
    # As in forward_backward. Micro-batches between the second and the last add nothing new.
    for index in range(passes := min(micro_batches, 3)):
        replay.run(is_first=index == 0, syncs=not is_whole and (index == passes - 1 or not defers_sync))

    # A ring sends (ranks - 1) / ranks of the whole for a gather or a scatter, and twice that for an all-reduce.
    if sharded:
        ends = (unit for unit, _ in groupby(stretch.needs for phase in trace.phases for stretch in phase.stretches))
        units = (trace.root, *ends, *(phase.unit for phase in trace.phases))
        gathers = sum(_sent_bytes(unit, ranks) for unit in units)
        gathers = _shard_bytes(everything, ranks) if is_whole else gathers * micro_batches
        traffic = (ranks - 1) * (gathers + gradients * (1 if defers_sync else micro_batches))
    else:
        traffic = 2 * (ranks - 1) * gradients // ranks
    traffic += micro_batches * sum(phase.sent for phase in trace.phases)
    host = sum(phase.offloaded for phase in trace.phases)
    if sharded and settings.cpu_offload:
        host += weights - trace.buffer_bytes + gradients + optimizer
        weights, optimizer = trace.buffer_bytes, 0
    most_gradients, activations, gathered, together = replay.largest
    return Estimate(
        weights, most_gradients, optimizer, activations, gathered, weights + optimizer + together, traffic, host
    )


def _trained(unit: Unit) -> Unit:
    return tuple(weight for weight in unit if weight.trains)


def _shard_elements(weight: Weight, shards: int) -> int:
    """FSDP splits rows, and pads each shard to the size of the first."""
    return -(-weight.shape[0] // shards) * math.prod(weight.shape[1:]) if weight.shape else 1


def _shard_bytes(unit: Unit, shards: int) -> int:
    return sum(_shard_elements(weight, shards) * weight.element_size for weight in unit)


def _sent_bytes(unit: Unit, shards: int) -> int:
    return sum(_shard_elements(weight, shards) * (2 if weight.is_narrowed else weight.element_size) for weight in unit)


def _gathered_bytes(unit: Unit, shards: int, is_offloaded: bool) -> int:
    """One rank copies only what it has to cast or fetch."""
    copied = tuple(weight for weight in unit if shards > 1 or is_offloaded or weight.is_narrowed)
    return _sent_bytes(copied, shards) * shards


def moment_bytes(weight: Weight, shards: int, optimizer: str) -> int:
    elements = _shard_elements(weight, shards)
    if optimizer == "adamw-8bit" and math.prod(weight.shape) >= _SMALLEST_8BIT:
        return 2 * (elements + 4 * block_count(elements))
    return 2 * elements * weight.element_size


class _Replay:
    """DDP. Its buckets hold the reduced gradients for good; those of a micro-batch under no_sync lie beside them.

    Also FSDP where the whole model stays `gathered` through the step.
    """

    def __init__(self, trace: Trace, reduced: int, gathered: int = 0) -> None:
        self.trace, self.reduced, self.gathered = trace, reduced, gathered
        self.unreduced = self.activations = 0
        self.largest = [0, 0, 0, 0]

    def note(self, gradients: int = 0, activations: int = 0, gathered: int = 0) -> None:
        """Of one moment, with these bytes on top of the lasting ones."""
        parts = (self.reduced + self.unreduced + gradients, self.activations + activations, gathered)
        self.largest = list(map(max, self.largest, (*parts, sum(parts))))

    def run(self, is_first: bool, syncs: bool) -> None:
        self.activations = 0
        for stretch in (stretch for phase in self.trace.phases for stretch in phase.stretches):
            self.note(activations=stretch.highest, gathered=self.gathered)
            self.activations += stretch.change
            self.unreduced += stretch.gradient * (is_first - syncs)


class _ShardedReplay(_Replay):
    """FSDP2. The root unit stays gathered from the start of forward to the end of backward."""

    def __init__(self, trace: Trace, ranks: int, is_offloaded: bool) -> None:
        super().__init__(trace, reduced=0)
        self.ranks, self.is_offloaded = ranks, is_offloaded
        self.sent = 0  # A reduce-scatter's input is kept until the next one.
        self.holds_unreduced = False

    def run(self, is_first: bool, syncs: bool) -> None:
        phases, root = self.trace.phases, self._whole(self.trace.root)
        self.activations = self.sent = 0
        received = self._received(self.trace.root)
        end: Unit = ()
        for phase, following in zip(phases, (*phases[1:], phases[-1]), strict=True):
            # In backward the next unit is on its way. In forward a buffer is kept until the next one has arrived.
            if phase.is_backward:
                received = self._received(following.unit)
            elif phase.unit:
                self.note(gathered=root + received + self._received(phase.unit))
                received = self._received(phase.unit)
            gathered = root + self._whole(phase.unit) + received
            for stretch in phase.stretches:
                if stretch.needs and not end:
                    self.note(self.sent, gathered=gathered + self._arriving(stretch.needs))
                elif end and end is self.trace.head and not stretch.needs and syncs:
                    self._reduce(end, is_first, gathered)
                end = stretch.needs
                self.note(self.sent, stretch.highest, gathered + self._whole(end))
                self.activations += stretch.change
                self.unreduced += 0 if self.holds_unreduced else stretch.gradient
            if phase.is_backward and phase.unit and syncs:
                self._reduce(phase.unit, is_first, gathered=root + received)
        for unit in (self.trace.root, self.trace.embedding) if syncs else ():
            self._reduce(unit, is_first, gathered=0)
        self.holds_unreduced = not syncs

    def _reduce(self, unit: Unit, is_first: bool, gathered: int) -> None:
        shard = _shard_bytes(_trained(unit), self.ranks)
        self.sent = shard * self.ranks
        self.note(self.sent, gathered=gathered)
        self.unreduced = max(self.unreduced - _shard_bytes(_trained(unit), 1), 0)
        self.note(self.sent + shard, gathered=gathered)
        self.reduced += shard if (is_first or self.holds_unreduced) and not self.is_offloaded else 0

    def _whole(self, unit: Unit) -> int:
        return _gathered_bytes(unit, self.ranks, self.is_offloaded)

    def _arriving(self, end: Unit) -> int:
        """A lone weight is received in place. A shard from the host is copied to the device first."""
        fetched = _shard_bytes(end, self.ranks) * self.is_offloaded
        return self._whole(end) + max(fetched, self._received(end) * (len(end) > 1))

    def _received(self, unit: Unit) -> int:
        """A unit arrives in one flat buffer, and is copied out of it."""
        return self._whole(unit) if self.ranks > 1 else 0
