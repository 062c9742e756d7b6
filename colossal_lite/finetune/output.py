"""The output folder: whose it is, and its small files."""

import json
import os
from contextlib import ExitStack
from pathlib import Path
from typing import Any

from ..disk import locked, replace_file
from ..errors import UserError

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
        try:
            earlier = json.loads(self.run_file.read_bytes())["settings"]
        except (OSError, ValueError, LookupError, TypeError):
            small_files = (self.metrics, self.run_file, self.folder / "loss.svg")
            if found := [*results, *filter(Path.exists, small_files)]:
                raise UserError(
                    f"{found[0]} isn't from a run that finetune can resume. Choose another --output."
                ) from None
            return
        changed = [name for name, value in identity.items() if earlier.get(name, value) != value]
        changes = [f"{name} was {earlier[name]}, now {identity[name]}" for name in changed]
        if changes and results:
            raise UserError(
                f"{self.folder} holds a run with other settings or data: {'; '.join(changes)}. Nothing was changed. "
                "Use the same ones to resume it, or choose another --output."
            )

    def claim(self, until: ExitStack) -> None:
        try:
            until.enter_context(locked(self.folder, wait=False))
        except BlockingIOError:
            raise UserError(f"Another run is writing to {self.folder}. Choose another --output.") from None

    def write_json(self, name: str, content: dict[str, Any]) -> None:
        replace_file(self.folder / name, (json.dumps(content, indent=2) + "\n").encode())
