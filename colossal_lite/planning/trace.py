"""The trace of a micro-batch: recorded as it is, or, for a recurrent model, extended from two short rows."""

import math
from contextlib import suppress
from dataclasses import replace
from typing import Any

import numpy as np

from ..data.samples import IGNORED
from ..finetune.settings import Settings
from ..kernels.cross_entropy import Logits
from ..steps.dealing import pack
from .recorder import LongLoopError, Phase, Stretch, Trace, record, record_stripe
from .skeleton import build_skeleton

_SHORTEST = 8


def trace_micro_batch(config: Any, settings: Settings, lengths: list[int], device: str) -> Trace:
    """A packed row of samples with these `lengths`, in which every token has a label."""
    skeleton, tokens = build_skeleton(config, settings, device), sum(lengths)
    if settings.context_size > 1:
        return record_stripe(skeleton, lengths, settings.context_size)
    with suppress(LongLoopError):
        return record(skeleton, _row(lengths), most_turns=_SHORTEST)
    # The loss holds only a chunk's logits, so the short rows get labels in that proportion.
    chunk = Logits(config.get_text_config().vocab_size, tuned_for=device).chunk
    # Powers of two are whole numbers of a recurrent layer's own chunks.
    length = 1 << (tokens - 1).bit_length()
    while True:
        length //= 2
        labels = math.ceil(length / 2 * min(chunk / tokens, 1))
        with suppress(LongLoopError):
            longer = record(skeleton, _row([length], 2 * labels), 4 if length > _SHORTEST else math.inf)
            return _extended(record(skeleton, _row([length // 2], labels)), longer, 2 * tokens / length - 1)


def _row(lengths: list[int], labels: float = math.inf) -> dict[str, Any]:
    samples = [(np.ones(n, dtype=np.int64), np.where(np.arange(n) <= labels, 1, IGNORED)) for n in lengths]
    return pack(samples)


def _extended(shorter: Trace, longer: Trace, steps: float) -> Trace:
    """Along the line through the two, where `longer` lies one step from `shorter`."""

    def along(first: int, second: int) -> int:
        return round(first + steps * (second - first))

    def stretch(first: Stretch, second: Stretch) -> Stretch:
        levels = {kind: along(first.levels.get(kind, level), level) for kind, level in second.levels.items()}
        return replace(second, levels=levels, change=along(first.change, second.change))

    def phase(first: Phase, second: Phase) -> Phase:
        stretches = list(map(stretch, first.stretches, second.stretches))
        offloaded, handed_on = along(first.offloaded, second.offloaded), along(first.handed_on, second.handed_on)
        return replace(second, stretches=stretches, offloaded=offloaded, handed_on=handed_on)

    return replace(longer, phases=list(map(phase, shorter.phases, longer.phases)))
