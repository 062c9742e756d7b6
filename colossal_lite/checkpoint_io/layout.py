"""Size-limited files with an index, named as ColossalAI and transformers name them."""

import json
import re
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ..peers import Peers
from .atomic import Staging, staging
from .files import DamagedFileError, write_file
from .gather import Entry, fetch_all


@dataclass(frozen=True)
class FileNames:
    stem: str
    suffix: str
    prefix: str | None = None

    def __post_init__(self) -> None:
        if self.prefix and not re.fullmatch(r"[^/\\\0]+", self.prefix):
            raise ValueError(f"prefix is part of a file name, and can't be a path: got {self.prefix!r}.")

    @property
    def tag(self) -> str:
        return f".{self.prefix}" if self.prefix else ""

    @property
    def index(self) -> str:
        return f"{self.stem}{self.suffix}.index{self.tag}.json"

    @property
    def groups(self) -> str:
        return f"{self.stem}_group{self.tag}{self.suffix}"

    def shard(self, number: int) -> str:
        return f"{self.stem}{self.tag}-{number:05d}{self.suffix}"

    def present_in(self, folder: Path) -> list[str]:
        """The files of an earlier save under these names."""
        try:
            listed = set(read_index(folder / self.index)["weight_map"].values())
        except (OSError, ValueError):
            listed = set()
        return [self.index, *listed & {self.shard(number + 1) for number in range(len(listed))}]


def model_names(prefix: str | None = None) -> tuple[FileNames, FileNames]:
    """safetensors first, as transformers prefers it."""
    return FileNames("model", ".safetensors", prefix), FileNames("pytorch_model", ".bin", prefix)


def optimizer_names(prefix: str | None = None) -> FileNames:
    return FileNames("pytorch_optim", ".bin", prefix)


@contextmanager
def staging_on_rank_zero(folder: Path, label: str, peers: Peers) -> Iterator[Staging | None]:
    with ExitStack() as stack:
        with peers.waiting_for_rank_zero():
            stage = stack.enter_context(staging(folder, label)) if peers.rank == 0 else None
        yield stage
        with peers.waiting_for_rank_zero():
            stack.close()


def save_one_file(path: Path, content: Entry, use_safetensors: bool, peers: Peers) -> None:
    with staging_on_rank_zero(path.parent, path.name[:100], peers) as stage:
        values = content.fetch(peers)
        with peers.waiting_for_rank_zero():
            if path.is_dir():
                raise IsADirectoryError(f"{path} is a folder. Give a file name, or pass shard=True.")
            if stage is not None:
                write_file(stage.path / path.name, values, use_safetensors)
                stage.commit()


def save_shards(
    folder: Path,
    names: FileNames,
    entries: dict[Any, Entry],
    megabytes: float,
    peers: Peers,
    write_beside: Callable[[Path], dict[str, Any]],
    rivals: tuple[FileNames, ...] = (),
) -> None:
    """`write_beside(folder)` adds files and returns index metadata. An earlier save under `rivals` is replaced too."""
    weight_map: dict[str, str] = {}
    with staging_on_rank_zero(folder, ("optimizer" if not rivals else "model") + names.tag, peers) as stage:
        for number, keys in enumerate(_split(entries, megabytes * 2**20), start=1):
            values = fetch_all({key: entries[key] for key in keys}, peers)
            weight_map |= dict.fromkeys(map(str, keys), names.shard(number))
            with peers.waiting_for_rank_zero():
                if stage is not None:
                    write_file(stage.path / names.shard(number), values, names.suffix == ".safetensors")
            del values
        with peers.waiting_for_rank_zero():
            if stage is not None:
                metadata = {"total_size": sum(entry.size for entry in entries.values()), **write_beside(stage.path)}
                index = json.dumps({"metadata": metadata, "weight_map": weight_map}, indent=2)
                (stage.path / names.index).write_text(index + "\n", encoding="utf-8")
                stage.commit(name for earlier in (names, *rivals) for name in earlier.present_in(folder))


def _split(entries: dict[Any, Entry], limit: float) -> list[list[Any]]:
    groups: list[list[Any]] = [[]]
    size = 0
    for key, entry in entries.items():
        if groups[-1] and size + entry.size > limit:
            groups.append([])
            size = 0
        groups[-1].append(key)
        size += entry.size
    return groups


def locate(path: Path, candidates: tuple[FileNames, ...]) -> Path:
    """The file or index that a load of `path` means."""
    if not path.exists():
        raise FileNotFoundError(f"There is no checkpoint at {path}.")
    if not path.is_dir():
        return path
    for names in candidates:
        for name in (names.stem + names.suffix, names.index):
            if (path / name).exists():
                return path / name
    found = sorted(
        f for names in candidates for f in path.glob(f"{names.stem}{names.suffix}.index.*.json") if f.exists()
    )
    if len(found) == 1:
        return found[0]
    if found:
        raise ValueError(f"{path} holds several checkpoints. Pass one index: {', '.join(f.name for f in found)}.")
    is_adapter = (path / "adapter_config.json").exists()
    hint = " It holds an adapter: pass it to enable_lora(pretrained_dir=...)." if is_adapter else ""
    raise FileNotFoundError(f"{path} has no {' or '.join(names.index for names in candidates)}.{hint}")


def read_index(path: Path) -> dict[str, Any]:
    try:
        index = json.loads(path.read_bytes())
    except (ValueError, RecursionError) as error:
        raise DamagedFileError(f"{path} is damaged: {error}") from error
    weight_map = index.get("weight_map") if isinstance(index, dict) else None
    if not isinstance(weight_map, dict) or not all(isinstance(name, str) for name in weight_map.values()):
        raise DamagedFileError(f"{path} isn't an index: it needs a weight_map of file names.")
    return index


def file_beside(index: Path, name: str) -> Path:
    path = index.parent / name
    real = path.resolve()
    # In Hugging Face's cache the index and its files are all links into one other folder.
    is_inside = real.is_relative_to(index.parent.resolve()) or real.parent == index.resolve().parent
    if Path(name).is_absolute() or ".." in Path(name).parts or not is_inside:
        raise ValueError(f"{index} points outside its folder, to {name!r}. Keep a checkpoint's files together.")
    if not path.is_file():
        raise FileNotFoundError(f"{path} is missing, though {index.name} lists it.")
    return path


def listed_files(source: Path) -> dict[Path, set[str] | None]:
    """The files behind `source`, each with the keys that an index promises for it."""
    if source.suffix != ".json":
        return {source: None}
    keys: dict[str, set[str]] = {}
    for key, name in read_index(source)["weight_map"].items():
        keys.setdefault(name, set()).add(key)
    return {file_beside(source, name): promised for name, promised in keys.items()}


def require_promised(path: Path, content: Any, promised: set[str] | None) -> None:
    if not isinstance(content, dict):
        raise ValueError(f"{path} holds a {type(content).__name__}, not a state dict.")
    if absent := sorted((promised or set()) - set(map(str, content))):
        raise DamagedFileError(f"{path} lacks {absent[0]}, which its index lists. The files are of different saves.")
