"""The model as `finetune` builds it, but without values, and with each repeated block standing for its like."""

import copy
from collections import Counter
from dataclasses import dataclass
from typing import Any

import torch
import transformers
from torch import Tensor, nn
from transformers.initialization import no_init_weights

from ..finetune import assembly
from ..finetune.settings import Settings
from ..interface.precision import Precision
from ..plugins.fsdp.ends import Ends, find_ends
from ..plugins.fsdp.narrow_gathers import layers_that_autocast_rounds
from ..plugins.fsdp.units import choose_units
from ..plugins.meta import compute_buffers_left_on_meta
from ..plugins.placement import assign, owners_by_tensor
from ..quantization.config import default_quantization
from ..quantization.convert import quantized_layers
from ..transforms.context import Context
from ..transforms.lora import add_lora
from ..transforms.order import apply_transforms


@dataclass(frozen=True)
class Skeleton:
    model: nn.Module
    parameters: int  # of the whole model, without an adapter
    # FSDP's units, and how many blocks of the whole model each one stands for.
    units: Counter[nn.Module]
    skipped: list["SkippedBlock"]
    # The weights that FSDP gathers in 16 bits.
    narrowed: set[Tensor]
    ends: Ends


class SkippedBlock(nn.Module):
    """Takes the place of a block that is just `like` an earlier one, and hands its input on."""

    def __init__(self, like: nn.Module) -> None:
        super().__init__()
        # Not as a child, which peft would adapt a second time.
        self.__dict__["like"] = like
        self.other_outputs: list[None] | None = None
        like.register_forward_hook(self._note_outputs)

    def __getattr__(self, name: str) -> Any:
        # Some models ask a block which mask it wants.
        value = vars(self.__dict__["like"]).get(name)
        return value if isinstance(value, str | int) and not name.startswith("_") else super().__getattr__(name)

    def forward(self, hidden_states: Tensor, *_: Any, **__: Any) -> Any:
        return hidden_states if self.other_outputs is None else (hidden_states, *self.other_outputs)

    def _note_outputs(self, _: nn.Module, __: Any, outputs: Any) -> None:
        self.other_outputs = None if isinstance(outputs, Tensor) else [None] * (len(outputs) - 1)


def meta_model(config: Any, trust_remote_code: bool = False) -> nn.Module:
    with torch.device("meta"):
        return transformers.AutoModelForCausalLM.from_config(copy.deepcopy(config), trust_remote_code=trust_remote_code)


def build_skeleton(config: Any, settings: Settings, device: str) -> Skeleton:
    """It computes on the CPU, but chooses its kernels and chunks as on `device`. Its weights are placeholders."""
    model = meta_model(config, settings.trust_remote_code)
    parameters = sum(parameter.numel() for parameter in model.parameters())
    rounded = layers_that_autocast_rounds(model) if settings.full and settings.precision != "fp32" else set()
    skipped = _skip_repeated_blocks(model)
    if not settings.full:
        with no_init_weights():
            model = assembly.add_adapter(settings, _enable_lora, model)
    # As assembly.make_booster's Booster would, but that needs a process group and computes on a GPU if there is one.
    precision = Precision(settings.precision.replace("auto", "bf16"))
    context = Context("cpu", device, precision, fused_loss=True, **settings.memory_options())
    apply_transforms(model, context)
    assembly.set_training(model, True)
    compute_buffers_left_on_meta(model)
    for layer in quantized_layers(model).values():
        layer.source = None
    for old, owners in owners_by_tensor(model).items():
        if isinstance(old, nn.Parameter):
            assign(owners, nn.Parameter(_placeholder(old, context.storage_dtype(old)), old.requires_grad))
        elif old is not None and old.is_meta:
            assign(owners, _placeholder(old, old.dtype))
    units = Counter([*choose_units(model, None, [], context.read_later), *(block.like for block in skipped)])
    in_blocks: set[Any] = {module for unit in units for module in unit.modules()}
    narrowed = {layer.weight for layer in in_blocks & rounded}
    return Skeleton(model, parameters, units, skipped, narrowed, find_ends(model, list(units)))


def _enable_lora(model: nn.Module, directory: None, config: Any, quantization: Any, quantize: bool) -> nn.Module:
    return add_lora(model, directory, config, default_quantization() if quantize else quantization)


def is_placeholder(tensor: Tensor) -> bool:
    return tensor.ndim > 0 and not any(tensor.stride())


def _placeholder(like: Tensor, dtype: torch.dtype) -> Tensor:
    """One element, repeated. Meta can't run on a CPU, and the fast paths leave a fake tensor to torch and peft."""
    return torch.zeros((), dtype=dtype).expand(like.shape) if like.numel() > 1 else torch.zeros(like.shape, dtype=dtype)


def _skip_repeated_blocks(model: nn.Module) -> list[SkippedBlock]:
    """The first and last of a list stay: the one may need no gradient for its input, and the other feeds the loss."""
    units, skipped = set(choose_units(model, None, [], set())), []
    for blocks in [module for module in model.modules() if isinstance(module, nn.ModuleList)]:
        first_of_kind: dict[Any, nn.Module] = {}
        for index in range(1, len(blocks) - 1):
            block = blocks[index]
            if block in units and (like := first_of_kind.setdefault(_kind(block), block)) is not block:
                blocks[index] = SkippedBlock(like)
                skipped.append(blocks[index])
    return skipped  # type: ignore[return-value]


def _kind(block: nn.Module) -> tuple[Any, ...]:
    shapes = tuple((name, parameter.shape) for name, parameter in block.named_parameters())
    # Not its numbers, since one of them is its place.
    settings = (item for inner in block.modules() for item in vars(inner).items())
    switches = tuple(str(item) for item in settings if isinstance(item[1], bool | str) or item[0] == "sliding_window")
    return type(block), shapes, switches
