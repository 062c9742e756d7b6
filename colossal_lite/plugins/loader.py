"""A DataLoader that keeps its own epoch and place."""

import inspect
import warnings
from collections.abc import Iterator
from itertools import islice
from typing import Any

import torch
from torch.utils.data import DataLoader, Dataset, DistributedSampler, IterableDataset


class _EachSampleOnce(DistributedSampler):
    def __init__(self, dataset: Any, **kwargs: Any) -> None:
        super().__init__(dataset, **kwargs)
        self.total_size = len(dataset)
        self.num_samples = len(range(self.rank, self.total_size, self.num_replicas))


class _Resumable:
    """Mixed into the sampler's class."""

    epoch = 0
    skipped = 0
    epoch_is_fresh = True

    def set_epoch(self, epoch: int) -> None:
        if hasattr(super(), "set_epoch"):
            super().set_epoch(epoch)  # type: ignore[misc]
        self.epoch, self.epoch_is_fresh = epoch, True

    def __iter__(self) -> Iterator[int]:
        return islice(super().__iter__(), self.skipped, None)  # type: ignore[misc]


def make_sampler(dataset: Dataset, sampler_class: type | None, evaluation: bool, **options: Any) -> Any:
    if isinstance(dataset, IterableDataset):
        raise TypeError("prepare_dataloader() needs a dataset with indices. Split a stream by rank yourself.")
    base = sampler_class or (_EachSampleOnce if evaluation else DistributedSampler)
    accepted = inspect.signature(base).parameters
    if not any(parameter.kind is parameter.VAR_KEYWORD for parameter in accepted.values()):
        options = {name: options[name] for name in options if name in accepted or name not in ("seed", "drop_last")}
    return type(base.__name__, (_Resumable, base), {})(dataset, **options)


class ResumableLoader(DataLoader):
    """Its place counts samples over all ranks, so it holds for any rank count. `split` has the sampler's options."""

    sampler: Any

    def __init__(self, dataset: Any, sampler: Any, split: dict[str, Any], after_epoch: Any, /, **options: Any) -> None:
        # Without a generator of its own, starting an epoch would draw from the one that dropout uses.
        self._worker_seeds = None if options.get("generator") else options.setdefault("generator", torch.Generator())
        super().__init__(dataset, sampler=sampler, **options)
        self._rank, self._world_size, self._seed = split["rank"], split["num_replicas"], split["seed"]
        self._shuffle, self._after_uneven_epoch = split["shuffle"], after_epoch
        self._place = (0, 0)  # epoch, and samples handed out in it
        self._resuming = False
        self._took_one_resumed_batch = False

    def state_dict(self) -> dict[str, Any]:
        epoch, samples = self._place
        restarts = self.sampler.epoch_is_fresh and not (self._resuming and self.sampler.epoch == epoch)
        return {"epoch": self.sampler.epoch, "samples": 0 if restarts else samples, "order": self._order()}

    def check_state_dict(self, state: dict[str, Any]) -> None:
        if state.get("order") != self._order():
            raise ValueError(
                f"The saved loader had {state.get('order', 'another class')}, but this one has {self._order()}, so "
                "its place means nothing here. Use the same data, or load without the dataloader."
            )

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.check_state_dict(state)
        self.sampler.set_epoch(state["epoch"])
        self._place, self._resuming = (state["epoch"], state["samples"]), True
        self._took_one_resumed_batch = False

    def __iter__(self) -> Iterator[Any]:  # type: ignore[override]
        if self._took_one_resumed_batch:
            warnings.warn(
                "The resumed epoch was left after one batch, so this loop doesn't continue from the saved place. "
                "To look at a batch, do so before load_checkpoint().",
                stacklevel=2,
            )
        self._took_one_resumed_batch = False
        if not self.sampler.epoch_is_fresh:
            self.sampler.set_epoch(self.sampler.epoch + 1)
        just_resumed = self._resuming
        epoch, samples = self.sampler.epoch, self.state_dict()["samples"]
        self._place, self._resuming, self.sampler.epoch_is_fresh = (epoch, samples), False, False
        if self._worker_seeds is not None:
            self._worker_seeds.manual_seed(hash((self._seed, epoch, self._rank)) % 2**63)
        batch_size, done = self.batch_size or 1, samples // self._world_size
        # Workers have random states of their own, which only loading the same batches again can restore.
        replayed = done // batch_size if self.num_workers and done % batch_size == 0 else 0
        self.sampler.skipped = done - replayed * batch_size
        for batch in islice(super().__iter__(), replayed, None):
            samples += batch_size * self._world_size
            self._place = (epoch, samples)
            self._took_one_resumed_batch, just_resumed = just_resumed, False
            yield batch
        self._took_one_resumed_batch = False
        self.sampler.skipped = 0
        if not self.sampler.epoch_is_fresh:
            self.sampler.set_epoch(epoch + 1)
        if self._after_uneven_epoch is not None:
            self._after_uneven_epoch()

    def _order(self) -> dict[str, Any]:
        return {"size": len(self.dataset), "shuffle": self._shuffle, "seed": self._seed}  # type: ignore[arg-type]
