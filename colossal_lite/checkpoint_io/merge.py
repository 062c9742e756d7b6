"""An adapter folded into its base, one layer at a time, as a folder that transformers opens."""

import copy
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
from peft.tuners.tuners_utils import BaseTunerLayer
from peft.utils.other import ModulesToSaveWrapper, TrainableTokensWrapper
from torch import Tensor, nn
from torch.distributed.fsdp import FSDPModule

from .._compat import slots, unsaved_buffers
from ..distributed.peers import Peers
from ..quantization.convert import dense_linear
from ..quantization.layers import QuantizedLinear
from ..transforms.structure import is_pretrained_model
from .gather import Entry, entry_of, joined
from .model_files import prepare_folder
from .model_state import ModelState, name_in_base
from .writing import Destination


def save_merged(state: ModelState, folder: Path, dtype: torch.dtype | None, peers: Peers) -> None:
    with peers.failing_together():
        base = state.model.get_base_model()  # type: ignore[operator]
        frozen = (p.dtype for p in base.parameters() if p.is_floating_point() and not p.requires_grad)
        dtype = dtype or next(frozen, torch.float32)
        entries = dict(_Merger(dtype, peers).entries(base, ""))
        pretrained = base if is_pretrained_model(base) else None
        save = prepare_folder(pretrained, entries, Destination(folder), use_safetensors=True, dtype=dtype)
    save(peers)


class _Merger:
    def __init__(self, dtype: torch.dtype, peers: Peers) -> None:
        self._dtype, self._peers = dtype, peers
        self._untouched: dict[Tensor, Entry] = {}

    def entries(self, module: Any, prefix: str) -> Iterator[tuple[str, Entry]]:
        if isinstance(module, ModulesToSaveWrapper):
            active = [module.modules_to_save[name] for name in module.active_adapters if name in module.modules_to_save]
            yield from self.entries(active[0] if active else module.original_module, prefix)
        elif isinstance(module, TrainableTokensWrapper):
            yield from self.entries(module.token_adapter, prefix)
        elif isinstance(module, BaseTunerLayer | QuantizedLinear):
            for name, count in _tensor_sizes(module).items():
                yield prefix + name, self._merged_entry(module, name, count)
        else:
            unsaved = unsaved_buffers(module)
            for name, tensor in (*module.named_parameters(recurse=False), *module.named_buffers(recurse=False)):
                if name not in unsaved:
                    yield prefix + name, self._untouched.setdefault(tensor, entry_of(tensor, self._peers))
            for name, child in slots(module).children.items():
                if child is not None:
                    yield from self.entries(child, f"{prefix}{name}.")

    def _merged_entry(self, layer: Any, name: str, count: int) -> Entry:
        def fetch(channel: Peers) -> Tensor | None:
            tensors = (*layer.parameters(), *layer.buffers())
            whole = joined({tensor: entry_of(tensor, channel) for tensor in tensors}).fetch(channel)
            return channel.on_rank_zero(lambda: _merged_tensor(layer, name, whole).to(self._dtype).contiguous())

        return Entry(count * self._dtype.itemsize, fetch)


def _base_of(layer: Any) -> Any:
    return layer.get_base_layer() if isinstance(layer, BaseTunerLayer) else layer


def _tensor_sizes(layer: nn.Module) -> dict[str, int]:
    base = _base_of(layer)
    if isinstance(base, QuantizedLinear):
        return {"weight": base.weight.numel()} | ({} if base.bias is None else {"bias": base.out_features})
    return {name_in_base(f".{name}")[1:]: p.numel() for name, p in base.named_parameters() if "lora_" not in name}


@torch.no_grad()
def _merged_tensor(layer: nn.Module, name: str, whole: dict[Tensor, Tensor]) -> Tensor:
    # peft does the arithmetic, on a dense fp32 copy, so every variant of LoRA merges as it does there.
    merged = _dense_copy(layer, whole)
    while isinstance(merged, BaseTunerLayer):
        merged.merge()
        merged = merged.base_layer
    *path, attribute = name.split(".")
    tensor = getattr(_base_of(merged.get_submodule(".".join(path))), attribute).detach()
    return tensor.T if name == "weight" and getattr(_base_of(layer), "replaces_transposed", False) else tensor


def _dense_copy(module: nn.Module, whole: dict[Tensor, Tensor]) -> Any:
    def upcast(tensor: Tensor | None) -> Any:
        if tensor is None:
            return None
        values = whole[tensor].to(torch.float32 if tensor.is_floating_point() else tensor.dtype, copy=True)
        return nn.Parameter(values, requires_grad=False) if isinstance(tensor, nn.Parameter) else values

    if isinstance(module, QuantizedLinear):
        codes, scales = (whole[part] for part in module.stored[:2])
        return dense_linear(module.format.decode(codes, scales, torch.float32), upcast(module.bias))
    duplicate: Any = object.__new__(next(cls for cls in type(module).__mro__ if not issubclass(cls, FSDPModule)))
    # Hooks and patches belong to the live module.
    for key, value in module.__dict__.items():
        if key != "forward":
            is_container = isinstance(value, dict | list)
            duplicate.__dict__[key] = (type(value)() if "hooks" in key else copy.copy(value)) if is_container else value
    parameters, buffers, children = slots(duplicate)
    for tensors in (parameters, buffers):
        tensors |= {name: upcast(tensor) for name, tensor in tensors.items()}
    children |= {name: _dense_copy(child, whole) for name, child in children.items() if child is not None}
    return duplicate
