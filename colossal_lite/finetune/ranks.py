"""What the commands that start ranks, or run as one, have in common."""

import os
import socket

import torch.distributed as dist

from .errors import UserError


def require_a_gpu_each(ranks: int, gpus: int) -> None:
    if 0 < gpus < ranks:
        raise UserError(f"--nproc {ranks} needs a GPU for each rank, and this machine has {gpus}.")


def torchrun_ranks(nproc: int | None) -> int:
    ranks = int(os.environ["WORLD_SIZE"])
    if nproc not in (None, ranks, int(os.environ.get("LOCAL_WORLD_SIZE", ranks))):
        raise UserError(f"torchrun started {ranks} ranks, not --nproc {nproc}. Leave --nproc out.")
    return ranks


def threads_a_rank(ranks: int) -> int:
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    return max(cores // ranks, 1)


def loopback_store() -> dist.TCPStore:
    """Left to itself, a store listens on every interface. torchrun's launcher shares one that is on its port."""
    listener = socket.create_server(("127.0.0.1", 0))
    port = listener.getsockname()[1]
    return dist.TCPStore("127.0.0.1", port, is_master=True, multi_tenant=True, master_listen_fd=listener.detach())
