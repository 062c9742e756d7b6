"""Tensors that only some stages of a pipeline hold. Every rank has each one's name, shape and dtype."""

import inspect
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple, NoReturn

import torch
from torch import Tensor, nn
from torch.utils.weak import WeakIdKeyDictionary

from .._compat import make_wrapper_subclass, no_torch_function
from .peers import Peers

_ELSEWHERE = (
    "This weight is on another stage of the pipeline. Run the model with booster.forward_backward(), log_probs() or "
    "generate(), and save or load it through its Booster, on every rank."
)


class Home(NamedTuple):
    group: Any  # one rank of each stage
    stages: tuple[int, ...]  # that hold the tensor: several, if it is tied or serves them all

    @property
    def counts_here(self) -> bool:
        return self.group.rank() == self.stages[0]


homes = WeakIdKeyDictionary()


class Absent(Tensor):
    """Has no values, so that nothing can quietly compute with the wrong ones."""

    __torch_function__ = no_torch_function

    @staticmethod
    def __new__(cls: Any, shape: Sequence[int], dtype: torch.dtype, device: torch.device) -> "Absent":
        return make_wrapper_subclass(cls, shape, dtype=dtype, device=device)

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        if func is torch.ops.aten.detach.default:
            return cls(args[0].shape, args[0].dtype, args[0].device)
        raise RuntimeError(_ELSEWHERE)

    def __getattribute__(self, name: str) -> Any:
        caller = getattr(inspect.currentframe(), "f_back", None) if name == "grad" else None
        if caller and caller.f_code.co_qualname.startswith("clip_grad_norm_"):
            raise RuntimeError(
                "clip_grad_norm_() would see one stage's gradients alone. Call optimizer.clip_grad_by_norm(), which "
                "takes the whole model's norm."
            )
        return super().__getattribute__(name)

    def __reduce_ex__(self, _: Any) -> NoReturn:
        raise RuntimeError(_ELSEWHERE)

    def __repr__(self) -> str:  # type: ignore[override]
        return f"Absent({tuple(self.shape)}, {self.dtype})"


def stage_peers(tensors: Iterable[Tensor]) -> Peers:
    """This process alone, unless the tensors are spread over stages."""
    return Peers(next((homes[tensor].group for tensor in tensors if tensor in homes), None))


def require_homes(model: nn.Module) -> None:
    late = [name for name, parameter in model.named_parameters() if parameter.requires_grad and parameter not in homes]
    if late and any(parameter in homes for parameter in model.parameters()):
        raise RuntimeError(
            f"{late[0]} was added after boost(), so no stage of the pipeline has it in its care. Add all adapters "
            "and layers that are to be trained before boost()."
        )


def own_state(state: dict[Any, Any], parameters: Sequence[Tensor]) -> dict[Any, Any]:
    """Of an optimizer's state by position: that of the parameters on this rank."""
    return {at: one for at, one in state.items() if not (isinstance(at, int) and isinstance(parameters[at], Absent))}


def whole_state(saved: dict[str, Any], parameters: Sequence[Tensor]) -> dict[str, Any]:
    """An optimizer's `state_dict` with the other stages' entries too, as absent tensors. Every stage must call this."""
    if (peers := stage_peers(parameters)).size == 1:
        return saved

    def outline(value: Any) -> Any:
        return value if not isinstance(value, Tensor) else value.to("meta") if value.ndim else value.cpu()

    def placed(value: Any, parameter: Tensor) -> Any:
        if isinstance(value, Tensor) and value.ndim:
            value = Absent(value.shape, value.dtype, parameter.device) if value.is_meta else value.detach()
            homes[value] = homes[parameter]
        return value

    staged = {at: one for at, one in saved["state"].items() if isinstance(at, int) and parameters[at] in homes}
    outlines = peers.gather({at: {key: outline(value) for key, value in one.items()} for at, one in staged.items()})
    everyones = {at: one for stage in (*outlines, staged) for at, one in stage.items()}
    state = {at: {key: placed(v, parameters[at]) for key, v in everyones[at].items()} for at in sorted(everyones)}
    return saved | {"state": saved["state"] | state}
