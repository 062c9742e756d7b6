"""Runs asynchronous saves one after another, in the same order on every rank."""

import atexit
import os
import sys
import threading
import traceback
from collections.abc import Callable

import torch.distributed as dist
from torch import Tensor

from .. import cluster, shards

_last: threading.Thread | None = None
_errors: list[Exception] = []


def snapshot(tensors: dict[str, Tensor]) -> dict[str, Tensor]:
    """Copies in host memory, sharded as the originals are."""
    return {key: shards.laid_out_like(t, shards.local(t).to("cpu", copy=True)) for key, t in tensors.items()}


def submit(save: Callable[[], None]) -> None:
    global _last
    # Python waits for such a thread before it exits, and before the process group is taken down.
    _last = threading.Thread(
        target=_run, args=(save, _last, dist.is_initialized()), name="colossal_lite save", daemon=False
    )
    _last.start()


def wait() -> None:
    if _last is not None:
        _last.join()
    if _errors:
        first, *others = _errors
        _errors.clear()
        for other in others:
            first.add_note(f"A later save failed too: {other!r}")
        raise first


cluster.finish_before_destroy.append(wait)


def _run(save: Callable[[], None], previous: threading.Thread | None, had_group: bool) -> None:
    if previous is not None:
        previous.join()
    try:
        save()
    except Exception as error:
        if had_group and not dist.is_initialized():
            error.add_note("Call booster.wait_for_saves() before destroy_process_group().")
        print(f"colossal_lite: an asynchronous save failed: {error!r}", file=sys.stderr, flush=True)
        _errors.append(error)


@atexit.register
def _fail_if_a_save_was_lost() -> None:
    try:
        wait()
    except Exception:
        traceback.print_exc()
        sys.stdout.flush()
        sys.stderr.flush()
        # An exception in an exit handler would leave the exit status at 0.
        os._exit(1)
