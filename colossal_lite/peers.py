"""Small messages between ranks: agreeing, sharing an error, and noticing that a rank never came."""

import pickle
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from datetime import timedelta
from typing import Any
from weakref import WeakKeyDictionary

import torch
import torch.distributed as dist

from ._compat import all_gather_single

_FEW_RANKS = 3
_SIGNS_OF_LIFE_A_TIMEOUT = 4
_MOST_SECONDS_OF_SILENCE = 1.0
_side_groups: WeakKeyDictionary[dist.ProcessGroup, dict[str, dist.ProcessGroup]] = WeakKeyDictionary()
_roll_calls: WeakKeyDictionary[dist.ProcessGroup, int] = WeakKeyDictionary()


class Peers:
    """The ranks of `group`; with no group, this process alone.

    Messages travel on a gloo group of their own, so they never wait for a GPU or get between training's collectives.
    Two threads must not share a `channel`.
    """

    def __init__(self, group: dist.ProcessGroup | None = None, channel: str = "main") -> None:
        if group is not None and dist.get_backend(group) == "fake":
            # torch's stand-in for a large cluster has nobody at the other end.
            group = None
        self.group, self._channel = group, channel
        self.rank, self.size = (0, 1) if group is None else (group.rank(), group.size())

    @property
    def side_group(self) -> dist.ProcessGroup | None:
        """Every rank must be present the first time that this is read."""
        if self.group is None or self.size == 1:
            return None
        channels = _side_groups.setdefault(self.group, {})
        if self._channel not in channels:
            channels[self._channel] = dist.new_group(
                dist.get_process_group_ranks(self.group),
                timeout=timeout_of(self.group),
                backend="gloo",
                use_local_synchronization=self.size < dist.get_world_size(),
            )
        return channels[self._channel]

    def gather(self, message: Any) -> list[Any]:
        messages = [message] * self.size
        if self.size > 1:
            dist.all_gather_object(messages, message, self.side_group)
        return messages

    def gather_number(self, number: int) -> list[int]:
        if self.size == 1:
            return [number]
        numbers = torch.zeros(self.size, dtype=torch.int64, device="cpu")
        numbers[self.rank] = number
        # gloo's all-reduce starts in half the time of its all-gather, but goes round the ring twice.
        if self.size <= _FEW_RANKS:
            dist.all_reduce(numbers, group=self.side_group)
        else:
            all_gather_single(numbers, numbers[self.rank, None].clone(), self.side_group)
        return numbers.tolist()

    def any(self, flags: list[bool]) -> list[bool]:
        """For each flag, whether it is set on some rank."""
        if self.size == 1 or not flags:
            return flags
        packed = torch.tensor(flags, dtype=torch.uint8, device="cpu")
        dist.all_reduce(packed, dist.ReduceOp.MAX, self.side_group)
        return packed.bool().tolist()

    @contextmanager
    def failing_together(self) -> Iterator[None]:
        """If the block raises on one rank it raises on all. Nothing in it may wait for another rank."""
        try:
            yield
        except Exception as error:
            self.gather(_sendable(error))
            raise
        for rank, failure in enumerate(self.gather(None)):
            if failure is not None:
                failure.add_note(f"This happened on rank {rank}.")
                raise failure

    @contextmanager
    def waiting_for_rank_zero(self) -> Iterator[None]:
        """`failing_together`, for long work of rank 0's. The timeout counts from its last sign of life."""
        if self.group is None or self.side_group is None:
            yield
            return
        pause = min(timeout_of(self.group).total_seconds() / _SIGNS_OF_LIFE_A_TIMEOUT, _MOST_SECONDS_OF_SILENCE)
        done = threading.Event()

        def show_life() -> None:
            # A lost rank is found again, and reported, by the main thread.
            with suppress(RuntimeError):
                while self.rank == 0 and not done.wait(pause):
                    self.any([True])

        heart = threading.Thread(target=show_life, daemon=True)
        heart.start()
        with self.failing_together():
            try:
                yield
            finally:
                done.set()
                heart.join()
                while self.any([False])[0]:
                    pass

    def roll_call(self, action: str, patience: float) -> None:
        """Raises unless every rank calls `action`. A failed call leaves the group usable.

        Rank 0 waits `patience` seconds. The others wait as long as for a collective, because rank 0 is often
        busy with work of its own.
        """
        if self.group is None or self.size == 1:
            return
        store = self.group.get_group_store()
        # A rank that missed a failed call doesn't know of it, so calls are numbered by successes.
        key = f"colossal_lite/roll_call/{_roll_calls.get(self.group, 0)}"
        patience = patience if self.rank == 0 else max(patience, timeout_of(self.group).total_seconds())
        deadline, pause = time.monotonic() + patience, 1e-4
        present = store.add(key, 1)
        while present < self.size:
            # Withdrawing succeeds only if nobody has arrived since the last look.
            if time.monotonic() > deadline:
                fewer = str(present - 1).encode()
                if store.compare_set(key, str(present), fewer.decode()) == fewer:
                    raise RuntimeError(
                        f"Every rank must call {action}(), but only {present} of {self.size} did within "
                        f"{patience:g} s. Move it out of any `if rank == 0`; if the others are only slow, raise "
                        "booster.checkpoint_io.arrival_timeout."
                    )
            time.sleep(pause)
            pause = min(pause * 1.5, 0.05)
            present = store.add(key, 0)
        _roll_calls[self.group] = _roll_calls.get(self.group, 0) + 1
        actions = self.gather(action)
        if (other := next((rank for rank, called in enumerate(actions) if called != actions[0]), None)) is not None:
            raise RuntimeError(
                f"Every rank must call {actions[0]}(), but rank {other} called {actions[other]}() instead. "
                "Move it out of any `if rank == 0`."
            )


def timeout_of(group: dist.ProcessGroup) -> timedelta:
    return group.get_group_store().timeout  # type: ignore[attr-defined]


def _sendable(error: Exception) -> Exception:
    try:
        return pickle.loads(pickle.dumps(error))
    except Exception:
        return RuntimeError(f"{type(error).__name__}: {error}")
