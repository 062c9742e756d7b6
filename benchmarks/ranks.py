"""Runs a script on several ranks, one thread each, and watches their private memory from outside."""

import json
import os
import platform
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import torch

from colossal_lite.testing import free_port

_RESULT = "RESULT "


class RankFailure(SystemExit):
    """Unless it is caught, the ranks' last words end the program."""


def private_bytes(pid="self"):
    """Resident memory that no file backs. Mapped weights and libraries don't count: the kernel can drop them."""
    try:
        status = Path(f"/proc/{pid}/status").read_text()
        return int(status.split("RssAnon:")[1].split()[0]) * 1024
    except (OSError, IndexError):
        return 0


def report(**result):
    """Called on a rank: hands a result to `run`."""
    print(_RESULT + json.dumps(result), flush=True)


def run(ranks, script, *arguments):
    """Returns the ranks' results, each with its `peak_private` bytes and the time at which it was `launched`."""
    shared = {"WORLD_SIZE": ranks, "LOCAL_WORLD_SIZE": ranks, "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": free_port()}
    with tempfile.TemporaryDirectory() as scratch:
        logs, processes, launched = [Path(scratch, str(rank)) for rank in range(ranks)], [], time.time()
        for rank, log in enumerate(logs):
            variables = shared | {"RANK": rank, "LOCAL_RANK": rank, "OMP_NUM_THREADS": 1, "GLOO_SOCKET_IFNAME": "lo"}
            environment = os.environ | {name: str(value) for name, value in variables.items()}
            with log.open("w") as file:
                command = [sys.executable, script, *map(str, arguments)]
                processes.append(subprocess.Popen(command, env=environment, stdout=file, stderr=file))
        peaks = [0] * ranks
        try:
            while None in (statuses := [process.poll() for process in processes]) and not any(statuses):
                peaks = [max(peak, private_bytes(process.pid)) for peak, process in zip(peaks, processes, strict=True)]
                time.sleep(0.01)
        finally:
            for process in processes:
                process.kill()
        results = []
        for log, peak in zip(logs, peaks, strict=True):
            lines = [line for line in log.read_text().splitlines() if line.startswith(_RESULT)]
            if not lines:
                raise RankFailure("\n".join(log.read_text()[-3000:] for log in logs))
            results.append(json.loads(lines[-1].removeprefix(_RESULT)) | {"peak_private": peak, "launched": launched})
        return results


def spread(values, digits=0):
    return f"{statistics.median(values):,.{digits}f} ({min(values):,.{digits}f}–{max(values):,.{digits}f})"


def hardware():
    if torch.cuda.is_available():
        return f"{torch.cuda.device_count()} x {torch.cuda.get_device_name()}, torch {torch.__version__}"
    return f"{os.cpu_count()} CPU cores ({platform.machine()}), torch {torch.__version__}"
