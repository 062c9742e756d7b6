"""Tells one frozen base from another, however it is sharded and whichever device quantized it."""

import math
import struct
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from ..accelerator import get_accelerator
from ..digest import partial_digest
from ..distributed import shards
from ..distributed.stages import Absent, stage_peers
from ..quantization.layers import QuantizedWeight
from .gather import plain_values


def describe_base(tensors: dict[str, Tensor], layers: dict[str, QuantizedWeight]) -> dict[str, dict[str, str]]:
    """`base` has a fingerprint of each tensor; `sources` has, for codes and scales, one of the weight they stand for.

    Every rank must call this, and all get the same answer.
    """
    held = {name: tensor for name, tensor in tensors.items() if not isinstance(tensor, Absent)}
    stages = stage_peers(tensors.values()).gather(_describe_held(held, layers))
    return {part: {name: value for stage in stages for name, value in stage[part].items()} for part in stages[0]}


def _describe_held(tensors: dict[str, Tensor], layers: dict[str, QuantizedWeight]) -> dict[str, dict[str, str]]:
    digests = _summed_over_shards(tensors, _local_digest)
    # Doubly quantized scales hang on their mean, whose last bit depends on the device. The mean stands for them.
    means = _summed_over_shards({n: t for n, t in tensors.items() if n.endswith(".nested_scales")}, _first_value)
    base = {name: _fingerprint(tensor.dtype, tensor.shape, digests[name]) for name, tensor in tensors.items()}
    for name, bits in means.items():
        mean = struct.unpack("f", struct.pack("i", bits))[0]
        base[name] = _fingerprint(tensors[name].dtype, tensors[name].shape, f"~{mean}")

    sources: dict[str, str] = {}
    origins = {path: layer.origin for path, layer in layers.items() if layer.origin is not None}
    values = torch.stack([origin.digests for origin in origins.values()]).tolist() if origins else []
    for (path, origin), (weight, *made) in zip(origins.items(), values, strict=True):
        layer = layers[path]
        names = [f"{path}.{layer.codes_name}", f"{path}.{layer.scales_name}"]
        # Not so if they have been written to since.
        if [digests.get(name) for name in names] == made:
            sources |= dict.fromkeys(names, _fingerprint(origin.dtype, layer.shape, weight))
    return {"base": base, "sources": sources}


def fingerprint_of(layer: Any) -> str:
    """Of the weight that a layer was quantized from."""
    return _fingerprint(layer.origin.dtype, layer.shape, int(layer.origin.digests[0]))


def require_same_base(folder: Path, manifest: dict[str, Any], here: dict[str, Any], saved_on_gpu: bool) -> None:
    """Codes may differ if they come from the same weight: devices round differently."""
    sources = manifest.get("sources", {})
    differing = [
        name
        for name in {**here["base"], **manifest["base"]}
        if not _same(here["base"].get(name), manifest["base"].get(name))
        and not (name in sources and sources[name] == here["sources"].get(name))
    ]
    if not differing:
        return
    has_moved = saved_on_gpu != (get_accelerator().name != "cpu")
    only_codes = here["base"].keys() == manifest["base"].keys() and all(name.endswith("_codes") for name in differing)
    if "sources" not in manifest and has_moved and only_codes:
        warnings.warn(
            f"{folder} knows its base only as another kind of device quantized it. The scales and the other weights "
            "match, so it is taken to be the same base.",
            stacklevel=5,
        )
        return
    name = differing[0]
    raise RuntimeError(
        f"{folder} was trained on another base model: {len(differing)} frozen tensors differ, such as {name} "
        f"({manifest['base'].get(name, 'absent')} there, {here['base'].get(name, 'absent')} here). Load the same "
        "model, in the same dtype and with the same quantization."
    )


def _fingerprint(dtype: torch.dtype, shape: tuple[int, ...], digest: int | str) -> str:
    digest = f"{digest % 2**64:016x}" if isinstance(digest, int) else digest
    return f"{str(dtype).removeprefix('torch.')}{list(shape)} {digest}"


def _same(first: str | None, second: str | None) -> bool:
    if first is None or second is None or "~" not in first or "~" not in second:
        return first == second
    (layout, mean), (other_layout, other_mean) = first.split("~"), second.split("~")
    return layout == other_layout and math.isclose(float(mean), float(other_mean), rel_tol=1e-5)


def _summed_over_shards(tensors: dict[str, Tensor], measure: Callable[[Tensor], Tensor]) -> dict[str, int]:
    device = get_accelerator().get_current_device()
    totals: dict[str, int] = {}
    for groups, like in {shards.shard_groups(tensor): tensor for tensor in tensors.values()}.items():
        members = {name: tensor for name, tensor in tensors.items() if shards.shard_groups(tensor) == groups}
        sums = torch.stack([measure(tensor).to(device) for tensor in members.values()])
        totals |= zip(members, shards.reduce_over_shards(sums, like).tolist(), strict=True)
    return totals


def _first_value(tensor: Tensor) -> Tensor:
    return shards.local(tensor)[: int(shards.first_element(tensor) == 0)].sum(dtype=torch.int64)


def _local_digest(tensor: Tensor) -> Tensor:
    part = plain_values(shards.local(tensor))
    if part.shape[1:] == tensor.shape[1:]:
        return partial_digest(part.reshape(-1), shards.first_element(tensor))
    # Not one run of the whole. Zeros add nothing to a digest, so they fill the gaps.
    padded = part.new_zeros(tensor.shape)
    padded[shards.local_region(tensor)] = part
    return partial_digest(padded.view(-1), 0)
