"""The process in which one rank runs the checks that its supervisor asks for."""

import logging
import os
import sys
import warnings
from contextlib import suppress
from multiprocessing.connection import Connection

import torch
import torch.distributed as dist

from .. import launch, launch_from_torch
from ..distributed.processes import threads_a_rank
from ..errors import brief, exit_now
from ..testing import free_port
from .checks import CHECKS, Check
from .outcomes import Mismatch, Skipped

_COLLECTIVE_TIMEOUT_S = 90
_LONGEST_MESSAGE = 600


def serve(supervisor: Connection) -> int:
    os.environ["HF_HUB_OFFLINE"] = "1"
    # Libraries print, and the supervisor's output may be JSON.
    os.dup2(sys.stderr.fileno(), sys.stdout.fileno())
    warnings.simplefilter("ignore")
    logging.disable(logging.WARNING)
    torch.set_num_threads(threads_a_rank(int(os.environ.get("LOCAL_WORLD_SIZE", 1))))
    # Some images turn on TF32, whose rounding would pass for a fault.
    torch.set_float32_matmul_precision("highest")
    with suppress(EOFError, OSError, KeyboardInterrupt):
        while True:
            supervisor.send(outcome_of(CHECKS[supervisor.recv()]))
    exit_now(0)


def _launch() -> None:
    if "RANK" in os.environ:
        launch_from_torch(verbose=False, timeout=_COLLECTIVE_TIMEOUT_S)
    else:
        # Alone, after the group has failed, but still on this rank's own GPU.
        own_gpu = int(os.environ.get("LOCAL_RANK", 0)) % max(torch.cuda.device_count(), 1)
        launch(0, 1, "localhost", free_port(), local_rank=own_gpu, verbose=False)


def outcome_of(check: Check) -> tuple[str, str]:
    try:
        if check.needs_launch and not dist.is_initialized():
            _launch()
        return "ok", check.run()
    except Skipped as reason:
        return "skipped", str(reason)
    except Mismatch as mismatch:
        return "wrong", str(mismatch)
    except Exception as error:
        message = " ".join(str(error).split())[:_LONGEST_MESSAGE] or brief(error)
        return "raised", f"{type(error).__name__}: {message}"
