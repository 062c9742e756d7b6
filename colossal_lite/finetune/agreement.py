"""Checks that all ranks make together, so that a mistake gives one message and leaves nobody waiting."""

import os
import secrets
import socket
import threading
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar

import torch.distributed as dist

from .errors import UserError

T = TypeVar("T")

# A network file system may take a moment to show another host's new file.
_VISIBILITY_WAIT_S = 5.0


def gather(message: Any) -> list[Any]:
    messages = [None] * dist.get_world_size()
    dist.all_gather_object(messages, message)
    return messages


def everyone(action: Callable[[], T]) -> T:
    """A UserError or OSError on one rank becomes a UserError on all."""
    try:
        result, problem = action(), None
    except (UserError, OSError) as error:
        problem = str(error)
    problems = gather(problem)
    for rank, found in enumerate(problems):
        if found is not None:
            raise UserError(found if rank == 0 else f"On rank {rank}: {found}")
    return result


def watch_link(host: str, port: int, timeout: float, on_cut: Callable[[], None]) -> None:
    """Calls `on_cut`, in another thread, once `host` has been out of reach for `timeout` seconds.

    Over a dead link, a call to torch's store ignores its timeout and waits until the kernel gives up on the
    connection. So we hold an idle connection to the store, and tell the kernel when to give up on that one.
    """

    def watch() -> None:
        try:
            link = socket.create_connection((host, port))
        except OSError:
            return  # The launch reports that.
        with link:
            link.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
            link.setsockopt(socket.IPPROTO_TCP, socket.TCP_KEEPIDLE, 1)
            link.setsockopt(socket.IPPROTO_TCP, socket.TCP_KEEPINTVL, 1)
            link.setsockopt(socket.IPPROTO_TCP, socket.TCP_USER_TIMEOUT, min(int(timeout * 1000), 2**31 - 1))
            try:
                link.recv(1)
            except ConnectionError:
                return  # An answer, so the link is up.
            except OSError:
                on_cut()

    if hasattr(socket, "TCP_USER_TIMEOUT"):
        threading.Thread(target=watch, daemon=True).start()


def require_shared(folder: Path) -> None:
    name = gather(f".probe-{secrets.token_hex(8)}")[0]
    is_first = dist.get_rank() == 0
    everyone(lambda: is_first and (folder / name).touch())
    deadline = time.monotonic() + _VISIBILITY_WAIT_S
    while not (visible := folder.is_dir() and name in os.listdir(folder)) and time.monotonic() < deadline:
        time.sleep(0.1)
    seen = gather(visible)
    if is_first:
        (folder / name).unlink()
    if not all(seen):
        raise UserError(
            f"Rank {seen.index(False)} doesn't see rank 0's {folder}, and checkpoints are written by every rank. "
            "Put --output on a file system that all hosts share."
        )
