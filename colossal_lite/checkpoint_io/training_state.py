"""What a checkpoint holds: the state of a whole run as flat, named tensors, and the way back."""

import random
from contextlib import suppress
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from ..distributed import shards
from ..distributed.peers import Peers
from ..interface.optimizer import OptimizerWrapper, parameters_of
from ..quantization.convert import quantized_layers
from ..transforms.structure import is_peft_model
from . import nf4_tensors, slices
from .files import from_plain_data, plain_data
from .fingerprint import describe_base, require_same_base
from .model_state import ModelState, describe_mismatch, is_adapter_weight
from .optimizer_files import check_scheduler_state, fit_groups, restore_scheduler


@dataclass(frozen=True)
class Resumed:
    step: int
    extra: Any


class TrainingState:
    def __init__(self, state: ModelState, optimizer: Any, scheduler: Any, loader: Any, peers: Peers) -> None:
        if loader is not None and not hasattr(loader, "load_state_dict"):
            raise TypeError("This dataloader can't save its place. Make it with booster.plugin.prepare_dataloader().")
        self._state, self._scheduler, self._loader, self._peers = state, scheduler, loader, peers
        self._optimizer = optimizer.unwrap() if isinstance(optimizer, OptimizerWrapper) else optimizer
        self._precision = getattr(optimizer if state.wrapper is None else state.wrapper, "_precision", None)
        self._fp8: Any = getattr(state.wrapper, "fp8_state", None)
        known: dict[Tensor, str] = {parameter: name for name, parameter in self._state.model.named_parameters()}
        self._parameters = [] if self._optimizer is None else parameters_of(self._optimizer)
        self._names = [known.get(parameter, f"#{index}") for index, parameter in enumerate(self._parameters)]
        self._stored: dict[str, Tensor] = {}
        self._base: dict[str, Tensor] = {}
        self._indirect: dict[str, Any] = {}
        has_adapter = is_peft_model(state.model)
        for name in dict.fromkeys(state.first_names().values()):
            value = state.values[name]
            is_frozen = isinstance(value, nn.Parameter) and not value.requires_grad
            is_trained_part = is_adapter_weight(name) or ".modules_to_save." in name
            if not self._state.is_live(name):
                self._indirect[name] = value
            elif nf4_tensors.is_nf4(value) and not has_adapter:
                self._stored |= {f"{name}.{key}": part for key, part in nf4_tensors.inner_tensors(value).items()}
            # Another frozen tensor subclass has no exact plain form, so it counts as a base too.
            elif is_frozen and ((has_adapter and not is_trained_part) or type(shards.local(value)) is not Tensor):
                self._base[name] = value
            else:
                self._stored[name] = value

    def describe_base(self) -> dict[str, dict[str, str]]:
        return describe_base(self._base, quantized_layers(self._state.model))

    def collect(self, optimizer_state: dict[str, Any] | None, extra: Any) -> dict[str, Tensor]:
        """`optimizer_state` is taken apart, because an optimizer may need the other ranks for that."""
        is_first = self._peers.rank == 0
        tensors = {
            f"model/{name}": value.detach()
            for name, value in self._stored.items()
            if is_first or id(value) not in self._state.buffers
        }
        run: dict[str, Any] = {"model": self._indirect}
        if optimizer_state is not None:
            others: dict[int, dict[str, Any]] = {}
            for index, entries in optimizer_state["state"].items():
                others[index] = {key: value for key, value in entries.items() if not isinstance(value, Tensor)}
                tensors |= {f"optimizer/{index}/{k}": v.detach() for k, v in entries.items() if k not in others[index]}
            run["optimizer"] = {"names": self._names, "param_groups": optimizer_state["param_groups"], "state": others}
        if self._precision is not None:
            run["precision"] = self._precision.name
            if self._precision.loss_scale is not None:
                run["loss_scale"] = asdict(self._precision.loss_scale)
        if self._scheduler is not None:
            run["lr_scheduler"] = self._scheduler.state_dict()
        own = {"random": _random_state(), "fp8": {} if self._fp8 is None else self._fp8.state_dict()}
        if self._loader is not None:
            own["dataloader"] = self._loader.state_dict()
        tensors[f"rank/{self._peers.rank}"] = plain_data(own, "The dataloader's state")
        if is_first:
            tensors["run"] = plain_data(run, "The state of the model, optimizer or scheduler")
            tensors["extra"] = plain_data(extra, "extra")
        return tensors

    def restore(self, folder: Path, manifest: dict[str, Any]) -> Resumed:
        base = self.describe_base()
        with self._peers.failing_together():
            keys = ("run", "extra", f"rank/{self._peers.rank % manifest['ranks']}")
            encoded = {key: torch.empty(slices.shape_and_dtype(manifest, key)[0], dtype=torch.uint8) for key in keys}
            slices.read_slices(folder, manifest, encoded)
            run, extra, own = (from_plain_data(encoded[key]) for key in keys)
            self._check_model(folder, manifest)
            require_same_base(folder, manifest, base, saved_on_gpu="cuda" in own["random"])
            self._check_rest(folder, run, own)
        with self._peers.failing_together():
            tensors = {f"model/{name}": value.detach() for name, value in self._stored.items()}
            state = {} if self._optimizer is None else self._allocate_optimizer_state(manifest, run, tensors)
            slices.read_slices(folder, manifest, tensors)
            # Bytes were read straight into memory, and a model built on meta watches for writes.
            torch.autograd.graph.increment_version(list(self._stored.values()))
            if run["model"]:
                self._state.model.load_state_dict(run["model"], strict=False)
            (self._state.wrapper or self._state.model).zero_grad()
        if self._optimizer is not None:
            groups = fit_groups(self._optimizer, run["optimizer"]["param_groups"], folder)
            self._optimizer.load_state_dict({"state": state, "param_groups": groups})
        if self._precision is not None:
            self._precision.follow_checkpoint(run.get("precision"), "loss_scale" in run)
            if self._precision.loss_scale is not None and self._optimizer is not None:
                vars(self._precision.loss_scale).update(run.get("loss_scale", {}))
        if self._scheduler is not None:
            restore_scheduler(self._scheduler, run["lr_scheduler"])
        if self._loader is not None:
            self._loader.load_state_dict(own["dataloader"])
        if self._fp8 is not None:
            # Other ranks or another plugin cut them differently. They are one step's rounding errors, so start at 0.
            self._fp8.load_state_dict({})
            with suppress(ValueError):
                self._fp8.load_state_dict(own["fp8"] if manifest["ranks"] == self._peers.size else {})
        # A rank that the saved run didn't have keeps its own random state.
        if self._peers.rank < manifest["ranks"]:
            _restore_random_state(own["random"])
        return Resumed(manifest["step"], extra)

    def _check_model(self, folder: Path, manifest: dict[str, Any]) -> None:
        listed = manifest["tensors"]
        saved = {key.removeprefix("model/"): tuple(listed[key]["shape"]) for key in listed if key.startswith("model/")}
        shapes = {name: tuple(value.shape) for name, value in self._stored.items()}
        misshapen = [f"{n} is {saved[n]} there and {s} here" for n, s in shapes.items() if saved.get(n, s) != s]
        missing, extra = [name for name in shapes if name not in saved], [name for name in saved if name not in shapes]
        if problems := describe_mismatch(missing, extra, misshapen):
            raise RuntimeError(f"{folder} doesn't fit the model. {problems}")

    def _check_rest(self, folder: Path, run: dict[str, Any], own: dict[str, Any]) -> None:
        parts = {"optimizer": self._optimizer, "lr_scheduler": self._scheduler, "dataloader": self._loader}
        for name, given in parts.items():
            if given is not None and name not in run | own:
                raise ValueError(f"{folder} was saved without the {name}. Leave that argument out to load the rest.")
        if self._optimizer is not None:
            fit_groups(self._optimizer, run["optimizer"]["param_groups"], folder)
            for saved, name in zip(run["optimizer"]["names"], self._names, strict=True):
                if saved != name:
                    raise ValueError(
                        f"The optimizer has {name} where {folder} has {saved}. Keep the parameters' order."
                    )
        if self._scheduler is not None:
            check_scheduler_state(self._scheduler, run["lr_scheduler"], folder)
        if hasattr(self._loader, "check_state_dict"):
            self._loader.check_state_dict(own["dataloader"])

    def _allocate_optimizer_state(self, manifest: dict[str, Any], run: Any, tensors: dict[str, Tensor]) -> Any:
        """Adds the optimizer's tensors, still unfilled, to `tensors`, and returns them as its `state`."""
        state, live = run["optimizer"]["state"], self._optimizer.state
        for key in (key for key in manifest["tensors"] if key.startswith("optimizer/")):
            _, index, name = key.split("/", 2)
            parameter, (shape, dtype) = self._parameters[int(index)], slices.shape_and_dtype(manifest, key)
            # Reused where it fits, so that the state isn't in memory twice.
            tensor = live.get(parameter, {}).get(name)
            if shape != parameter.shape or not shape:
                tensor = torch.empty(shape, dtype=dtype, device="cpu")
            elif not isinstance(tensor, Tensor) or (tensor.shape, tensor.dtype) != (shape, dtype):
                tensor = shards.laid_out_like(parameter, torch.empty_like(shards.local(parameter), dtype=dtype))
            tensors[key] = state[int(index)][name] = tensor
        return state


def _random_state() -> dict[str, Any]:
    kind, keys, *rest = np.random.get_state()
    state = {"python": random.getstate(), "numpy": (kind, keys.tolist(), *rest), "torch": torch.get_rng_state()}
    return state | ({"cuda": torch.cuda.get_rng_state()} if torch.cuda.is_available() else {})


def _restore_random_state(state: dict[str, Any]) -> None:
    random.setstate(state["python"])
    np.random.set_state(state["numpy"])
    torch.set_rng_state(state["torch"])
    if "cuda" in state and torch.cuda.is_available():
        torch.cuda.set_rng_state(state["cuda"])
