"""What a checkpoint holds: the state of a whole run as flat, named tensors, and the way back."""

import random
from collections import defaultdict
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.distributed.tensor import DTensor

from ..distributed import shards
from ..distributed.peers import Peers
from ..distributed.stages import own_state, whole_state
from ..interface.optimizer import OptimizerWrapper, parameters_of
from ..quantization.convert import quantized_layers
from ..transforms.structure import is_peft_model
from . import named, nf4_tensors, slices
from .dense_experts import Downgrade
from .files import from_plain_data, plain_data
from .fingerprint import describe_base, require_same_base
from .model_state import ModelState, describe_mismatch, is_adapter_weight
from .optimizer_files import check_scheduler_state, fit_groups, require_unsharded, restore_scheduler


@dataclass(frozen=True)
class Resumed:
    step: int
    extra: Any


class TrainingState:
    """The first three are by name."""

    def __init__(
        self,
        models: dict[str, ModelState],
        optimizers: dict[str, Any],
        schedulers: dict[str, Any],
        loader: Any,
        peers: Peers,
    ) -> None:
        if loader is not None and not hasattr(loader, "load_state_dict"):
            raise TypeError("This dataloader can't save its place. Use a StepLoader, or plugin.prepare_dataloader().")
        self.models = {name: state.model for name, state in models.items()}
        self._schedulers, self._loader, self._peers = dict(sorted(schedulers.items())), loader, peers
        # Sorted, as the ranks have to take them in one order.
        self._models = {name: _Model(name, models[name], optimizers.values()) for name in sorted(models)}
        known: dict[Tensor, set[str]] = defaultdict(set)
        for name, model in self.models.items():
            for path, parameter in model.named_parameters():
                known[parameter].add(f"{name}/{path}" if name else path)
        self._optimizers = {name: _Optimizer(name, optimizers[name], known) for name in sorted(optimizers)}

    def require_same_names(self) -> None:
        given = self._peers.gather([list(self._models), list(self._optimizers), list(self._schedulers)])
        if other := next((rank for rank, names in enumerate(given) if names != given[0]), None):
            raise ValueError(
                f"The models, optimizers and schedulers are named {given[0]} on rank 0, but {given[other]} on rank "
                f"{other}. Pass the same ones on each."
            )

    def describe_bases(self) -> dict[str, Any]:
        return {name: model.describe_base() for name, model in self._models.items()}

    def optimizer_states(self) -> dict[str, Any]:
        """Taken apart from the rest, because an optimizer may need the other ranks for it."""
        return {name: optimizer.state_dict() for name, optimizer in self._optimizers.items()}

    def collect(self, bases: Any, optimizer_states: Any, extra: Any) -> tuple[dict[str, Tensor], dict[str, Any]]:
        """The tensors, and what the manifest says about them."""
        is_first, tensors = self._peers.rank == 0, dict[str, Tensor]()
        run = {
            "model": {name: model.collect(tensors, is_first) for name, model in self._models.items()},
            "optimizer": {name: one.collect(tensors, optimizer_states[name]) for name, one in self._optimizers.items()},
            "lr_scheduler": {name: scheduler.state_dict() for name, scheduler in self._schedulers.items()},
        }
        residuals: Any = {name: one.fp8.state_dict() if one.fp8 else {} for name, one in self._models.items()}
        own = {"random": _random_state(), "fp8": residuals}
        if self._loader is not None:
            own["dataloader"] = self._loader.state_dict()
        run, own, about = named.stored(run, own, bases)
        tensors[f"rank/{self._peers.rank}"] = plain_data(own, "The dataloader's state")
        if is_first:
            tensors["run"] = plain_data(run, "The state of the model, optimizer or scheduler")
            tensors["extra"] = plain_data(extra, "extra")
        return tensors, about

    def follow_dense_experts(self, folder: Path, manifest: dict[str, Any]) -> bool:
        """Returns whether it has changed a model, which outdates this state."""
        has_changed = False
        for name, model in self._models.items():
            frozen = named.bases_in(manifest).get(name, {}).get("base", {})
            downgrade = Downgrade(model.state, dict.fromkeys(named.shapes_in(manifest, name)) | frozen)
            if downgrade and downgrade.explains_all(model.describe_base()["base"]):
                downgrade.apply([one.inner for one in self._optimizers.values()], folder, self._peers)
                has_changed = True
        return has_changed

    def restore(self, folder: Path, manifest: dict[str, Any]) -> Resumed:
        bases = self.describe_bases()
        with self._peers.failing_together():
            keys = ("run", "extra", f"rank/{self._peers.rank % manifest['ranks']}")
            encoded = {key: torch.empty(slices.shape_and_dtype(manifest, key)[0], dtype=torch.uint8) for key in keys}
            slices.read_slices(folder, manifest, encoded)
            run, extra, own = (from_plain_data(encoded[key]) for key in keys)
            run, own = named.loaded(manifest, run, own)
            self._check(folder, manifest, run, own)
            for name, base in bases.items():
                require_same_base(folder, named.bases_in(manifest)[name], base, saved_on_gpu="cuda" in own["random"])
        with self._peers.failing_together():
            for name, model in self._models.items():
                model.read(folder, manifest, run["model"][name])
            states = {n: one.read(folder, manifest, run["optimizer"][n]) for n, one in self._optimizers.items()}
        for name, optimizer in self._optimizers.items():
            optimizer.inner.load_state_dict(states[name])
        for name, model in self._models.items():
            if (precision := model.precision) is not None:
                saved = run["model"][name]
                precision.follow_checkpoint(saved.get("precision"), "loss_scale" in saved)
                if precision.loss_scale is not None and self._optimizers:
                    vars(precision.loss_scale).update(saved.get("loss_scale", {}))
            if model.fp8 is not None:
                # Other ranks or another plugin cut them differently. They are one step's rounding errors: start at 0.
                model.fp8.load_state_dict({})
                with suppress(ValueError):
                    model.fp8.load_state_dict(own["fp8"][name] if manifest["ranks"] == self._peers.size else {})
        for name, scheduler in self._schedulers.items():
            restore_scheduler(scheduler, run["lr_scheduler"][name])
        if self._loader is not None:
            self._loader.load_state_dict(own["dataloader"])
        # A rank that the saved run didn't have keeps its own random state.
        if self._peers.rank < manifest["ranks"]:
            _restore_random_state(own["random"])
        return Resumed(manifest["step"], extra)

    def _check(self, folder: Path, manifest: dict[str, Any], run: dict[str, Any], own: dict[str, Any]) -> None:
        parts: tuple[dict[str, Any], ...] = (self._models, self._optimizers, self._schedulers)
        for kind, given in zip(named.KINDS, parts, strict=True):
            named.require_saved(given, run[kind], kind, folder)
        if self._loader is not None and "dataloader" not in own:
            raise ValueError(f"{folder} was saved without the dataloader. Leave that argument out to load the rest.")
        for model in self._models.values():
            model.check(folder, manifest)
        for name, optimizer in self._optimizers.items():
            optimizer.check(folder, run["optimizer"][name])
        for name, scheduler in self._schedulers.items():
            check_scheduler_state(scheduler, run["lr_scheduler"][name], folder)
        if hasattr(self._loader, "check_state_dict"):
            self._loader.check_state_dict(own["dataloader"])


