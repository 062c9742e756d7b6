"""Replays a traced micro-batch on each stage of a pipeline."""

from dataclasses import replace
from typing import Any

from ..errors import CutRefusedError
from ..finetune.settings import Settings
from ..plugins.pipeline.cut import Cut, balanced_counts, training_bytes
from ..plugins.pipeline.trial import choose_cut
from .estimate import Estimate, moment_bytes
from .recorder import Phase, Trace, Unit


def cut_for(model: Any, trace: Trace, stages: int) -> Cut:
    """The one that the plugin will make. `model` is on the meta device, with no adapter."""

    def size_of(path: str) -> int:
        return sum(training_bytes(weight.nbytes, weight.trains) for weight in trace.weights_at(path))

    # A trial takes seconds, so one cut in two speaks for all.
    proven = choose_cut(model, 2, lambda _: 1)
    if len(trace.phases) != 2 * len(proven.parts.blocks) + 3:
        raise CutRefusedError("its blocks share weights, which plan can't follow")
    return replace(proven, block_counts=balanced_counts(proven.parts, stages, size_of))


def estimate_pipeline(trace: Trace, settings: Settings, cut: Cut, copies: int, micro_batches: int) -> Estimate:
    """Of the stage with the highest peak, but with the most traffic and host memory that any has."""
    stages = estimate_stages(trace, settings, cut, copies, micro_batches)
    fullest = max(stages, key=lambda stage: stage.peak)
    return replace(fullest, traffic=max(stage.traffic for stage in stages), host=max(stage.host for stage in stages))


def estimate_stages(trace: Trace, settings: Settings, cut: Cut, copies: int, micro_batches: int) -> list[Estimate]:
    count, depth = len(cut.block_counts), len(cut.parts.blocks)
    start, forward, loss = trace.phases[0], trace.phases[1 : depth + 1], trace.phases[depth + 1]
    backward, end = trace.phases[-2 : depth + 1 : -1], trace.phases[-1]
    estimates, first = [], 0
    for stage, blocks in enumerate(cut.block_counts):
        own, is_last = slice(first, first := first + blocks), stage == count - 1
        received = forward[own.start - 1].handed_on if stage else 0
        sent = 0 if is_last else forward[own.stop - 1].handed_on
        held = _held_by(stage, trace, cut)
        weights = sum(weight.nbytes for weight, _ in held) + trace.buffer_bytes
        trained = [(weight, holders * copies) for weight, holders in held if weight.trains]
        optimizer = sum(moment_bytes(weight, 1, settings.optimizer) for weight, _ in trained)
        gradients = sum(weight.nbytes for weight, _ in trained)
        forwards, backwards = [start, *forward[own]], [*reversed(backward[own]), *[end] * (stage == 0)]
        in_flight = min(count - stage, micro_batches)
        activations, together = _replay(
            forwards, [loss] * is_last + backwards, sent, in_flight, micro_batches, gradients
        )
        # A ring all-reduce sends 2 x (ranks - 1) / ranks of the whole.
        summed = sum(2 * (ranks - 1) * weight.nbytes // ranks for weight, ranks in trained)
        traffic, host = micro_batches * (received + sent) + summed, in_flight * sum(p.offloaded for p in forwards)
        estimates.append(
            Estimate(weights, gradients, optimizer, activations, 0, weights + optimizer + together, traffic, host)
        )
    return estimates


def _held_by(stage: int, trace: Trace, cut: Cut) -> list[tuple[Any, int]]:
    """Its weights, each with the number of stages that hold it."""
    count, parts = len(cut.block_counts), cut.parts
    ends = [(cut.stage_of[path], trace.weights_at(path)) for path in (*parts.embeddings, parts.head)]
    held = [
        (w, 1) for path in (*parts.blocks, *parts.idle) if cut.stage_of[path] == stage for w in trace.weights_at(path)
    ]
    outside: Unit = (*trace.root, *trace.embedding, *trace.head)
    for weight in outside:
        holders = {at for at, unit in ends if any(weight is other for other in unit)} or range(count)
        held += [(weight, len(holders))] * (stage in holders)
    return held


def _replay(
    forward: list[Phase], backward: list[Phase], sent: int, in_flight: int, micro_batches: int, gradients: int
) -> tuple[int, int]:
    """The most bytes of activations, and of those with the gradients. `sent` bytes come back as a gradient."""
    kept = sum(stretch.change for phase in forward for stretch in phase.stretches)
    levels = []
    # The first backward makes the gradients. By the second there may be one micro-batch fewer.
    for turn in range(min(micro_batches, 2)):
        level, made = (min(in_flight, micro_batches - turn) - 1) * kept, turn * gradients
        for phase in (*forward, *backward):
            level += sent * (phase is backward[0])
            for stretch in phase.stretches:
                levels.append((level + stretch.highest, level + stretch.highest + made))
                level, made = level + stretch.change, min(made + stretch.gradient, gradients)
    activations, together = map(max, zip(*levels, strict=True))
    return activations, together
