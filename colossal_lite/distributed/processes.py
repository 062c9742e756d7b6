"""Starting ranks as processes of this machine, or being one that torchrun started."""

import multiprocessing
import os
import socket
import sys
import threading
from collections.abc import Callable
from contextlib import suppress
from multiprocessing.connection import Connection
from typing import Any

import torch.distributed as dist

from ..errors import UserError, exit_now, print_error

# Changes to the environment. None removes a variable.
Variables = dict[str, Any]


class RankProcess:
    """Calls `target(pipe)` in a new process, whose exit status is what that returns. It ends when this one does."""

    def __init__(self, target: Callable[[Connection], int], variables: Variables) -> None:
        context = multiprocessing.get_context("spawn")
        self.pipe, theirs = context.Pipe()
        self.process = context.Process(target=_main, args=(target, variables, theirs))
        self.process.start()
        theirs.close()

    def send(self, message: Any) -> None:
        # A process that is dead already shows in `receive`.
        with suppress(OSError):
            self.pipe.send(message)

    def receive(self) -> Any:
        """None if the process has ended without a word."""
        try:
            return self.pipe.recv()
        except (EOFError, OSError):
            self.process.join()

    def kill(self) -> None:
        self.process.kill()
        self.process.join()


def _main(target: Callable[[Connection], int], variables: Variables, pipe: Connection) -> None:
    def follow_parent(parent: Any) -> None:
        parent.join()
        exit_now(1)

    threading.Thread(target=follow_parent, args=[multiprocessing.parent_process()], daemon=True).start()
    # The ranks join the store that their parent uses, and don't start one.
    for name, value in (variables | {"TORCHELASTIC_USE_AGENT_STORE": True}).items():
        os.environ.pop(name, None) if value is None else os.environ.update({name: str(value)})
    with suppress(KeyboardInterrupt):
        sys.exit(target(pipe))
    exit_now(1)


def local_launch(ranks: int) -> tuple[dist.Store, list[Variables]]:
    """A store, which must outlive the ranks, and for each rank the variables that torchrun would set."""
    # Left to itself, a store listens on every interface.
    listener = socket.create_server(("127.0.0.1", 0))
    host, port = listener.getsockname()
    store = dist.TCPStore(host, port, is_master=True, master_listen_fd=listener.detach())
    shared = {"MASTER_ADDR": host, "MASTER_PORT": port, "WORLD_SIZE": ranks, "LOCAL_WORLD_SIZE": ranks}
    return store, [shared | {"RANK": rank, "LOCAL_RANK": rank} for rank in range(ranks)]


def ranks_to_start(nproc: int | None, gpus: int, without_gpus: int) -> int:
    if nproc and 0 < gpus < nproc:
        raise UserError(f"--nproc {nproc} needs a GPU for each rank, and this machine has {gpus}.")
    return nproc or gpus or without_gpus


def torchrun_ranks(nproc: int | None) -> int:
    """0 unless this process is one of them."""
    ranks = int(os.environ.get("WORLD_SIZE", 0)) if "RANK" in os.environ else 0
    if ranks and nproc not in (None, ranks, int(os.environ.get("LOCAL_WORLD_SIZE", ranks))):
        raise UserError(f"torchrun started {ranks} ranks, not --nproc {nproc}. Leave --nproc out.")
    return ranks


def threads_a_rank(ranks: int) -> int:
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    return max(cores // ranks, 1)


def watch_link(timeout: float, message: str) -> None:
    """Ends the process with `message` once torchrun's store has been out of reach for `timeout` seconds.

    Over a dead link, a call to torch's store ignores its timeout and waits until the kernel gives up on the
    connection. So we hold an idle connection to the store, and tell the kernel when to give up on that one.
    """

    def watch() -> None:
        try:
            link = socket.create_connection((os.environ["MASTER_ADDR"], int(os.environ["MASTER_PORT"])))
        except (KeyError, OSError):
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
                print_error(message)
                exit_now(1)

    if hasattr(socket, "TCP_USER_TIMEOUT"):
        threading.Thread(target=watch, daemon=True).start()
