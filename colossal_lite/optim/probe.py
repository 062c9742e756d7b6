"""Finds out how an optimizer can step sharded parameters, by running copies of it on tiny ones."""

import copy
import inspect
import warnings
from collections import defaultdict
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.tensor import DTensor
from torch.optim import Optimizer

from .._compat import step_without_hooks
from ..distributed import shards
from ..distributed.stages import homes
from ..interface.optimizer import parameters_of
from .adam import Adam
from .adapt import is_bitsandbytes
from .analysis import AnalysisAdam
from .whole_steps import step_each_whole, take_whole_steps

_STEPS, _TOLERANCE = 12, 1e-4
# Some optimizers factor only matrices with sides of 128 or more.
_SIDE = 131
_BY_ELEMENT = (torch.optim.SGD, torch.optim.Adam, torch.optim.AdamW)
_FIX = "Use another optimizer, or TorchDDPPlugin."


def fit_to_shards(optimizer: Optimizer) -> None:
    """Leaves alone an optimizer that is right on shards, gives whole parameters to one that isn't, or raises."""
    like = next((p for p in parameters_of(optimizer) if isinstance(p, DTensor)), None)
    if like is None or _steps_by_element(optimizer):
        return
    name = type(optimizer).__name__
    if _needs_closure(optimizer):
        raise TypeError(f"{name} can't step sharded parameters: it runs the model again inside its step. {_FIX}")
    probe = _Probe(optimizer, like)
    if probe.expected is None:
        # It runs on nothing but its own parameters, so it is taken at its word.
        return
    # Shards come first only where they need no messages: a rank that fails alone would leave the others waiting.
    if probe.agrees(_first_rows) and probe.agrees(probe.sharded):
        return
    if probe.agrees(torch.clone, step_each_whole):
        take_whole_steps(optimizer)
    elif not probe.agrees(probe.sharded):
        raise TypeError(
            f"{name} can't step sharded parameters: in a trial it failed or gave another result on shards, and it "
            f"can't be given one whole parameter at a time, because its step ties them together. {_FIX}"
        )


def require_fit_for_stages(optimizer: Optimizer) -> None:
    """A stage steps its own parameters alone."""
    like, name = next((p for p in parameters_of(optimizer) if p in homes), None), type(optimizer).__name__
    if isinstance(optimizer, AnalysisAdam) and like is not None:
        raise TypeError(f"{name}'s tables would cover one stage of the pipeline alone. Use TorchFSDPPlugin.")
    if like is None or _steps_by_element(optimizer):
        return
    if _needs_closure(optimizer) or (
        (probe := _Probe(optimizer, like)).expected is not None and not probe.agrees(torch.clone, step_each_whole)
    ):
        raise TypeError(f"{name} can't step a pipeline: its step ties the parameters of all stages together. {_FIX}")


def _steps_by_element(optimizer: Optimizer) -> bool:
    # Ours and bitsandbytes' are written, or adapted, for shards.
    return type(optimizer) in _BY_ELEMENT or isinstance(optimizer, Adam) or is_bitsandbytes(optimizer)


def _needs_closure(optimizer: Optimizer) -> bool:
    closure = inspect.signature(type(optimizer).step).parameters.get("closure")
    return closure is not None and closure.default is closure.empty


def _first_rows(values: Tensor) -> Tensor:
    return values[:2].clone() if values.ndim else values.clone()


