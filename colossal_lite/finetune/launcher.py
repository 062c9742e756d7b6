"""Starts the ranks through torchrun's launcher, or joins those that torchrun started."""

import logging
import multiprocessing
import os
import pickle
import shutil
import signal
import sys
import tempfile
import threading
import time
import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import NoReturn

import torch
import torch.distributed as dist
from rich.console import Console
from torch.distributed.elastic.multiprocessing import DefaultLogsSpecs, SignalException
from torch.distributed.elastic.multiprocessing.errors import ChildFailedError
from torch.distributed.launcher.api import LaunchConfig, elastic_launch

from .. import launch_from_torch
from ..accelerator import DeviceError, require_usable_gpus
from .agreement import everyone, gather, watch_link
from .errors import UserError, printable
from .failures import LOST_A_RANK, explain, explain_signal, explain_silence
from .preparation import Job, prepare
from .ranks import loopback_store, require_a_gpu_each, threads_a_rank, torchrun_ranks
from .reports import say
from .settings import Settings

_BAD_INPUT, _FAILED = 2, 1
# Each rank would hear from these about optional kernels that training doesn't use.
_CHATTY_ON_IMPORT = ("bitsandbytes", "kernels", "torchao", "torch.utils")


def run(settings: Settings) -> int:
    """Returns the exit status."""
    _silence(*_CHATTY_ON_IMPORT)
    if "RANK" in os.environ and "WORLD_SIZE" in os.environ:
        return _run_under_torchrun(settings)
    gpus = _count_gpus()
    ranks = settings.nproc or gpus or 1
    require_a_gpu_each(ranks, gpus)
    job = prepare(settings, ranks)
    if ranks == 1:
        return _run_rank(settings, lambda: job, _print_error)
    return _start_ranks(job, ranks)


def _count_gpus() -> int:
    try:
        require_usable_gpus()
    except DeviceError as error:
        raise UserError(str(error)) from None
    return torch.cuda.device_count()


def _run_under_torchrun(settings: Settings) -> int:
    ranks = torchrun_ranks(settings.nproc)

    def prepare_alike() -> Job:
        job = everyone(lambda: prepare(settings, ranks))
        own = job.identity | {"--model": None, "--eval-data": job.held_out and job.held_out.fingerprint}
        for rank, other in enumerate(identities := gather(own)):
            if names := [name for name in other if other[name] != identities[0][name]]:
                raise UserError(
                    f"Ranks 0 and {rank} differ in {', '.join(names)}. Give all the same files and options."
                )
        return job

    def report(message: str, is_shared: bool) -> None:
        if not is_shared or os.environ.get("LOCAL_RANK", "0") == "0":
            _print_error(message, is_shared)

    def give_up() -> None:
        report(explain_silence(settings), False)
        _exit_now(_FAILED)

    if "MASTER_ADDR" in os.environ and "MASTER_PORT" in os.environ:
        watch_link(os.environ["MASTER_ADDR"], int(os.environ["MASTER_PORT"]), settings.timeout, give_up)
    return _run_rank(settings, prepare_alike, report)


def _run_rank(settings: Settings, get_job: Callable[[], Job], report: Callable[[str, bool], None]) -> int:
    """`report` gets a failure's message, and whether every rank has that failure."""
    from .training import train

    try:
        launch_from_torch(seed=settings.seed, verbose=False, timeout=settings.timeout)
        job = get_job()
        _announce(job)
        return train(job)
    except DeviceError as error:
        report(str(error), True)
        return _BAD_INPUT
    except UserError as error:
        report(str(error), True)
        # torchrun ends the others as soon as one rank exits, and one of them has the message to print.
        with suppress(RuntimeError):
            gather(None)
        return _BAD_INPUT
    except Exception as error:
        report(explain(error, settings) or f"Rank {os.environ.get('RANK', 0)} failed.\n{traceback.format_exc()}", False)
        _exit_now(_FAILED)


def _announce(job: Job) -> None:
    for label, samples in (("Training data", job.train), ("Held-out data", job.held_out)):
        if samples is not None:
            tokens, trained = samples.lengths.sum(), samples.label_counts.sum()
            say(
                " ".join(
                    [f"{label}: {len(samples):,} samples, {tokens:,} tokens, {trained:,} in answers.", *samples.notes]
                )
            )
    ranks, settings = dist.get_world_size(), job.settings
    say(f"{job.steps:,} steps of {settings.batch_size} samples, on {ranks} rank(s) with {settings.plugin}.")


