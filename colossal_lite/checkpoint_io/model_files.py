"""A model as portable files: whole tensors, whatever the plugin and the rank count."""

import copy
import re
import warnings
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

from torch import Tensor

from ..distributed import shards
from ..distributed.peers import Peers
from ..distributed.stages import Absent
from ..quantization.convert import quantized_layers
from ..quantization.layers import QuantizedWeight
from ..transforms.structure import is_peft_model, is_pretrained_model
from . import layout, nf4_tensors
from .casting import cast, check_dtype, weight_dtypes
from .copies import on_meta, skeleton
from .gather import Entry, entry_of, joined
from .model_state import PEFT_PREFIX, ModelState, describe_mismatch, is_adapter_weight, name_in_base
from .writing import Destination, one_file


def prepare_save(
    state: ModelState, target: Destination, use_safetensors: bool, dtype: Any, peers: Peers
) -> Callable[[Peers], None]:
    check_dtype(dtype)
    first_names = state.first_names()
    distinct = {name: entry_of(state.values[name], peers, target.use_async) for name in set(first_names.values())}
    entries = {name: distinct[first] for name, first in first_names.items()}
    if target.shard:
        return prepare_folder(state.model, entries, target, use_safetensors, dtype)
    content = joined(cast(entries, weight_dtypes(state.model, dtype)))
    return one_file(target.path, content, use_safetensors or target.path.suffix == ".safetensors")


def prepare_folder(
    model: Any, entries: dict[str, Entry], target: Destination, use_safetensors: bool, dtype: Any
) -> Callable[[Peers], None]:
    """`entries` are the tensors of `model`. A Hugging Face model also gets what `from_pretrained` needs."""
    formats = layout.model_names(target.tag)
    for single in (target.path / (names.stem + names.suffix) for names in formats[: 2 - use_safetensors]):
        if not target.prefix and single.exists():
            raise FileExistsError(f"{single} would be loaded in place of this save. Move it, or choose another folder.")
    formats = formats if use_safetensors else formats[::-1]
    # With a config beside codes or adapter keys, from_pretrained would open the folder and make up the weights.
    if not is_pretrained_model(model) or quantized_layers(model):
        return target.in_shards("model", formats, cast(entries, weight_dtypes(model, dtype)), lambda _: None)
    # transformers takes seconds to import.
    from .pretrained import PretrainedSave

    return PretrainedSave(model, entries, target, formats, dtype)


def load(state: ModelState, path: Path, strict: bool, peers: Peers) -> None:
    """Checks everything before it changes anything. One file is open at a time."""
    with peers.failing_together():
        source = layout.locate(path, layout.model_names())
        likes = {
            key: on_meta(value) if isinstance(value, Tensor) else None
            for _, content in layout.contents(source, checked_by=peers)
            for key, value in content.items()
        }
        as_held = _conversion(state, likes, source)
        shapes = {key: getattr(like, "shape", None) for held in as_held([likes]) for key, like in held.items()}
        targets = _match(state, shapes, strict, source)
    indirect = {}
    for content in as_held(content for _, content in layout.contents(source, checked_by=None)):
        for key, value in content.items():
            for target in targets.get(key, ()):
                if isinstance(target, QuantizedWeight):
                    _quantize_into(target, value)
                elif state.is_live(target):
                    _copy_into(state.values[target], value)
                else:
                    indirect[target] = copy.deepcopy(value)
    if indirect:
        state.model.load_state_dict(indirect, strict=False)


def _conversion(state: ModelState, likes: dict[str, Any], source: Path) -> Callable[[Iterable[Any]], Iterable[Any]]:
    """Files that have a Hugging Face model's tensors as transformers stores them are converted as it does."""
    model: Any = state.model
    base = model.get_base_model() if is_peft_model(model) else model
    if not is_pretrained_model(base) or not all(isinstance(key, str) for key in likes):
        return iter
    held = skeleton(base).state_dict() | state.values
    fit = [name for name, like in likes.items() if name in held and (like is None or like.shape == held[name].shape)]
    is_stored_form = layout.metadata(source).get(layout.CONVERTED) or not (
        len(fit) == len(likes) or any(key.startswith(PEFT_PREFIX) for key in likes)
    )
    if not is_stored_form:
        return iter
    from .stored_names import StoredNames

    return StoredNames(base, likes).as_held


