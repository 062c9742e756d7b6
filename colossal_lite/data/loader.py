"""Which samples make a step. That never depends on the rank count."""

import operator
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np


class StepLoader:
    """Gives every rank the same list of `batch_size` samples for each step. Each `for` over it is the next epoch.

    As `save_checkpoint`'s `dataloader` it keeps its place, in samples, so that holds for any ranks and batch size.
    """

    def __init__(
        self, samples: Sequence[Any], batch_size: int, *, shuffle: bool = False, seed: int = 0, drop_last: bool = False
    ) -> None:
        if not all(hasattr(samples, name) for name in ("__len__", "__getitem__")) or isinstance(samples, str | dict):
            raise TypeError(f"StepLoader takes a sequence, such as load_samples() gives, got {type(samples).__name__}.")
        if operator.index(batch_size) < 1:
            raise ValueError(f"batch_size must be a whole number above 0, got {batch_size!r}.")
        if not 0 <= operator.index(seed) < 2**32:
            raise ValueError(f"seed must be a whole number from 0 to 2**32 - 1, the same on all ranks, got {seed!r}.")
        self._samples, self._batch_size, self._drop_last = samples, int(batch_size), drop_last
        self._order = {"size": len(samples), "shuffle": bool(shuffle), "seed": int(seed)}
        if not len(self):
            fix = "Lower batch_size, or leave out drop_last." if len(samples) else "Give it some."
            raise ValueError(f"StepLoader got {len(samples)} samples, which make no step. {fix}")
        self.epoch, self._taken, self._has_begun = 0, 0, False

    def __len__(self) -> int:
        whole, rest = divmod(len(self._samples), self._batch_size)
        return whole + (rest > 0 and not self._drop_last)

    def __iter__(self) -> Iterator[list[Any]]:
        if self._has_begun:
            self.set_epoch(self.epoch + 1)
        self._has_begun, epoch, order = True, self.epoch, np.arange(len(self._samples))
        if self._order["shuffle"]:
            # RandomState's stream is frozen, so a run resumes in the same order after an upgrade of numpy.
            np.random.RandomState([self._order["seed"], epoch]).shuffle(order)
        for start in range(self._taken, len(order) - (self._batch_size - 1) * self._drop_last, self._batch_size):
            indices = order[start : start + self._batch_size].tolist()
            self._taken = start + len(indices)
            yield [self._samples[index] for index in indices]
        self.set_epoch(epoch + 1)

    def set_epoch(self, epoch: int) -> None:
        """The next `for` is this epoch. One that was resumed goes on from its place."""
        if self._has_begun or epoch != self.epoch:
            self.epoch, self._taken, self._has_begun = epoch, 0, False

    def state_dict(self) -> dict[str, Any]:
        return {"epoch": self.epoch, "samples": self._taken, "steps_of": self._order}

    def check_state_dict(self, state: dict[str, Any]) -> None:
        if state.get("steps_of") != self._order:
            raise ValueError(
                f"The saved loader had {state.get('steps_of', 'another class')}, but this one has {self._order}, so "
                "its place means nothing here. Use the same data, or load without the dataloader."
            )

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.check_state_dict(state)
        self.epoch, self._taken, self._has_begun = state["epoch"], state["samples"], False
