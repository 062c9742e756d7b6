"""Runs a function on real processes that form a gloo (or NCCL) group."""

import functools
import multiprocessing
import os
import pickle
import subprocess
import sys
import time
import traceback
from multiprocessing.connection import wait
from unittest import mock

import pytest

# Ranks fork from a server that has paid for the imports once.
_FORKING = multiprocessing.get_context("forkserver")
_FORKING.set_forkserver_preload(["tests.preload"])


_VISIBLE = "CUDA_VISIBLE_DEVICES"
_USERS_CHOICE = os.environ.get(_VISIBLE)


def hide_gpus():
    """From this process and all that it starts, but for the ranks that ask for a GPU."""
    os.environ[_VISIBLE] = ""


def _environment_with_gpus():
    others = {name: value for name, value in os.environ.items() if name != _VISIBLE}
    return others if _USERS_CHOICE is None else others | {_VISIBLE: _USERS_CHOICE}


@functools.cache
def gpu_count():
    code = "import torch; print(torch.cuda.is_available() and torch.cuda.device_count() or 0)"
    return int(subprocess.check_output([sys.executable, "-c", code], env=_environment_with_gpus()))


def _rank_main(pipe, function, args, kwargs, rank, world_size, port, gpu):
    import torch

    import colossal_lite

    try:
        torch.set_num_threads(1)
        if gpu == "fake":
            from tools import fake_device

            fake_device.install()
        if port is not None:
            backend = "gloo" if gpu == "gloo" else "nccl"
            colossal_lite.launch(rank, world_size, "localhost", port, backend, verbose=False, timeout=60)
        pipe.send_bytes(pickle.dumps((True, function(*args, **kwargs))))
    except BaseException:
        pipe.send_bytes(pickle.dumps((False, traceback.format_exc())))
    # Leaving early would take the store and the connections from ranks that still need them.
    pipe.poll(600)
    os._exit(0)


def start_ranks(world_size, function, *args, gpu=None, launch=True, **kwargs):
    """Returns a (process, pipe) pair for each rank. The caller ends them with `stop_ranks`.

    `gpu` is the backend of ranks that compute on GPUs, or "fake" for the fake device.
    """
    from colossal_lite.testing import free_port

    is_real = gpu not in (None, "fake")
    context = multiprocessing.get_context("spawn") if is_real else _FORKING
    port, ranks = free_port() if launch else None, []
    for rank in range(world_size):
        ours, theirs = context.Pipe()
        arguments = (theirs, function, args, kwargs, rank, world_size, port, gpu)
        process = context.Process(target=_rank_main, args=arguments, name=str(rank))
        with mock.patch.dict(os.environ, _environment_with_gpus() if is_real else os.environ.copy(), clear=True):
            process.start()
        theirs.close()
        ranks.append((process, ours))
    return ranks


def stop_ranks(ranks):
    for process, _ in ranks:
        process.kill()
    for process, pipe in ranks:
        process.join()
        pipe.close()


def run_ranks(world_size, function, *args, timeout=180, gpu=None, **kwargs):
    """Calls the module-level `function` on each rank and returns the results by rank. A hang is a failure."""
    ranks = start_ranks(world_size, function, *args, gpu=gpu, **kwargs)
    waiting = {pipe: rank for rank, (_, pipe) in enumerate(ranks)}
    results, deadline = {}, time.monotonic() + timeout
    try:
        while waiting:
            ready = wait(list(waiting), max(deadline - time.monotonic(), 0))
            if not ready:
                pytest.fail(f"ranks {sorted(waiting.values())} hung for {timeout} s", pytrace=False)
            for pipe in ready:
                rank = waiting.pop(pipe)
                try:
                    succeeded, results[rank] = pickle.loads(pipe.recv_bytes())
                except EOFError:
                    succeeded, results[rank] = False, "the process died"
                if not succeeded:
                    pytest.fail(f"rank {rank} of {world_size}:\n{results[rank]}", pytrace=False)
    finally:
        stop_ranks(ranks)
    return [results[rank] for rank in range(world_size)]


def run_unlaunched(count, function, *args, **kwargs):
    """Like `run_ranks`, but the processes start without a process group, as under plain `python`."""
    return run_ranks(count, function, *args, launch=False, **kwargs)


def process_index():
    """Which of `run_unlaunched`'s processes this is."""
    return int(multiprocessing.current_process().name)


def relative_error(actual, expected):
    actual, expected = actual.detach().double().cpu(), expected.detach().double().cpu()
    assert actual.shape == expected.shape
    return ((actual - expected).norm() / expected.norm().clamp_min(1e-300)).item()
