"""A model as portable files: whole tensors, whatever the plugin and the rank count."""

import copy
import re
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from .. import shards
from ..accelerator import get_accelerator
from ..peers import Peers
from ..quantization.convert import quantized_layers
from ..quantization.layers import QuantizedLinear
from ..transforms.structure import is_peft_model, is_pretrained_model
from . import layout, nf4_tensors
from .files import read_file
from .gather import Entry, entry_of, fetch_all
from .model_state import PEFT_PREFIX, ModelState, describe_mismatch, is_adapter_weight, name_in_base

Save = Callable[[Peers], None]


def prepare_save(
    state: ModelState,
    path: Path,
    shard: bool,
    prefix: str | None,
    megabytes: float,
    use_safetensors: bool,
    snapshot: bool,
    peers: Peers,
) -> Save:
    first_names = state.first_names()
    distinct = {name: entry_of(state.values[name], peers, snapshot) for name in dict.fromkeys(first_names.values())}
    entries = {name: distinct[first] for name, first in first_names.items()}
    if not shard:
        content = Entry(0, lambda channel: fetch_all(entries, channel))
        return lambda channel: layout.save_one_file(
            path, content, use_safetensors or path.suffix == ".safetensors", channel
        )
    # With a config beside codes or adapter keys, from_pretrained would open the folder and make up the weights.
    opens_as_pretrained = is_pretrained_model(state.model) and not quantized_layers(state.model)
    return prepare_folder(
        state.model if opens_as_pretrained else None, entries, path, prefix, megabytes, use_safetensors
    )


def prepare_folder(
    pretrained: Any,
    entries: dict[str, Entry],
    folder: Path,
    prefix: str | None,
    megabytes: float,
    use_safetensors: bool,
    dtype: torch.dtype | None = None,
) -> Save:
    """Given the Hugging Face model that `entries` describe, also writes what `from_pretrained` needs."""
    candidates = layout.model_names(prefix)
    names = candidates[not use_safetensors]
    for single in (folder / (other.stem + other.suffix) for other in candidates[: 2 - use_safetensors]):
        if not prefix and single.exists():
            raise FileExistsError(f"{single} would be loaded in place of this save. Move it, or choose another folder.")
    configs = []
    if pretrained is not None:
        config = copy.deepcopy(pretrained.config)
        config.dtype = dtype or pretrained.dtype
        config.architectures = [type(pretrained).__name__.removeprefix("FSDP")]
        config.__dict__.pop("quantization_config", None)
        ties = {a: b for a, b in (pretrained.all_tied_weights_keys or {}).items() if a in entries and b in entries}
        if all(entries[alias] is entries[source] for alias, source in ties.items()):
            entries = {name: entry for name, entry in entries.items() if name not in ties}
        else:
            config.tie_word_embeddings = False
        configs = [config, *([copy.deepcopy(pretrained.generation_config)] if pretrained.can_generate() else [])]

    def write_configs(staged: Path) -> dict[str, Any]:
        for config, name in zip(configs, ("config.json", "generation_config.json"), strict=False):
            config.to_json_file(staged / name)
        return {}

    return lambda channel: layout.save_shards(folder, names, entries, megabytes, channel, write_configs, candidates)


def load(state: ModelState, path: Path, strict: bool, peers: Peers) -> None:
    """Checks everything before it changes anything. One file is open at a time."""
    with peers.failing_together():
        source = layout.locate(path, layout.model_names())
        files = layout.listed_files(source)
        shapes: dict[str, Any] = {}
        for position, (file, promised) in enumerate(files.items()):
            content = read_file(file, verify=position % peers.size == peers.rank)
            layout.require_promised(file, content, promised)
            shapes |= {key: getattr(value, "shape", None) for key, value in content.items()}
            del content
        targets = _match(state, shapes, strict, source)
    indirect = {}
    for file in files:
        for key, value in read_file(file, verify=False).items():
            for target in targets.get(key, ()):
                if isinstance(target, QuantizedLinear):
                    _quantize_into(target, value)
                elif state.is_live(target):
                    _copy_into(state.values[target], value)
                else:
                    indirect[target] = copy.deepcopy(value)
    if indirect:
        state.model.load_state_dict(indirect, strict=False)


def _match(state: ModelState, shapes: dict[str, Any], strict: bool, source: Path) -> dict[str, list[Any]]:
    """For each key of the files, the names of the tensors that it fills, or the layer that quantizes it."""
    holds_base = is_peft_model(state.model) and not any(str(key).startswith(PEFT_PREFIX) for key in shapes)
    keeps_trained_copies = getattr(state.model, "_adapter_is_pretrained", False)
    # A Hugging Face checkpoint may have been saved from the model without its head.
    body = f"{getattr(state.model, 'base_model_prefix', '')}."

    def key_of(name: str) -> str:
        name = name_in_base(name) if holds_base else name
        return name.removeprefix(body) if name not in shapes and name.removeprefix(body) in shapes else name

    targets: dict[str, list[Any]] = {}
    expected: dict[str, Any] = {}
    filled = set()
    for name, layer in quantized_layers(state.model).items():
        if (key := key_of(f"{name}.weight")) in shapes:
            targets[key], shape = [layer], (layer.out_features, layer.in_features)
            expected[key] = shape[::-1] if layer.replaces_transposed else shape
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
    extra = [str(key) for key in shapes if key not in targets and not any(re.search(p, key) for p in ignored)]
    misshapen = [
        f"{key} is {tuple(shapes[key] or ())} in the file and {tuple(shape or ())} in the model"
        for key, shape in expected.items()
        if shapes[key] != shape
    ]
    if misshapen or not targets or (strict and (missing or extra)):
        hint = "" if misshapen or not targets else " Pass strict=False to load the rest."
        if missing and extra and hasattr(state.model, "base_model_prefix"):
            hint = " If these are names that transformers converts, load with from_pretrained(), which maps the files."
        raise RuntimeError(f"{source} doesn't fit the model. {describe_mismatch(missing, extra, misshapen)}{hint}")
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
        shards.local(tensor).copy_(values[shards.local_rows(tensor)] if tensor.ndim else values)


def _quantize_into(layer: QuantizedLinear, weight: Tensor) -> None:
    weight = weight.T if layer.replaces_transposed else weight
    codes, scales = (getattr(layer, name) for name in (layer.codes_name, layer.scales_name))
    *parts, layer.origin = layer.format.encode(
        weight, get_accelerator().get_current_device(), shards.shard_group(codes)
    )
    for stored, part in zip((codes, scales), parts, strict=True):
        shards.local(stored).copy_(part)