class _Model:
    def __init__(self, name: str, state: ModelState, optimizers: Iterable[Any]) -> None:
        self._name, self.state = name, state
        # A model may be passed without its wrapper, which its optimizer still knows.
        wrappers = (one._model for one in optimizers if isinstance(one, OptimizerWrapper) and one._model is not None)
        wrapper = state.wrapper if state.wrapper is not None else next(wrappers, None)
        self.precision = getattr(wrapper, "_precision", None)
        self.fp8: Any = getattr(state.wrapper, "fp8_state", None)
        self._stored: dict[str, Tensor] = {}
        self._base: dict[str, Tensor] = {}
        self._indirect: dict[str, Any] = {}
        has_adapter = is_peft_model(state.model)
        for path in dict.fromkeys(state.first_names().values()):
            value = state.values[path]
            is_frozen = isinstance(value, nn.Parameter) and not value.requires_grad
            is_trained_part = is_adapter_weight(path) or ".modules_to_save." in path
            if not state.is_live(path):
                self._indirect[path] = value
            elif nf4_tensors.is_nf4(value) and not has_adapter:
                self._stored |= {f"{path}.{key}": part for key, part in nf4_tensors.inner_tensors(value).items()}
            # Another frozen tensor subclass has no exact plain form, so it counts as a base too.
            elif is_frozen and ((has_adapter and not is_trained_part) or type(shards.local(value)) is not Tensor):
                self._base[path] = value
            else:
                self._stored[path] = value

    def describe_base(self) -> dict[str, dict[str, str]]:
        return describe_base(self._base, quantized_layers(self.state.model))

    def collect(self, tensors: dict[str, Tensor], is_first: bool) -> dict[str, Any]:
        """Adds to `tensors`, and returns the rest."""
        for path, value in self._stored.items():
            # No plugin keeps buffers, or a model that wasn't boosted, the same on all ranks.
            may_differ = id(value) in self.state.buffers or (self._name and self.state.wrapper is None)
            if is_first or isinstance(value, DTensor) or not may_differ:
                tensors[named.prefix("model", self._name) + path] = value.detach()
        rest: dict[str, Any] = {"indirect": self._indirect}
        if self.precision is not None:
            rest["precision"] = self.precision.name
            if self.precision.loss_scale is not None:
                rest["loss_scale"] = asdict(self.precision.loss_scale)
        return rest

    def check(self, folder: Path, manifest: dict[str, Any]) -> None:
        saved = named.shapes_in(manifest, self._name)
        shapes = {name: tuple(value.shape) for name, value in self._stored.items()}
        misshapen = [f"{n} is {saved[n]} there and {s} here" for n, s in shapes.items() if saved.get(n, s) != s]
        missing, extra = [name for name in shapes if name not in saved], [name for name in saved if name not in shapes]
        if problems := describe_mismatch(missing, extra, misshapen):
            raise RuntimeError(f"{folder} doesn't fit the model{self._name and f' {self._name!r}'}. {problems}")

    def read(self, folder: Path, manifest: dict[str, Any], rest: dict[str, Any]) -> None:
        start = named.prefix("model", self._name)
        slices.read_slices(folder, manifest, {start + path: value.detach() for path, value in self._stored.items()})
        # Bytes were read straight into memory, and a model built on meta watches for writes.
        torch.autograd.graph.increment_version(list(self._stored.values()))
        if rest["indirect"]:
            self.state.model.load_state_dict(rest["indirect"], strict=False)
        (self.state.wrapper or self.state.model).zero_grad()


