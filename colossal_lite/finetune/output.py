"""The output folder: whose it is, and its small files."""

import errno
import fcntl
import json
import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from .errors import UserError

_RESULTS = ("adapter", "model", "merged", "summary.json")


class Output:
    def __init__(self, folder: str) -> None:
        self.folder = Path(folder).expanduser()
        self.checkpoints = self.folder / "checkpoints"
        self.metrics = self.folder / "metrics.jsonl"
        self.run_file = self.folder / "run.json"

    def check_writable(self) -> None:
        nearest = next(path for path in (self.folder, *self.folder.absolute().parents) if path.exists())
        if not nearest.is_dir() or not os.access(nearest, os.W_OK | os.X_OK):
            raise UserError(f"Can't write to --output {self.folder}: {nearest} is not a writable folder.")

    def check_continues(self, identity: dict[str, Any]) -> None:
        """Refuses to write over anything but an earlier part of the same run, or a run that saved nothing."""
        results = [self.folder / name for name in _RESULTS if (self.folder / name).exists()]
        results += self.checkpoints.glob("step-*")
        earlier = self.read_json("run.json")
        if earlier is None or "settings" not in earlier:
            if found := [
                *results,
                *(path for path in (self.metrics, self.run_file, self.folder / "loss.svg") if path.exists()),
            ]:
                raise UserError(f"{found[0]} isn't from a run that finetune can resume. Choose another --output.")
            return
        changes = [
            f"{name} was {earlier['settings'][name]}, now {value}"
            for name, value in identity.items()
            if earlier["settings"].get(name, value) != value
        ]
        if changes and results:
            raise UserError(
                f"{self.folder} holds a run with other settings or data: {'; '.join(changes)}. Nothing was changed. "
                "Use the same ones to resume it, or choose another --output."
            )

    @contextmanager
    def claimed(self) -> Iterator[None]:
        self.folder.mkdir(parents=True, exist_ok=True)
        descriptor = os.open(self.folder, os.O_RDONLY)
        try:
            try:
                fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except OSError as error:
                # Any other error means a file system without locks.
                if error.errno == errno.EWOULDBLOCK:
                    raise UserError(f"Another run is writing to {self.folder}. Choose another --output.") from None
            yield
        finally:
            os.close(descriptor)

    def read_json(self, name: str) -> dict[str, Any] | None:
        try:
            content = json.loads((self.folder / name).read_bytes())
        except (OSError, ValueError):
            return None
        return content if isinstance(content, dict) else None

    def write_json(self, name: str, content: dict[str, Any]) -> None:
        self.write_text(name, json.dumps(content, indent=2) + "\n")

    def write_text(self, name: str, text: str) -> None:
        path = self.folder / name
        aside = path.with_name(f".{path.name}.writing")
        with aside.open("w", encoding="utf-8") as file:
            file.write(text)
            file.flush()
            os.fsync(file.fileno())
        aside.replace(path)
