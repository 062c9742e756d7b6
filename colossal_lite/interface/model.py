from collections.abc import Callable, Collection, Hashable, Iterable, Iterator, Mapping
from contextlib import AbstractContextManager, nullcontext
from typing import Any

from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from .._compat import NamedByType, inside_compiled, slots
from ..distributed.peers import Peers
from ..distributed.script import Script
from .precision import Precision


class ModelWrapper(NamedByType):
    """Stands in for the model: the same attributes, parameter names and `isinstance` answers under every plugin."""

    module: nn.Module
    fp8_state: Any = None
    _precision: Precision | None = None
    _outcomes: Mapping[str, Any] = {}
    _boosted_parameters: Collection[Tensor] = ()
    # A whole step sets it when the ranks have just met, so that a plugin needn't have them meet again.
    _has_met = False

    def __init__(self, module: nn.Module) -> None:
        super().__init__()
        self.module = module
        self.training = module.training

    def unwrap(self) -> nn.Module:
        return unwrap_model(self.module)

    def transform_report(self) -> dict[str, Any]:
        """By name, in their order: what each transform `matches`, where it was `applied`, and why it `declined`."""
        return dict(self._outcomes)

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        return self.module(*args, **kwargs)

    def named_parameters(self, *args: Any, **kwargs: Any) -> Iterator[tuple[str, nn.Parameter]]:
        self._reshard()
        return self.unwrap().named_parameters(*args, **kwargs)

    def named_buffers(self, *args: Any, **kwargs: Any) -> Iterator[tuple[str, Any]]:
        return self.unwrap().named_buffers(*args, **kwargs)

    def state_dict(self, *args: Any, **kwargs: Any) -> Any:
        return self.unwrap().state_dict(*args, **kwargs)

    def load_state_dict(self, *args: Any, **kwargs: Any) -> Any:
        return self.unwrap().load_state_dict(*args, **kwargs)

    def zero_grad(self, set_to_none: bool = True) -> None:
        self._drop_unsynchronized_gradients(self.parameters())
        super().zero_grad(set_to_none)

    def no_sync(self) -> AbstractContextManager[None]:
        return getattr(self.module, "no_sync", nullcontext)()

    # What a plugin's subclass overrides, for the optimizer wrapper and the checkpoint code to call.

    def _reshard(self) -> None:
        """Drops gathered copies of the weights, so that the modules show the ones that the optimizer updates."""

    def _require_synchronized_gradients(self, parameters: Iterable[Tensor]) -> None:
        """Raises if their last backward ran under no_sync."""

    def _drop_unsynchronized_gradients(self, parameters: Iterable[Tensor]) -> None:
        """Forgets what backward passes under no_sync have left outside `parameter.grad`."""

    def _may_defer_reduction(self) -> bool:
        """Whether no_sync works, and this rank has room for what it keeps."""
        return True

    def _backward_communicates(self) -> bool:
        """Whether the next one may wait for other ranks."""
        return True

    def _script(self, peers: Peers) -> tuple[Script, Hashable]:
        """What lets a rank that fails in a step release the others, and what sets this model's passes apart."""
        return Script(peers), None

    def _abandon_pass(self) -> None:
        """Forgets a forward pass that will have no backward, and that other ranks may have left earlier."""

    def _step_flags(self, loss_fn: Callable[..., Any] | None) -> int:
        """Two bits that this rank tells the others before a whole step."""
        return 0

    def _plan_step(self, flags: set[int], longest: float) -> Hashable:
        """All ranks call it with all their flags, and the most tokens in a micro-batch. Names the way of running."""
        return None

    def _running_step(self) -> AbstractContextManager[None]:
        """Around all the micro-batches of a whole step, with or without gradients."""
        return nullcontext()

    def _running_unevenly(self) -> AbstractContextManager[None]:
        """All ranks enter. Inside, each may run the model without gradients as often as it likes."""
        return nullcontext()

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        return type(self.unwrap()) if "module" in slots(self).children else type(self)

    def __getattr__(self, name: str) -> Any:
        try:
            return super().__getattr__(name)
        except AttributeError:
            if name == "module" or name.startswith("__"):
                raise
            return getattr(self.unwrap(), name)

    def __setattr__(self, name: str, value: Any) -> None:
        is_ours = name == "module" or name in self.__dict__ or hasattr(type(self), name)
        if not is_ours and "module" in slots(self).children and hasattr(self.unwrap(), name):
            setattr(self.unwrap(), name, value)
        else:
            super().__setattr__(name, value)


def unwrap_model(model: nn.Module) -> nn.Module:
    """The user's model inside ours, DDP's and torch.compile's wrappers."""
    while True:
        if (compiled := inside_compiled(model)) is not None:
            model = compiled
        elif isinstance(model, ModelWrapper):
            model = model.unwrap()
        elif isinstance(model, DistributedDataParallel):
            model = model.module
        else:
            return model


def find_wrapper(model: nn.Module) -> ModelWrapper | None:
    return next((module for module in model.modules() if isinstance(module, ModelWrapper)), None)
