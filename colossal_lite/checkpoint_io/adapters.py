"""A LoRA adapter as a folder that peft opens."""

import warnings
from pathlib import Path
from typing import Any

import torch
from peft import get_peft_model_state_dict
from torch import Tensor

from ..distributed.peers import Peers
from .gather import entry_of, joined
from .model_state import ModelState
from .writing import Save


def save_adapter(state: ModelState, folder: Path, use_safetensors: bool, peers: Peers) -> None:
    model: Any = state.model
    needed = peers.gather(peers.on_rank_zero(_names_in_adapter, state))[0]
    weights = joined({name: entry_of(state.values[name], peers) for name in needed}).fetch(peers)

    def write(staged: Path) -> list[str]:
        model.save_pretrained(str(staged), safe_serialization=use_safetensors, state_dict=weights)
        # peft's blank model card would replace the user's own.
        (staged / "README.md").unlink(missing_ok=True)
        written = [file.relative_to(staged) for file in staged.rglob("adapter_model.*")]
        return [str(file.with_suffix(".bin" if use_safetensors else ".safetensors")) for file in written]

    Save(folder, "adapter", {}, finish=write)(peers)


def _names_in_adapter(state: ModelState) -> list[str]:
    """Lets peft choose from stand-ins, so that nothing is gathered that it would leave out."""
    model: Any = state.model
    stand_ins = {
        name: torch.empty(value.shape, dtype=value.dtype, device="meta")
        for name, value in state.values.items()
        if isinstance(value, Tensor)
    }
    chosen = {
        id(value)
        for adapter in model.peft_config
        for value in get_peft_model_state_dict(model, stand_ins, adapter).values()
    }
    names = [name for name, stand_in in stand_ins.items() if id(stand_in) in chosen]
    saved = {id(state.values[name]) for name in names}
    if lost := [name for name, p in model.named_parameters() if p.requires_grad and id(p) not in saved]:
        warnings.warn(
            f"{len(lost)} trained weights, such as {lost[0]}, are not part of the adapter and are NOT saved with it. "
            "List them in LoraConfig(modules_to_save=...), or keep them with save_model().",
            stacklevel=6,
        )
    return names
