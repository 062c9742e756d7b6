"""Runs each check on every rank, in worker processes, so that a crash or a hang costs that check alone.

Under torchrun each rank supervises one worker; otherwise one process supervises them all. Supervisors never touch a
device. They share outcomes through the launch's store, so all come to the same verdict.
"""

import json
import os
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from datetime import timedelta
from multiprocessing.connection import wait

import torch
import torch.distributed as dist

from ..distributed import processes
from ..errors import brief
from ..initialize import agree_on_attempt, leave_together
from .checks import CHECKS, Check
from .worker import serve

_CHECK_LIMIT_S = 180
# Once a rank has crashed or raised, the others are probably waiting for it.
_AFTER_A_FAILURE_S = 3
_STORE_TIMEOUT_S = _CHECK_LIMIT_S + 60
_LOST_THE_STORE = "Lost contact with the first host. Check the link between the hosts."
# Causes come before their consequences.
_FAILURES = ("wrong", "died", "raised", "silent")
_NEED_NEW_WORKERS = _FAILURES[1:]


@dataclass(frozen=True)
class Result:
    name: str
    status: str
    detail: str


class Supervisor:
    def __init__(self, store: dist.Store, world_size: int, variables: dict[int, processes.Variables]) -> None:
        """`variables` has the environment of each of this supervisor's ranks."""
        self._store, self._world_size, self._variables = store, world_size, variables
        self._workers: dict[int, processes.RankProcess] = {}
        self._notes: list[str] = []
        self.speaks = 0 in variables

    def results(self) -> Iterator[Result]:
        for index, check in enumerate(CHECKS):
            outcomes = self._run_everywhere(index)
            yield (result := self._verdict(check, outcomes))
            falls_back = result.status == "failed" and bool(check.fallback)
            if falls_back:
                self._notes.append(check.fallback_note)
                for variables in self._variables.values():
                    variables.update(check.fallback)
            if falls_back or any(kind in _NEED_NEW_WORKERS for kind, _ in outcomes):
                self.stop_workers()

    def stop_workers(self) -> None:
        while self._workers:
            self._workers.popitem()[1].kill()

    def leave_together(self) -> None:
        """torchrun ends every rank when one exits with a failure, and rank 0 may hold the store."""
        if self.speaks:
            self._store.set("printed", "")
        self._store.wait(["printed"])
        leave_together(self._store, len(self._variables), self._world_size, holds_store=self.speaks)

    def _run_everywhere(self, index: int) -> list[tuple[str, str]]:
        if not self._workers:
            self._workers = {rank: processes.RankProcess(serve, self._variables[rank]) for rank in self._variables}
        for worker in self._workers.values():
            worker.send(index)
        pending: dict = {worker.pipe: rank for rank, worker in self._workers.items()}
        deadline = time.monotonic() + _CHECK_LIMIT_S
        while pending and time.monotonic() < deadline:
            for rank in [pending.pop(pipe) for pipe in wait(list(pending), 0.1)]:
                self._post(index, rank, self._workers[rank].receive() or _death_of(self._workers[rank]))
            if self._store.check([f"{index}/broken"]):
                deadline = min(deadline, time.monotonic() + _AFTER_A_FAILURE_S)
        for rank in pending.values():
            self._post(index, rank, ("silent", f"No answer within {_CHECK_LIMIT_S} s"))
        return [json.loads(self._store.get(f"{index}/{rank}")) for rank in range(self._world_size)]

    def _post(self, index: int, rank: int, outcome: tuple[str, str]) -> None:
        self._store.set(f"{index}/{rank}", json.dumps(outcome))
        if outcome[0] in _NEED_NEW_WORKERS:
            self._store.set(f"{index}/broken", "")

    def _verdict(self, check: Check, outcomes: list[tuple[str, str]]) -> Result:
        kinds = [kind for kind, _ in outcomes]
        note = f" (Ran {' and '.join(self._notes)}.)" if self._notes else ""
        if failure := next((kind for kind in _FAILURES if kind in kinds), None):
            ranks = [rank for rank, kind in enumerate(kinds) if kind == failure]
            where = f"On rank {ranks[0]}: " * (len(ranks) < len(kinds))
            return Result(
                check.name, "failed", f"{where}{outcomes[ranks[0]][1].rstrip('.')}. Likely fix: {check.fix}{note}"
            )
        first_rank_with: dict[str, int] = {}
        for rank, (_, detail) in enumerate(outcomes):
            first_rank_with.setdefault(detail, rank)
        detail = " ".join(f"Rank {rank}: " * (rank > 0) + f"{detail}." for detail, rank in first_rank_with.items())
        return Result(check.name, "ok" if "ok" in kinds else "skipped", detail + note)


def _death_of(worker: processes.RankProcess) -> tuple[str, str]:
    code = worker.process.exitcode or 0
    return "died", f"The process {f'was killed by signal {-code}' if code < 0 else f'exited with {code}'}"


@contextmanager
def supervising(nproc: int | None) -> Iterator[Supervisor]:
    try:
        supervisor = _of_one_rank(ranks) if (ranks := processes.torchrun_ranks(nproc)) else _of_all_ranks(nproc)
        try:
            yield supervisor
        finally:
            supervisor.stop_workers()
        supervisor.leave_together()
    except dist.DistError as error:
        sys.exit(f"error: Lost contact with another host: {brief(error)}. Check the link and the firewall.")


def _of_all_ranks(nproc: int | None) -> Supervisor:
    ranks = processes.ranks_to_start(nproc, torch.cuda.device_count(), without_gpus=2)
    store, variables = processes.local_launch(ranks)
    return Supervisor(dist.PrefixStore("doctor", store), ranks, dict(enumerate(variables)))


def _of_one_rank(ranks: int) -> Supervisor:
    rank = int(os.environ["RANK"])
    store, _, _ = next(dist.rendezvous("env://", rank, ranks, timeout=timedelta(seconds=_STORE_TIMEOUT_S)))
    processes.watch_link(_STORE_TIMEOUT_S, _LOST_THE_STORE)
    store = dist.PrefixStore("doctor", store)
    attempt = agree_on_attempt(store, rank, ranks, _STORE_TIMEOUT_S)
    return Supervisor(dist.PrefixStore(attempt, store), ranks, {rank: {}})
