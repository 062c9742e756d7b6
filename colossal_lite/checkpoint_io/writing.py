"""Writes portable files on rank 0, which holds one of them in memory at a time. All appear at once, or none."""

import json
import re
from collections.abc import Callable, Iterable
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ..disk import staging
from ..distributed.peers import Peers
from .files import write_file
from .gather import Entry, joined
from .layout import FileNames, read_index


@dataclass
class Save:
    """Call it on every rank. `finish` may add files to the folder that it gets, and returns names to remove."""

    folder: Path
    label: str
    files: dict[str, Entry]
    use_safetensors: bool = False
    finish: Callable[[Path], Iterable[str]] = lambda _: ()

    def __call__(self, peers: Peers) -> None:
        with ExitStack() as stack:
            stage = peers.on_rank_zero(lambda: stack.enter_context(staging(self.folder, self.label)))
            for name, entry in self.files.items():
                peers.on_rank_zero(write_file, stage and stage.path / name, entry.fetch(peers), self.use_safetensors)
            peers.on_rank_zero(lambda: stage.commit(self.finish(stage.path)))
            peers.on_rank_zero(stack.close)


def one_file(path: Path, content: Entry, use_safetensors: bool = False) -> Save:
    if path.is_dir():
        raise IsADirectoryError(f"{path} is a folder. Give a file name, or pass shard=True.")
    return Save(path.parent, path.name[:100], {path.name: content}, use_safetensors)


@dataclass(frozen=True)
class Destination:
    """The arguments that `save_model` and `save_optimizer` share."""

    path: Path
    shard: bool = True
    gather_dtensor: bool = True
    prefix: str | None = None
    size_per_shard: float = 1024
    use_async: bool = False

    def __post_init__(self) -> None:
        if not self.gather_dtensor:
            raise ValueError("Portable files hold whole tensors. With save_checkpoint(), each rank writes its own.")
        if self.prefix and not self.shard:
            raise ValueError("prefix names the files in a folder. Pass shard=True, or put it in the file's name.")
        if self.prefix and not re.fullmatch(r"[^/\\\0]+", self.prefix):
            raise ValueError(f"prefix is part of a file name, and can't be a path: got {self.prefix!r}.")
        if not self.size_per_shard > 0:
            raise ValueError(f"size_per_shard is in MB and must be positive, got {self.size_per_shard}.")

    @property
    def tag(self) -> str:
        return f".{self.prefix}" if self.prefix else ""

    def in_shards(
        self, label: str, formats: list[FileNames], entries: dict[Any, Entry], write_beside: Callable[[Path], Any]
    ) -> Save:
        """In the first of `formats`, replacing a save in any. `write_beside` adds files and returns index metadata."""
        names, groups, size = formats[0], [dict[Any, Entry]()], 0
        for key, entry in entries.items():
            if groups[-1] and size + entry.size > self.size_per_shard * 2**20:
                groups, size = [*groups, {}], 0
            groups[-1][key], size = entry, size + entry.size
        files = {names.shard(number): group for number, group in enumerate(groups, start=1)}

        def write_index(staged: Path) -> list[str]:
            metadata = {"total_size": joined(entries).size, **(write_beside(staged) or {})}
            index = {"metadata": metadata, "weight_map": {str(key): name for name in files for key in files[name]}}
            (staged / names.index).write_text(json.dumps(index, indent=2) + "\n", encoding="utf-8")
            return [name for earlier in formats for name in _saved_under(earlier, self.path)]

        contents = {name: joined(group) for name, group in files.items()}
        return Save(self.path, label + self.tag, contents, names.suffix == ".safetensors", write_index)


def _saved_under(names: FileNames, folder: Path) -> list[str]:
    listed = set()
    with suppress(OSError, ValueError):
        listed = set(read_index(folder / names.index)["weight_map"].values())
    return [names.index, *listed & {names.shard(number + 1) for number in range(len(listed))}]
