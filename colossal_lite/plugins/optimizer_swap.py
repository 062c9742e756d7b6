"""Keeps an optimizer that was built before `boost` on the model's parameters, with its class, groups and scheduler."""

import warnings
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

from torch import Tensor, nn
from torch.distributed.tensor import DTensor
from torch.optim import Optimizer

from ..distributed import shards
from ..distributed.stages import own_state
from ..interface.optimizer import parameters_of
from ..optim.adapt import adapt_optimizer
from .several_optimizers import members_of


@contextmanager
def optimizer_following(model: nn.Module, optimizer: Optimizer | None) -> Iterator[None]:
    """The block may replace the model's parameters; the optimizer then gets the new ones of the same names."""
    with ExitStack() as stack:
        for member in members_of(optimizer):
            stack.enter_context(_following(model, member))
        yield


@contextmanager
def _following(model: nn.Module, optimizer: Optimizer) -> Iterator[None]:
    in_optimizer = set(parameters_of(optimizer))
    names: dict[Tensor, str] = {p: name for name, p in model.named_parameters() if p in in_optimizer}
    state = optimizer.state_dict() if optimizer.state else None
    yield
    current = dict(model.named_parameters())
    for group in optimizer.param_groups:
        group["params"][:] = [current[names[old]] if old in names else old for old in group["params"]]
        is_sharded = {isinstance(parameter, DTensor) for parameter in group["params"] if parameter.requires_grad}
        if len(is_sharded) > 1:
            # torch's multi-tensor kernels refuse a list that mixes the two kinds.
            group.update({option: False for option in ("foreach", "fused") if option in group})
    optimizer.state.clear()
    adapt_optimizer(optimizer, {old: current[name] for old, name in names.items()})
    _follow_in_attributes(optimizer, {id(old): current[name] for old, name in names.items()})
    if hasattr(optimizer, "parameter_names"):
        optimizer.parameter_names = {parameter: name for name, parameter in current.items()}
    if state is not None:
        held = parameters_of(optimizer)
        state["state"] = {
            index: {key: shards.follow_parameter(held[index], value) for key, value in entries.items()}
            if isinstance(index, int)
            else entries
            for index, entries in own_state(state["state"], held).items()
        }
        optimizer.load_state_dict(state)


def _follow_in_attributes(optimizer: Optimizer, successors: dict[int, Tensor]) -> None:
    """An optimizer may keep sets, lists or dicts of its own, of parameters or of their ids."""

    def followed(item: Any) -> Any:
        if type(item) is int and item in successors:
            return id(successors[item])
        return successors.get(id(item), item)

    for name, value in vars(optimizer).items():
        if isinstance(value, dict):
            for key in [key for key in value if followed(key) is not key]:
                value[followed(key)] = value.pop(key)
            value.update({key: followed(item) for key, item in value.items()})
        elif type(value) in (list, tuple, set, frozenset) and any(followed(item) is not item for item in value):
            vars(optimizer)[name] = type(value)(map(followed, value))


def require_trainable_parameters(model: nn.Module, optimizer: Optimizer) -> None:
    known = set(model.parameters())
    trainable = [parameter for parameter in parameters_of(optimizer) if parameter.requires_grad]
    foreign = sum(parameter not in known for parameter in trainable)
    if foreign == len(trainable):
        raise ValueError(
            "The optimizer holds none of the model's trainable parameters. Build it from this model, after "
            "enable_lora() and before boost()."
        )
    if foreign:
        warnings.warn(
            f"{foreign} of the optimizer's parameters aren't in the model, so their gradients won't be averaged over "
            "the ranks. Make them part of the model.",
            stacklevel=4,
        )