class _Probe:
    def __init__(self, optimizer: Optimizer, like: Tensor) -> None:
        self._optimizer, self._like, self._device = optimizer, like, shards.local(like).device
        # Uneven shards, none of them empty.
        self._rows = (_SIDE // (count := shards.shard_count(like)) + 4) * count - 1
        self.expected = self._movements(torch.clone, None)

    def sharded(self, values: Tensor) -> Tensor:
        if not values.ndim:
            return values.clone()
        layout = shards.laid_out_like(self._like, values, values.shape)
        return shards.laid_out_like(self._like, values[shards.local_region(layout)].clone(), values.shape)

    def agrees(self, place: Callable[[Tensor], Tensor], step: Any = None) -> bool:
        """Whether, on every rank, parameters that are placed so move as plain ones do."""
        actual, differs = self._movements(place, step), False
        for moved, whole in zip(actual or (), self.expected or (), strict=False):
            expected = shards.local(place(whole))
            differs |= not (moved - expected).norm() <= _TOLERANCE * expected.norm()
        failures = torch.tensor([float(actual is None or differs)], device=self._device)
        return not shards.reduce_over_shards(failures, self._like).item()

    def _movements(self, place: Callable[[Tensor], Tensor], step: Any) -> list[Tensor] | None:
        """None if the optimizer raises."""
        generator = torch.Generator("cpu").manual_seed(0)

        def random(ndim: int, scale: float) -> Tensor:
            shape = (self._rows, _SIDE, *[2] * ndim)[:ndim]
            values = torch.randn(shape, generator=generator, dtype=torch.float32, device="cpu")
            return place((values * scale).to(self._device))

        devices = [self._device] * (self._device.type == "cuda")
        try:
            with torch.random.fork_rng(devices), warnings.catch_warnings(action="ignore"):
                torch.default_generator.manual_seed(0)
                if devices:
                    torch.cuda.manual_seed(0)
                twin = _twin(self._optimizer, lambda parameter: nn.Parameter(random(parameter.ndim, 0.1)))
                parameters = parameters_of(twin)
                start = [shards.local(parameter).clone() for parameter in parameters]
                # An optimizer that tunes its own rate stays put until the gradients have agreed for a while.
                directions = [random(parameter.ndim, 1) for parameter in parameters]
                for turn in range(_STEPS):
                    for parameter, direction in zip(parameters, directions, strict=True):
                        parameter.grad = (direction + random(parameter.ndim, 0.3)) * 4.0 ** (turn % 3)
                    (step or step_without_hooks(twin))(twin)
                movements = [shards.local(p) - first for p, first in zip(parameters, start, strict=True)]
                return movements if all(movement.isfinite().all() for movement in movements) else None
        except Exception:
            return None


def _twin(optimizer: Optimizer, stand_in_for: Callable[[Tensor], Tensor]) -> Any:
    """A copy with two parameters of each kind in each group, and none of the real ones' memory."""
    state: dict[Tensor, Any] = defaultdict(dict)
    # deepcopy takes from here what it would copy, also where the optimizer holds another one.
    memo: dict[int, Any] = {id(optimizer.state): state}
    for group in optimizer.param_groups:
        kinds = defaultdict(list)
        for parameter in group["params"]:
            kinds[parameter.ndim].append(parameter)
            memo[id(parameter)] = torch.empty(0)
        chosen = {parameter: stand_in_for(parameter) for kind in kinds.values() for parameter in kind[:2]}
        memo[id(group["params"])] = list(chosen.values())
        if "param_names" in group:
            names = dict(zip(group["params"], group["param_names"], strict=True))
            memo[id(group["param_names"])] = [names[parameter] for parameter in chosen]
        for parameter, stand_in in chosen.items():
            memo[id(parameter)] = stand_in
            state[stand_in] = _state_like(optimizer.state.get(parameter, {}), parameter, stand_in)
    twin = memo[id(optimizer)] = object.__new__(type(optimizer))
    attributes = {name: value for name, value in vars(optimizer).items() if name != "step"}
    # Hooks are the user's, and may hold a whole trainer.
    vars(twin).update(copy.deepcopy(attributes | {name: {} for name in attributes if name.endswith("_hooks")}, memo))
    for group in twin.param_groups:
        # A warm-up starts at 0, where every optimizer is right.
        if group.get("lr") is not None:
            group["lr"] = 0.1
    return twin


def _state_like(state: dict[str, Any], parameter: Tensor, stand_in: Tensor) -> dict[str, Any]:
    """Some optimizers make their state as they are built. One whose state has other shapes starts anew."""
    shapes = {key: value.shape for key, value in state.items() if isinstance(value, Tensor) and value.ndim}
    if any(shape != parameter.shape for shape in shapes.values()):
        return {}
    return {key: torch.zeros_like(stand_in) if key in shapes else copy.deepcopy(value) for key, value in state.items()}
