"""Flushing, locking, and replacing one file."""

import errno
import fcntl
import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path


@contextmanager
def _opened(path: Path) -> Iterator[int]:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        yield descriptor
    finally:
        os.close(descriptor)


def flush(path: Path) -> None:
    """Puts a file's bytes, or a folder's entries, on the disk."""
    with _opened(path) as descriptor:
        try:
            os.fsync(descriptor)
        except OSError as error:
            # Some network file systems can't sync a folder.
            if not (path.is_dir() and error.errno in (errno.EINVAL, errno.EOPNOTSUPP)):
                raise


@contextmanager
def locked(folder: Path, wait: bool) -> Iterator[None]:
    """Makes the folder if need be. Without `wait`, raises BlockingIOError if another process holds it."""
    folder.mkdir(parents=True, exist_ok=True)
    with _opened(folder) as descriptor:
        try:
            fcntl.flock(descriptor, fcntl.LOCK_EX | (0 if wait else fcntl.LOCK_NB))
        except OSError as error:
            # Any other error means a file system without locks.
            if isinstance(error, BlockingIOError):
                raise
        yield


def replace_file(path: Path, content: bytes) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    aside = path.with_name(f".{path.name}.writing")
    aside.write_bytes(content)
    flush(aside)
    aside.replace(path)
