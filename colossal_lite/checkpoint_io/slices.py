"""Storage for torch.distributed.checkpoint: a file of raw bytes a rank, and a JSON manifest with checksums.

torch plans who writes and reads which slice. Its own storage isn't used, because that unpickles its metadata.
"""

import json
import math
import os
import warnings
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
import torch.distributed.checkpoint as dcp
import xxhash
from torch import Tensor
from torch.distributed.checkpoint.metadata import ChunkStorageMetadata, TensorProperties
from torch.distributed.checkpoint.storage import WriteResult
from torch.futures import Future

from ..peers import Peers
from .files import DamagedFileError, raw_bytes

FORMAT = 1
MANIFEST = "checkpoint.json"
DATA_FILES = "rank-[0-9][0-9][0-9][0-9][0-9].data"
_READ_SIZE = 1 << 20


def write_slices(folder: Path, tensors: dict[str, Tensor], description: dict[str, Any], peers: Peers) -> None:
    """Every rank writes its part; rank 0 then writes the manifest. An error on one rank is raised on all."""
    planner = dcp.DefaultSavePlanner(flatten_state_dict=False, flatten_sharded_tensors=False)
    with _plain_errors():
        dcp.save(
            tensors,
            storage_writer=_Writer(folder, description),
            planner=planner,
            process_group=peers.side_group,
            no_dist=peers.size == 1,
        )


def read_slices(folder: Path, manifest: dict[str, Any], tensors: dict[str, Tensor]) -> None:
    """Fills this rank's part of each of `tensors`, without the other ranks."""
    planner = dcp.DefaultLoadPlanner(flatten_state_dict=False, flatten_sharded_tensors=False)
    with _plain_errors():
        dcp.load(tensors, storage_reader=_Reader(folder, manifest, tensors), planner=planner, no_dist=True)


def read_manifest(folder: Path) -> dict[str, Any]:
    """Also checks that each file is there, at its full size."""
    path = folder / MANIFEST
    try:
        text = path.read_bytes()
        manifest = json.loads(text)["checkpoint"]
    except (FileNotFoundError, ValueError, LookupError, TypeError, RecursionError) as error:
        raise DamagedFileError(f"{path} is missing or damaged: {error}") from error
    if _sealed(manifest) != text:
        raise DamagedFileError(f"{path} is damaged: its checksum doesn't match")
    if manifest["format"] > FORMAT:
        raise RuntimeError(
            f"{folder} is in format {manifest['format']}, from a newer colossal_lite. Upgrade to read it."
        )
    listed = {piece["file"] for tensor in manifest["tensors"].values() for piece in tensor["slices"]}
    for name in listed | set(manifest["files"]):
        if name not in manifest["files"] or Path(name).name != name or not Path(name).match(DATA_FILES):
            raise DamagedFileError(f"{path} points outside its checkpoint, to {name!r}")
        size = (folder / name).stat().st_size if (folder / name).is_file() else None
        if size != (expected := manifest["files"][name]["size"]):
            state = "is missing" if size is None else f"has {size} bytes, not {expected}: it is truncated or damaged"
            raise DamagedFileError(f"{folder / name} {state}")
    return manifest


def verify_share(folder: Path, manifest: dict[str, Any], peers: Peers) -> None:
    """Checks the checksums of this rank's share of the files."""
    buffer = memoryview(bytearray(_READ_SIZE))
    for name in sorted(manifest["files"])[peers.rank :: peers.size]:
        digest = xxhash.xxh3_64()
        with (folder / name).open("rb", buffering=0) as file:
            while count := file.readinto(buffer):
                digest.update(buffer[:count])
        if digest.hexdigest() != manifest["files"][name]["xxh3"]:
            raise DamagedFileError(f"{folder / name} is damaged: its checksum doesn't match")


def shape_and_dtype(manifest: dict[str, Any], key: str) -> tuple[torch.Size, torch.dtype]:
    entry = manifest["tensors"][key]
    if not isinstance(dtype := vars(torch).get(entry["dtype"]), torch.dtype):
        raise DamagedFileError(f"{key} has the unknown dtype {entry['dtype']!r}")
    return torch.Size(entry["shape"]), dtype


def _sealed(manifest: Any) -> bytes:
    body = json.dumps(manifest, separators=(",", ":")).encode()
    return b'{"xxh3":"%s","checkpoint":%s}' % (xxhash.xxh3_64_hexdigest(body).encode(), body)


@contextmanager
def _plain_errors() -> Iterator[None]:
    """torch wraps the cause in an error that `except Exception` doesn't catch."""
    try:
        # Not undone afterwards: catch_warnings() isn't safe in the thread of an asynchronous save.
        warnings.filterwarnings("ignore", "torch.distributed is disabled, unavailable or uninitialized")
        yield
    except dcp.CheckpointException as failure:
        rank, (cause, _) = min(failure.failures.items(), key=lambda item: item[0])
        cause.add_note(f"This happened on rank {rank}.")
        raise cause from None


def _done(result: Any) -> Future:
    future: Future = Future()
    future.set_result(result)
    return future


