"""Runs asynchronous saves one after another, in the same order on every rank."""

import atexit
import os
import sys
import threading
import traceback
from collections.abc import Callable

from torch import Tensor

from .. import shards

_last: threading.Thread | None = None
_errors: list[Exception] = []


def snapshot(tensors: dict[str, Tensor]) -> dict[str, Tensor]:
    """Copies in host memory, sharded as the originals are."""
    return {key: shards.laid_out_like(t, shards.local(t).to("cpu", copy=True)) for key, t in tensors.items()}


def submit(save: Callable[[], None]) -> None:
    global _last
    # Python waits for such a thread before it exits, and before the process group is taken down.
    _last = threading.Thread(target=_run, args=(save, _last), name="colossal_lite save", daemon=False)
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


def _run(save: Callable[[], None], previous: threading.Thread | None) -> None:
    if previous is not None:
        previous.join()
    try:
        save()
    except Exception as error:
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
