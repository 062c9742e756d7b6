"""What the user is told when their input is wrong, and how a process ends."""

import atexit
import os
import re
import sys
import time
from contextlib import suppress
from pathlib import Path
from typing import NoReturn

_CONTROLS = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]")


class UserError(Exception):
    """A mistake that the user can mend. Its message, shown with no traceback, names the place, cause and fix."""


def printable(text: str) -> str:
    """Spell out the characters that a terminal would obey instead of showing."""
    return _CONTROLS.sub(lambda match: ascii(match.group())[1:-1], text)


def print_error(message: str, *_: object) -> None:
    print(f"error: {printable(message)}", file=sys.stderr, flush=True)


def brief(error: BaseException) -> str:
    """The first line of another library's error, to quote in one of ours."""
    return str(error).strip().partition("\n")[0][:300].rstrip(".: ") or type(error).__name__


def exit_now(status: int) -> NoReturn:
    """For where an orderly exit would wait for ranks that may never answer, or has fixed its status already."""
    try:
        sys.stdout.flush()
        sys.stderr.flush()
    finally:
        os._exit(status)


@atexit.register
def _let_gloo_settle() -> None:
    """Waits, for about 2 s at most, until no other thread is runnable.

    gloo's workers free a collective's tensors after its caller has gone on, and outlive destroy_process_group().
    One that is waiting for the GIL when the interpreter shuts down aborts the process.
    """
    for _ in range(200):
        time.sleep(0.01)
        with suppress(OSError):
            if sum(b"State:\tR" in path.read_bytes() for path in Path("/proc/self/task").glob("*/status")) <= 1:
                return
