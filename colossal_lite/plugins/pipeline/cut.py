"""Which stage holds which of a decoder's modules."""

import functools
import itertools
import sys
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from torch import Tensor, nn

from ...errors import CutRefusedError


class Parts(NamedTuple):
    """Paths in the decoder. Whatever lies outside them, such as the last norm, is small and on every stage."""

    embeddings: tuple[str, ...]
    blocks: tuple[str, ...]  # in the order in which they run
    head: str
    idle: tuple[str, ...]  # blocks that text doesn't pass, such as a vision tower's
    products: tuple[int, ...]  # of each block, and of the head


class Load(NamedTuple):
    size: float
    work: float


@dataclass(frozen=True)
class Cut:
    parts: Parts
    block_counts: tuple[int, ...]
    # Whether a block's further outputs travel too. Most are attention weights, which nothing reads.
    sends_all: bool = False

    @functools.cached_property
    def stage_of(self) -> dict[str, int]:
        stages = (stage for stage, count in enumerate(self.block_counts) for _ in range(count))
        first = dict.fromkeys((*self.parts.embeddings, *self.parts.idle), 0)
        return first | dict(zip(self.parts.blocks, stages, strict=True)) | {self.parts.head: len(self.block_counts) - 1}

    def holders(self, model: nn.Module, decoder: nn.Module) -> dict[str, tuple[int, ...]]:
        """For each parameter of `model`, which is `decoder` or holds it, the stages that need it."""
        placed = {decoder.get_submodule(path): stage for path, stage in self.stage_of.items()}
        everywhere = range(len(self.block_counts))
        found: dict[Tensor, set[int]] = defaultdict(set)

        def visit(module: nn.Module, stages: Sequence[int]) -> None:
            stages = [placed[module]] if module in placed else stages
            for parameter in module.parameters(recurse=False):
                # A checkpoint knows a rank's part by its rows, and a scalar has none.
                found[parameter].update(stages if parameter.ndim else everywhere)
            for child in module.children():
                visit(child, stages)

        visit(model, everywhere)
        return {name: tuple(sorted(found[parameter])) for name, parameter in model.named_parameters()}


def balanced_counts(parts: Parts, stages: int, size_of: Callable[[str], int]) -> tuple[int, ...]:
    if len(parts.blocks) < stages:
        raise CutRefusedError(f"it has {len(parts.blocks)} blocks for {stages} stages; ask for fewer stages")
    *blocks, head = map(Load, map(size_of, (*parts.blocks, parts.head)), parts.products)
    return balance(Load(sum(map(size_of, (*parts.embeddings, *parts.idle))), 0), blocks, head, stages)


def training_bytes(stored_bytes: int, trains: bool) -> int:
    """A trained weight comes with its gradient and Adam's two moments."""
    return stored_bytes * (4 if trains else 1)


def products(module: nn.Module, config: Any) -> int:
    """How many of its weights a token is multiplied with. Of a stack of experts it meets only a few."""
    chosen = getattr(config, "num_experts_per_tok", None)
    chosen = chosen if isinstance(chosen, int) else sys.maxsize
    shapes = (parameter.shape for parameter in module.parameters() if parameter.ndim > 1)
    return sum(shape[1:].numel() * (min(shape[0], chosen) if len(shape) == 3 else shape[0]) for shape in shapes)


def balance(first: Load, blocks: Sequence[Load], last: Load, stages: int) -> tuple[int, ...]:
    """How many blocks each stage gets, so that the largest share that any has, of the bytes or the work, is least."""
    sizes, works = ([0.0, *itertools.accumulate(values)] for values in zip(*blocks, strict=True))
    for sums, before, after in zip((sizes, works), first, last, strict=True):
        sums[1:] = [value + before for value in sums[1:]]
        sums[-1] += after

    def shares(start: int, stop: int) -> list[float]:
        return [(sums[stop] - sums[start]) / (sums[-1] or 1) for sums in (sizes, works)]

    # For so many blocks on the stages so far: all their shares, the largest first, and their counts.
    best: dict[int, tuple[list[float], tuple[int, ...]]] = {0: ([], ())}
    for stage in range(stages):
        best = {
            stop: min(
                (sorted(so_far + shares(start, stop), reverse=True), (*counts, stop - start))
                for start, (so_far, counts) in best.items()
                if start < stop
            )
            for stop in range(stage + 1, len(blocks) + 1)
        }
    return best[len(blocks)][1]
