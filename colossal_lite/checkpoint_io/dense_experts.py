"""Makes a boosted mixture of experts what it was in the first release, to resume a checkpoint of that.

There its experts weren't quantized, its routers were, and "all-linear" gave the experts of some families no adapter.
The plugin has wrapped the model already, so what comes back is whole on each rank, and what goes is merely unused.
"""

import warnings
from collections.abc import Iterable
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from torch import nn

from ..accelerator import get_accelerator
from ..distributed import shards
from ..distributed.peers import Peers
from ..distributed.stages import stage_peers
from ..errors import brief
from ..quantization import convert, experts
from ..quantization.layers import QuantizedStack
from ..quantization.stack_adapters import adapts_experts
from ..transforms.structure import is_peft_model
from .copies import skeleton
from .fingerprint import fingerprint_of
from .model_state import ModelState, name_in_base


class Downgrade:
    """What a model has that a checkpoint lacks. `saved` are its tensors' names, with the frozen ones' fingerprints."""

    def __init__(self, state: ModelState, saved: dict[str, str | None]) -> None:
        self._state, self._saved = state, {name_in_base(name): value for name, value in saved.items()}
        stacks = experts.quantized_stacks(state.model).items()
        self._stacks = {name: layer for name, layer in stacks if name_in_base(name) in self._saved}
        self._routers = experts.routers_of(state.model, self._stacks)
        added = _added_adapters(state.model)
        self._adapters = [] if any(f"{path}.lora_A.default.weight" in saved for path in added) else [*added.values()]
        holders = sorted({name_in_base(name).split(".")[-2] for name in self._stacks})
        self._fix = " and ".join(
            [f"skip_modules={holders} in the BnbQuantizationConfig"] * bool(self._stacks)
            + ["target_parameters=[] in the LoraConfig"] * bool(self._adapters)
        )

    def __bool__(self) -> bool:
        return bool(self._fix)

    def explains_all(self, frozen: dict[str, str]) -> bool:
        """Given the model's own fingerprints. If not, the checkpoint is of another model, and about to be refused."""
        if stage_peers(self._state.model.parameters()).size > 1:
            raise RuntimeError(f"This checkpoint's experts are set up in another way. To resume it, pass {self._fix}.")
        changing = {*self._stacks.values(), *self._routers, *(m for one in self._adapters for m in one.modules())}
        paths = {path for path, module in self._state.model.named_modules() if module in changing}
        staying = [name for name in self._state.first_names().values() if name.rpartition(".")[0] not in paths]
        # Devices round codes differently. Those are compared later.
        floats = {name: frozen[name] for name in staying if "float" in frozen.get(name, "")}
        floats |= {name: fingerprint_of(layer) for name, layer in self._stacks.items() if layer.origin is not None}
        return all(name_in_base(name) in self._saved for name in staying) and all(
            self._saved[name_in_base(name)] in (None, fingerprint) for name, fingerprint in floats.items()
        )

    def apply(self, optimizers: Iterable[Any], folder: Path, peers: Peers) -> None:
        model = self._state.model
        with peers.failing_together():
            try:
                dense = _loaded_again(model, self._stacks) if self._stacks else {}
            except (OSError, ValueError) as error:
                raise RuntimeError(
                    f"The experts in {folder} aren't quantized, and this model's can't be restored: {brief(error)}. "
                    f"To resume it, pass {self._fix}."
                ) from error
        self._quantize_routers()
        outside_autocast = torch.float32 if getattr(self._state.wrapper, "_precision", None) else None
        for name, weight in dense.items():
            path, _, attribute = name.rpartition(".")
            stack = vars(holder := model.get_submodule(path))[attribute]
            experts.take_dense(holder, attribute, weight)
            # It stays in host memory, from where the stand-in fetches a few experts at a time.
            vars(holder)[attribute] = replace(stack, base=holder.get_parameter(attribute), dense_dtype=outside_autocast)
        _remove_adapters(model, self._adapters, optimizers)
        warnings.warn(
            f"The experts in {folder} {'are not quantized' if dense else 'have no adapter'}, so the model goes on that "
            f"way. For less memory and more speed, pass {self._fix}.",
            stacklevel=5,
        )

    def _quantize_routers(self) -> None:
        model, device = self._state.model, get_accelerator().get_current_device()
        for path, router in [(path, module) for path, module in model.named_modules() if module in self._routers]:
            like = next(iter(self._stacks.values()))
            if isinstance(router, nn.Linear) and name_in_base(f"{path}.{like.codes_name}") in self._saved:
                weight, *bias = (shards.whole(part).detach().to(device) for part in router.parameters())
                whole = convert.dense_linear(weight, nn.Parameter(bias[0], requires_grad=False) if bias else None)
                convert.swap_modules(model, {router: convert.quantized_like(whole, like)})


def _added_adapters(model: Any) -> dict[str, Any]:
    config = getattr(model, "peft_config", {}).get("default")
    added = getattr(getattr(config, "runtime_config", None), "added_experts", ())
    wrappers = ((path, module) for path, module in model.named_modules() if added and adapts_experts(module))
    return {path: one for path, one in wrappers if name_in_base(f"{path}.{one.parameter_name}") in added}


def _loaded_again(model: Any, stacks: dict[str, QuantizedStack]) -> dict[str, torch.Tensor]:
    if not is_peft_model(model):
        raise ValueError("it has no adapter, so they may have been trained")
    base = skeleton(model.get_base_model())
    if not getattr(base, "name_or_path", None):
        raise ValueError("it wasn't loaded from files")
    origin = next(iter(stacks.values())).origin
    loaded = type(base).from_pretrained(base.name_or_path, dtype=origin.dtype if origin else "auto", device_map="cpu")
    return {name: loaded.get_parameter(name_in_base(name)).detach() for name in stacks}


def _remove_adapters(model: Any, wrappers: list[Any], optimizers: Iterable[Any]) -> None:
    gone = {weight for wrapper in wrappers for weight in (*wrapper.lora_A.parameters(), *wrapper.lora_B.parameters())}
    for optimizer in optimizers:
        for group in optimizer.param_groups:
            group["params"][:] = [weight for weight in group["params"] if weight not in gone]
        for weight in gone:
            optimizer.state.pop(weight, None)
    # The innermost first, as they nest.
    for wrapper in reversed(wrappers):
        convert.swap_modules(model, {wrapper: wrapper.base_layer})
    if wrappers:
        config = model.peft_config["default"]
        added = config.runtime_config.added_experts
        kept = [name for name in config.target_parameters if not any(path.endswith(name) for path in added)]
        config.target_parameters = kept or None
