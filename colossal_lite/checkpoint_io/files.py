"""One file of tensors, in torch's format or safetensors: checked when read, and never run as code."""

import io
import pickle
import zipfile
from pathlib import Path
from typing import Any

import numpy as np
import safetensors
import safetensors.torch
import torch
import xxhash
from torch import Tensor

from .._compat import tree_map_only

_CHECKSUM_KEY = "colossal_lite.xxh3"


class DamagedFileError(ValueError):
    pass


def raw_bytes(tensor: Tensor) -> memoryview:
    """The memory of a contiguous CPU tensor."""
    return tensor.reshape(-1).view(torch.uint8).numpy().data if tensor.numel() else memoryview(bytearray())


def plain_data(value: Any, what: str) -> Tensor:
    """`value` as bytes that `from_plain_data` is sure to read back."""
    buffer = io.BytesIO()
    try:
        torch.save(tree_map_only(np.generic, lambda number: number.item(), value), buffer)
        encoded = torch.frombuffer(bytearray(buffer.getbuffer()), dtype=torch.uint8)
        from_plain_data(encoded)
    except (pickle.PickleError, AttributeError, TypeError) as error:
        raise TypeError(
            f"{what} holds an object that could only be loaded by running code. Use numbers, strings, tensors, "
            "and lists or dicts of them."
        ) from error
    return encoded


def from_plain_data(encoded: Tensor) -> Any:
    return torch.load(io.BytesIO(raw_bytes(encoded)), map_location="cpu", weights_only=True)


def write_file(path: Path, content: Any, use_safetensors: bool) -> None:
    if not use_safetensors:
        # Through a Python file, so that a full disk is reported as what it is.
        with path.open("wb") as file:
            try:
                torch.save(content, file)
            except RuntimeError as error:
                raise error.__context__ if isinstance(error.__context__, OSError) else error from None
        return
    if others := [name for name, value in content.items() if not isinstance(value, Tensor)]:
        raise TypeError(f"safetensors stores only tensors, and {others[0]} isn't one. Pass use_safetensors=False.")
    seen: set[int] = set()
    tensors = {}
    for name, tensor in content.items():
        tensors[name] = tensor.clone() if tensor.data_ptr() in seen else tensor.contiguous()
        seen.add(tensor.data_ptr())
    safetensors.torch.save_file(tensors, path, {"format": "pt", _CHECKSUM_KEY: _checksum(tensors)})


def read_file(path: Path, verify: bool = True) -> Any:
    """The tensors are mapped, so only the pages that are used get read."""
    with path.open("rb") as file:
        start = file.read(9)
    try:
        if start[8:] == b"{" and not start.startswith(b"PK\x03\x04"):
            return _read_safetensors(path, verify)
        is_zip = start.startswith(b"PK")
        if is_zip and verify:
            with zipfile.ZipFile(path) as archive:
                # torch can be told to leave the checksums at zero.
                if any(member.CRC for member in archive.infolist()) and (damaged := archive.testzip()):
                    raise ValueError(f"the checksum of {damaged} doesn't match")
        with path.open("rb") as file:
            # Given a name, torch.load would go by its ending.
            by_name = is_zip and path.suffix != ".safetensors"
            return torch.load(path if by_name else file, map_location="cpu", weights_only=True, mmap=by_name)
    except pickle.UnpicklingError as error:
        raise DamagedFileError(
            f"{path} is damaged, or holds objects that could only be loaded by running code from it. If you trust "
            "it, load it with torch.load and save its tensors alone."
        ) from error
    except MemoryError:
        raise
    except Exception as error:
        raise DamagedFileError(f"{path} is damaged or cut short: {error}") from error


def _read_safetensors(path: Path, verify: bool) -> dict[str, Tensor]:
    with safetensors.safe_open(path, "pt") as file:
        tensors = {name: file.get_tensor(name) for name in file.offset_keys()}
        expected = (file.metadata() or {}).get(_CHECKSUM_KEY)
    if verify and expected not in (None, expected and _checksum(tensors)):
        raise ValueError("its checksum doesn't match")
    return tensors


def _checksum(tensors: dict[str, Tensor]) -> str:
    digest = xxhash.xxh3_64()
    for name, tensor in sorted(tensors.items()):
        digest.update(f"{name} {tensor.dtype} {list(tensor.shape)}".encode())
        digest.update(raw_bytes(tensor))
    return digest.hexdigest()
