"""A model's tensors by name, and how the names change when peft wraps it."""

import re
from collections.abc import Iterable
from typing import Any

from torch import Tensor, nn

from ..distributed.stages import require_homes
from ..interface.model import find_wrapper, unwrap_model

PEFT_PREFIX = "base_model.model."
_PEFT_LEVELS = re.compile(r"\.(base_layer|original_module|token_adapter|modules_to_save\.[^.]+)(?=\.)")
_ADAPTER_PART = re.compile(r"\.(lora_[A-Za-z_]+|trainable_tokens_\w+)\.")


class ModelState:
    def __init__(self, model: nn.Module) -> None:
        self.wrapper, self.model = find_wrapper(model), unwrap_model(model)
        require_homes(self.model)
        self.values: dict[str, Any] = self.model.state_dict(keep_vars=True)
        self.buffers = {id(buffer) for buffer in self.model.buffers()}
        self._live = self.buffers | {id(parameter) for parameter in self.model.parameters()}
        if on_meta := [name for name, value in self.values.items() if isinstance(value, Tensor) and value.is_meta]:
            raise ValueError(f"{on_meta[0]} is on the meta device. Call boost() first, which gives it memory.")

    def is_live(self, name: str) -> bool:
        """Whether writing to the value changes the model. If not, it takes `load_state_dict` to set it."""
        return id(self.values[name]) in self._live

    def first_names(self) -> dict[str, str]:
        """For each name, the first one of the same tensor: they differ for tied weights."""
        first: dict[int, str] = {}
        return {
            name: first.setdefault(id(value), name) if self.is_live(name) else name
            for name, value in self.values.items()
        }


def is_adapter_weight(name: str) -> bool:
    return _ADAPTER_PART.search(name) is not None


def name_in_base(name: str) -> str:
    return _PEFT_LEVELS.sub("", name).removeprefix(PEFT_PREFIX)


def describe_mismatch(missing: Iterable[str], extra: Iterable[str], misshapen: Iterable[str]) -> str:
    parts = []
    for label, found in (("Missing", missing), ("Unexpected", extra), ("Wrong shape", misshapen)):
        if names := list(found):
            parts.append(f"{label}: {', '.join(names[:8])}{f' and {len(names) - 8} more' if len(names) > 8 else ''}.")
    return " ".join(parts)