def _match(state: ModelState, shapes: dict[str, Any], strict: bool, source: Path) -> dict[str, list[Any]]:
    """For each key of the files, the names of the tensors that it fills, or the layer that quantizes it."""
    holds_base = is_peft_model(state.model) and not any(str(key).startswith(PEFT_PREFIX) for key in shapes)
    adapters = getattr(state.model, "peft_config", {}).values()
    keeps_trained_copies = any(getattr(getattr(c, "runtime_config", None), "is_pretrained", False) for c in adapters)
    # A Hugging Face checkpoint may have been saved from the model without its head.
    body = f"{getattr(state.model, 'base_model_prefix', '')}."

    def key_of(name: str) -> str:
        name = name_in_base(name) if holds_base else name
        return name.removeprefix(body) if name not in shapes and name.removeprefix(body) in shapes else name

    targets: dict[str, list[Any]] = {}
    expected: dict[str, Any] = {}
    filled = set()
    for name, layer in quantized_layers(state.model).items():
        if (key := key_of(layer.dense_name(name))) in shapes:
            targets[key], expected[key] = [layer], layer.shape[:: -1 if layer.replaces_transposed else 1]
            filled |= {f"{name}.{layer.codes_name}", f"{name}.{layer.scales_name}"}
    first_names = state.first_names()
    for name, value in state.values.items():
        if holds_base and (is_adapter_weight(name) or (keeps_trained_copies and ".modules_to_save." in name)):
            filled.add(first_names[name])
        elif (key := key_of(name)) in shapes:
            targets.setdefault(key, []).append(name)
            expected[key] = getattr(value, "shape", None) if state.is_live(name) else shapes[key]
            filled.add(first_names[name])
    if holds_base:
        _fill_copies_of_tied_weights(state, targets, filled)

    ignored = getattr(state.model, "_keys_to_ignore_on_load_unexpected", None) or ()
    missing = [name for name in dict.fromkeys(first_names.values()) if name not in filled]
    spare = shapes.keys() - targets.keys() - {*layout.metadata(source).get(layout.NOT_LOADED, ())}
    extra = [str(key) for key in shapes if key in spare and not any(re.search(p, key) for p in ignored)]
    misshapen = [
        f"{key} is {tuple(shapes[key] or ())} in the file and {tuple(shape or ())} in the model"
        for key, shape in expected.items()
        if shapes[key] != shape
    ]
    if misshapen or not targets or (strict and (missing or extra)):
        hint = "" if misshapen or not targets else " Pass strict=False to load the rest."
        raise RuntimeError(f"{source} doesn't fit the model. {describe_mismatch(missing, extra, misshapen)}{hint}")
    if holds_base and any(getattr(getattr(c, "runtime_config", None), "rewrote_base", False) for c in adapters):
        warnings.warn(
            f"The adapter's set-up rewrote the base's weights, and {source} replaces them. Unless it holds the "
            "rewritten ones, load it before enable_lora().",
            stacklevel=5,
        )
    return targets


def _fill_copies_of_tied_weights(state: ModelState, targets: dict[str, list[Any]], filled: set[str]) -> None:
    """A file has no key for a tied head, so peft's trainable copy of it is filled from what the original is."""
    keys = {id(state.values[name]): key for key, names in targets.items() for name in names if isinstance(name, str)}
    for name in state.values.keys() - filled:
        original = state.values.get(re.sub(r"\.modules_to_save\.[^.]+", ".original_module", name))
        if ".modules_to_save." in name and id(original) in keys:
            targets[keys[id(original)]].append(name)
            filled.add(name)


def _copy_into(tensor: Tensor, values: Tensor) -> None:
    if nf4_tensors.is_nf4(tensor):
        nf4_tensors.load_dense(tensor, values)
    else:
        shards.local(tensor).copy_(values[shards.local_region(tensor)])


def _quantize_into(layer: QuantizedWeight, weight: Tensor) -> None:
    codes, scales, _ = layer.stored
    if isinstance(codes, Absent):
        return
    parts = layer.encode(weight.T if layer.replaces_transposed else weight, *shards.shard_groups(codes))
    for stored, part in zip((codes, scales), parts, strict=True):
        shards.local(stored).copy_(part)