def _start_ranks(job: Job, ranks: int) -> int:
    os.environ.setdefault("OMP_NUM_THREADS", str(threads_a_rank(ranks)))
    _silence("torch.distributed.elastic", "torch.distributed.launcher", "torch.multiprocessing")
    store = loopback_store()
    with tempfile.TemporaryDirectory(prefix="colossal-lite-") as folder, _passing_on_signals(ranks) as received:
        scratch = Path(folder)
        # As an argument it would fill the pipe, and each rank would start only after the last one's imports.
        with (scratch / "job").open("wb") as file:
            pickle.dump(job, file, pickle.HIGHEST_PROTOCOL)
        config = LaunchConfig(
            min_nodes=1,
            max_nodes=1,
            nproc_per_node=ranks,
            run_id="finetune",
            rdzv_backend="static",
            rdzv_endpoint=f"127.0.0.1:{store.port}",
            rdzv_configs={"rank": 0},
            local_addr="127.0.0.1",
            max_restarts=0,
            logs_specs=DefaultLogsSpecs(folder),
            # After a signal that torch handles, it no longer collects results, and ranks that return wait for ever.
            signals_to_handle="SIGQUIT",
        )
        try:
            status = max(elastic_launch(config, _started_rank)(job.settings, scratch).values())
            return _finish(128 + received[0] if received and status > 128 else status, scratch)
        except SignalException as stop:
            return 128 + stop.sigval
        except ChildFailedError as failure:
            rank, first = failure.get_first_failure()
            if received:
                return _finish(128 + received[0], scratch)
            if first.exitcode < 0:
                _print_error(explain_signal(rank, first.signal_name(), job.settings), False)
                return _FAILED
            if not any(scratch.glob("failure-*")):
                raise
            return _finish(_FAILED, scratch)


@contextmanager
def _passing_on_signals(ranks: int) -> Iterator[list[int]]:
    """The ranks are asked to save and stop; a second Ctrl-C kills them. Yields the signals received."""
    received: list[int] = []

    def pass_on(number: int, _: object) -> None:
        children = multiprocessing.active_children()
        if len(children) < ranks or (received and number == signal.SIGINT):
            for child in children:
                child.kill()
            raise SystemExit(128 + number)
        received.append(number)
        for child in children:
            child.terminate()

    previous = {number: signal.signal(number, pass_on) for number in (signal.SIGINT, signal.SIGTERM)}
    try:
        yield received
    finally:
        for number, handler in previous.items():
            signal.signal(number, handler)
        # A killed rank leaves its progress bar's cursor hidden.
        Console().show_cursor()


def _started_rank(settings: Settings, scratch: Path) -> int:
    def report(message: str, _: bool) -> None:
        (scratch / f"failure-{os.environ['RANK']}").write_text(printable(message), encoding="utf-8")
        if message.startswith(LOST_A_RANK):
            # The launcher names the first exit that it sees, which should be the lost rank's.
            time.sleep(1)

    def load_job() -> Job:
        with (scratch / "job").open("rb") as file:
            return pickle.load(file)

    def follow_launcher() -> None:
        if launcher := multiprocessing.parent_process():
            launcher.join()
            shutil.rmtree(scratch, ignore_errors=True)
            os._exit(_FAILED)

    threading.Thread(target=follow_launcher, daemon=True).start()
    _silence(*_CHATTY_ON_IMPORT)
    return _run_rank(settings, load_job, report)


def _finish(status: int, scratch: Path) -> int:
    """Prints one rank's failure, and prefers a cause to its consequences."""
    messages = [path.read_text(encoding="utf-8") for path in sorted(scratch.glob("failure-*"))]
    if messages:
        _print_error(min(messages, key=lambda message: not message or message.startswith(LOST_A_RANK)), False)
    return status


def _print_error(message: str, _: bool) -> None:
    print(f"error: {printable(message)}", file=sys.stderr, flush=True)


def _exit_now(status: int) -> NoReturn:
    """An orderly exit would wait for ranks that may never answer."""
    sys.stdout.flush()
    os._exit(status)


def _silence(*libraries: str) -> None:
    for library in libraries:
        logging.getLogger(library).setLevel(logging.CRITICAL)
