"""Helpers for tests that run on several processes."""

import functools
import inspect
import socket
from collections.abc import Callable, Iterable
from typing import Any

import torch.multiprocessing

__all__ = ["free_port", "parameterize", "rerun_if_address_is_in_use", "spawn"]

_ATTEMPTS = 5


def free_port() -> int:
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def spawn(func: Callable[..., Any], nprocs: int = 1, **kwargs: Any) -> None:
    """Calls `func(rank, world_size=nprocs, port=..., **kwargs)` on each process. If one fails, the rest are ended."""
    torch.multiprocessing.spawn(functools.partial(func, world_size=nprocs, port=free_port(), **kwargs), nprocs=nprocs)


def parameterize(argument: str, values: Iterable[Any]) -> Callable[[Callable[..., Any]], Callable[..., None]]:
    """Runs the function once for each value within a single call, so that the ranks start only once."""
    values = list(values)

    def decorate(func: Callable[..., Any]) -> Callable[..., None]:
        @functools.wraps(func)
        def run_each(*args: Any, **kwargs: Any) -> None:
            for value in values:
                func(*args, **kwargs, **{argument: value})

        # pytest would take a visible argument for a fixture.
        signature = inspect.signature(func)
        visible = [parameter for name, parameter in signature.parameters.items() if name != argument]
        run_each.__signature__ = signature.replace(parameters=visible)  # type: ignore[attr-defined]
        return run_each

    return decorate


def rerun_if_address_is_in_use() -> Callable[[Callable[..., Any]], Callable[..., Any]]:
    """Tries again if another program took the port between `free_port()` and the launch."""

    def decorate(func: Callable[..., Any]) -> Callable[..., Any]:
        @functools.wraps(func)
        def run(*args: Any, **kwargs: Any) -> Any:
            for _ in range(_ATTEMPTS - 1):
                try:
                    return func(*args, **kwargs)
                except Exception as error:
                    if "address already in use" not in str(error).lower():
                        raise
            return func(*args, **kwargs)

        return run

    return decorate