class _Storage:
    """The parts of torch's two interfaces that have nothing to do here."""

    def reset(self, checkpoint_id: Any = None) -> None:
        pass

    def prepare_local_plan(self, plan: Any) -> Any:
        return plan

    def prepare_global_plan(self, plans: list[Any]) -> list[Any]:
        return plans

    @classmethod
    def validate_checkpoint_id(cls, checkpoint_id: Any) -> bool:
        return True


class _Writer(_Storage, dcp.StorageWriter):
    def __init__(self, folder: Path, description: dict[str, Any]) -> None:
        self._folder, self._description = folder, description

    def set_up_storage_writer(self, is_coordinator: bool, *args: Any, **kwargs: Any) -> None:
        self._name = f"rank-{kwargs['rank']:05d}.data"

    def write_data(self, plan: dcp.SavePlan, planner: dcp.SavePlanner) -> Future[list[WriteResult]]:
        digest, results = xxhash.xxh3_64(), []
        with (self._folder / self._name).open("wb") as file:
            for item in plan.items:
                content = raw_bytes(planner.resolve_data(item).detach().cpu().contiguous())  # type: ignore[union-attr]
                results.append(WriteResult(item.index, len(content), {"file": self._name, "at": file.tell()}))
                digest.update(content)
                file.write(content)
            file.flush()
            os.fsync(file.fileno())
            summary = {"size": file.tell(), "xxh3": digest.hexdigest()}
        return _done([*results, WriteResult(None, 0, {self._name: summary})])  # type: ignore[arg-type]

    def finish(self, metadata: dcp.Metadata, results: list[list[WriteResult]]) -> None:
        # If the process group is gone, torch carries on as though each rank were the only one.
        if len(results) != self._description["ranks"]:
            raise RuntimeError("The process group was destroyed during a save, so it was not committed.")
        files = {name: summary for written in results for name, summary in written[-1].storage_data.items()}
        places = {(r.index.fqn, r.index.offset): r.storage_data for written in results for r in written[:-1]}
        tensors = {}
        for key, stored in metadata.state_dict_metadata.items():
            if isinstance(stored, dcp.TensorStorageMetadata):
                slices = [
                    {"offset": list(chunk.offsets), "shape": list(chunk.sizes), **places[key, chunk.offsets]}
                    for chunk in stored.chunks
                    if math.prod(chunk.sizes)
                ]
                dtype = str(stored.properties.dtype).removeprefix("torch.")
                tensors[key] = {"dtype": dtype, "shape": list(stored.size), "slices": slices}
        with (self._folder / MANIFEST).open("wb") as file:
            file.write(_sealed({"format": FORMAT, **self._description, "files": files, "tensors": tensors}))
            file.flush()
            os.fsync(file.fileno())


class _Reader(_Storage, dcp.StorageReader):
    def __init__(self, folder: Path, manifest: dict[str, Any], keys: Any) -> None:
        self._folder, self._manifest, self._keys = folder, manifest, keys

    def read_metadata(self, *args: Any, **kwargs: Any) -> dcp.Metadata:
        stored: dict[str, Any] = {}
        for key in self._keys:
            shape, dtype = shape_and_dtype(self._manifest, key)
            slices = self._manifest["tensors"][key]["slices"]
            if sum(math.prod(piece["shape"]) for piece in slices) != shape.numel():
                raise DamagedFileError(f"{self._folder / MANIFEST} lists only a part of {key}")
            chunks = [ChunkStorageMetadata(torch.Size(piece["offset"]), torch.Size(piece["shape"])) for piece in slices]
            stored[key] = dcp.TensorStorageMetadata(TensorProperties(dtype), shape, chunks)
        return dcp.Metadata(stored)

    def set_up_storage_reader(self, metadata: dcp.Metadata, is_coordinator: bool, *args: Any, **kwargs: Any) -> None:
        pass

    def read_data(self, plan: dcp.LoadPlan, planner: dcp.LoadPlanner) -> Future[None]:
        by_file = defaultdict(list)
        for item in (item for item in plan.items if math.prod(item.lengths)):
            piece = self._manifest["tensors"][item.storage_index.fqn]["slices"][item.storage_index.index]
            by_file[piece["file"]].append((piece["at"], item))
        for name, items in by_file.items():
            with (self._folder / name).open("rb") as file:
                for at, item in sorted(items, key=lambda pair: pair[0]):
                    _, dtype = shape_and_dtype(self._manifest, item.storage_index.fqn)
                    target = planner.resolve_tensor(item).detach()
                    is_direct = target.is_cpu and target.dtype == dtype and target.is_contiguous()
                    values = target if is_direct else torch.empty(item.lengths, dtype=dtype, device="cpu")
                    # Slices are whole rows, so any overlap of two is one run of bytes.
                    first_row = item.storage_offsets[0] if item.storage_offsets else 0
                    file.seek(at + first_row * math.prod(item.lengths[1:]) * dtype.itemsize)
                    if file.readinto(raw_bytes(values)) != values.nbytes:
                        raise DamagedFileError(f"{self._folder / name} ends inside {item.storage_index.fqn}")
                    if not is_direct:
                        target.copy_(values)
        return _done(None)
