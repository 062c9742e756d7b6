"""Asynchronous saves: their copies of the state, their threads and their errors."""

import atexit
import sys
import threading
import traceback
from collections.abc import Callable

import torch
import torch.distributed as dist
from torch import Tensor

from .. import cluster
from ..accelerator import get_accelerator
from ..distributed import shards
from ..errors import exit_now


class PendingSaves:
    """Those of one CheckpointIO, which alone hears of their errors.

    The saves of a process run one after another, whoever owns them: they may share a group, or a folder.
    """

    def __init__(self) -> None:
        self.thread: threading.Thread | None = None
        self.errors: list[Exception] = []
        self._buffers: dict[str, Tensor] = {}
        cluster.background_work.add(self)

    def snapshot(self, tensors: dict[str, Tensor]) -> dict[str, Tensor]:
        """Copies that are sharded as the originals are. The previous ones must have been written.

        Their host memory is used again: getting fresh pages takes several times as long as the copy.
        """
        earlier, self._buffers = self._buffers, {}
        for key, tensor in tensors.items():
            part, buffer = shards.local(tensor), earlier.pop(key, None)
            if buffer is None or (buffer.shape, buffer.dtype) != (part.shape, part.dtype):
                with torch.inference_mode(False):
                    buffer = torch.empty(part.shape, dtype=part.dtype, device="cpu", pin_memory=part.is_cuda)
            self._buffers[key] = buffer.copy_(part, non_blocking=True)
        get_accelerator().synchronize()
        return {key: shards.laid_out_like(tensor, self._buffers[key]) for key, tensor in tensors.items()}

    def submit(self, save: Callable[[], None]) -> None:
        # Python waits for such a thread before it exits, and before the process group is taken down.
        self.thread = threading.Thread(target=self._run, args=(save, _threads(), dist.is_initialized()), daemon=False)
        self.thread.start()

    def wait(self) -> None:
        for thread in _threads():
            thread.join()
        if self.errors:
            (first, *others), self.errors = self.errors, []
            for other in others:
                first.add_note(f"A later save failed too: {other!r}")
            raise first

    def _run(self, save: Callable[[], None], earlier: list[threading.Thread], had_group: bool) -> None:
        for thread in earlier:
            thread.join()
        try:
            save()
        except Exception as error:
            if had_group and not dist.is_initialized():
                error.add_note("Call booster.wait_for_saves() before destroy_process_group().")
            print(f"colossal_lite: an asynchronous save failed: {error!r}", file=sys.stderr, flush=True)
            self.errors.append(error)
            atexit.register(_UnheardFailure(self))


def _threads() -> list[threading.Thread]:
    return [saves.thread for saves in cluster.background_work if saves.thread is not None]


class _UnheardFailure:
    """Makes the exit status 1, which an exception at exit doesn't.

    atexit drops its handlers only when all of them have run, so ending the process then skips nobody's.
    """

    def __init__(self, saves: PendingSaves) -> None:
        self._saves = saves

    def __call__(self) -> None:
        for error in self._saves.errors:
            traceback.print_exception(error)

    def __del__(self) -> None:
        if self._saves.errors:
            exit_now(1)
