"""Who this rank is, and what runs on which rank."""

import functools
import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any
from weakref import WeakSet

import torch.distributed as dist

__all__ = ["DistCoordinator"]

# Objects whose work in the background needs the process group. Each has a `wait()`.
background_work: WeakSet[Any] = WeakSet()


def require_launch(user: str) -> None:
    if not dist.is_initialized():
        raise RuntimeError(f"{user} needs a process group. Call colossal_lite.launch_from_torch() first.")


class DistCoordinator:
    def __init__(self) -> None:
        require_launch("DistCoordinator")
        self.rank = dist.get_rank()
        self.world_size = dist.get_world_size()
        self.local_rank = int(os.environ.get("LOCAL_RANK", self.rank))

    def is_master(self, process_group: dist.ProcessGroup | None = None) -> bool:
        return dist.get_rank(process_group) == 0

    def is_node_master(self) -> bool:
        return self.local_rank == 0

    def print_on_master(self, msg: str, process_group: dist.ProcessGroup | None = None) -> None:
        if self.is_master(process_group):
            print(msg)

    def block_all(self, process_group: dist.ProcessGroup | None = None) -> None:
        dist.barrier(process_group)

    def on_master_only(
        self, process_group: dist.ProcessGroup | None = None
    ) -> Callable[[Callable[..., Any]], Callable[..., Any]]:
        """A decorator: on other ranks the function does nothing and returns None."""

        def decorate(func: Callable[..., Any]) -> Callable[..., Any]:
            @functools.wraps(func)
            def run(*args: Any, **kwargs: Any) -> Any:
                return func(*args, **kwargs) if self.is_master(process_group) else None

            return run

        return decorate

    @contextmanager
    def priority_execution(
        self, executor_rank: int = 0, process_group: dist.ProcessGroup | None = None
    ) -> Iterator[None]:
        """One rank runs the block first, say to fill a download cache; then the others do."""
        goes_first = dist.get_rank(process_group) == executor_rank
        if not goes_first:
            self.block_all(process_group)
        try:
            yield
        finally:
            if goes_first:
                self.block_all(process_group)

    def destroy(self, process_group: dist.ProcessGroup | None = None) -> None:
        for work in list(background_work):
            work.wait()
        dist.destroy_process_group(process_group)