class _Optimizer:
    def __init__(self, name: str, optimizer: Any, known: dict[Tensor, set[str]]) -> None:
        self.inner = optimizer.unwrap() if isinstance(optimizer, OptimizerWrapper) else optimizer
        self._start, self._parameters = named.prefix("optimizer", name), parameters_of(self.inner)
        # A parameter that several models share has a name in each.
        self._names = [known.get(parameter, {f"#{index}"}) for index, parameter in enumerate(self._parameters)]

    def state_dict(self) -> dict[str, Any]:
        return whole_state(self.inner.state_dict(), self._parameters)

    def collect(self, tensors: dict[str, Tensor], state: dict[str, Any]) -> dict[str, Any]:
        """Adds to `tensors`, and returns the rest."""
        others: dict[Any, Any] = {}
        for index, entries in state["state"].items():
            if not isinstance(index, int):  # Not of a parameter, such as a count of steps.
                others[index] = require_unsharded(index, entries)
                continue
            others[index] = {key: value for key, value in entries.items() if not isinstance(value, Tensor)}
            tensors |= {f"{self._start}{index}/{k}": v.detach() for k, v in entries.items() if k not in others[index]}
        return {"names": list(map(min, self._names)), "param_groups": state["param_groups"], "state": others}

    def check(self, folder: Path, rest: dict[str, Any]) -> None:
        fit_groups(self.inner, rest["param_groups"], folder)
        for saved, names in zip(rest["names"], self._names, strict=True):
            if saved not in names:
                raise ValueError(
                    f"The optimizer has {min(names)} where {folder} has {saved}. Keep the parameters' order, and pass "
                    "each optimizer with its model, under the names that they were saved with."
                )

    def read(self, folder: Path, manifest: dict[str, Any], rest: dict[str, Any]) -> dict[str, Any]:
        """Its `state_dict`."""
        state, tensors = own_state(rest["state"], self._parameters), {}
        for key in (key for key in manifest["tensors"] if key.startswith(self._start)):
            index, name = key.removeprefix(self._start).split("/", 1)
            if int(index) not in state:
                continue
            parameter, (shape, dtype) = self._parameters[int(index)], slices.shape_and_dtype(manifest, key)
            # Reused where it fits, so that the state isn't in memory twice.
            tensor = self.inner.state.get(parameter, {}).get(name)
            if shape != parameter.shape or not shape:
                tensor = torch.empty(shape, dtype=dtype, device="cpu")
            elif not isinstance(tensor, Tensor) or (tensor.shape, tensor.dtype) != (shape, dtype):
                tensor = shards.laid_out_like(parameter, torch.empty_like(shards.local(parameter), dtype=dtype))
            tensors[key] = state[int(index)][name] = tensor
        slices.read_slices(folder, manifest, tensors)
        return {"state": state, "param_groups": fit_groups(self.inner, rest["param_groups"], folder)}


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
