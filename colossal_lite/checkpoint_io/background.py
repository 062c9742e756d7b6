"""Runs asynchronous saves one after another, in the same order on every rank."""

import atexit
import os
import sys
import threading
import traceback
from collections.abc import Callable

import torch
import torch.distributed as dist
from torch import Tensor

from .. import cluster, shards
from ..accelerator import get_accelerator

_last: threading.Thread | None = None
_errors: list[Exception] = []


class Snapshots:
    """Keeps its host memory from one save to the next: getting fresh pages takes several times as long as the copy."""

    def __init__(self) -> None:
        self._buffers: dict[str, Tensor] = {}

    def take(self, tensors: dict[str, Tensor]) -> dict[str, Tensor]:
        """Copies that are sharded as the originals are. The previous ones must have been written."""
        earlier, self._buffers = self._buffers, {}
        for key, tensor in tensors.items():
            part, buffer = shards.local(tensor), earlier.pop(key, None)
            if buffer is None or (buffer.shape, buffer.dtype) != (part.shape, part.dtype):
                with torch.inference_mode(False):
                    buffer = torch.empty(part.shape, dtype=part.dtype, device="cpu", pin_memory=part.is_cuda)
            self._buffers[key] = buffer.copy_(part, non_blocking=True)
        get_accelerator().synchronize()
        return {key: shards.laid_out_like(tensor, self._buffers[key]) for key, tensor in tensors.items()}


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
