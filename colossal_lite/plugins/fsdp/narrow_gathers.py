"""Gathers a block's fp32 matrices in the compute dtype, where autocast would round them at each use anyway.

That is half the bytes, and the same numbers. Gradients stay in fp32. A stand-in for the model shows which matrices are
used in no other way.
"""

import copy
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from ..._compat import ShardedParameter, has_hooks, keep_gradients_wide, sharded_parameters, tree_leaves
from ...interface.precision import Precision
from ...transforms.patching import runs_own_forward
from ...transforms.stand_in import try_on_stand_in
from ...transforms.structure import language_model

_HARMLESS_FACTS = {Tensor.shape, Tensor.device}
_trials: dict[tuple[type, str], tuple[dict[str, type], set[str]]] = {}


def layers_that_autocast_rounds(model: Any) -> set[nn.Module]:
    """None unless the model is a transformers decoder, as its class builds it."""
    modules = dict(model.named_modules())
    if language_model(model) is not model or has_hooks(*modules.values()):
        return set()
    classes, names = _tried(type(model), model.config)
    is_as_built = classes == {name: type(module) for name, module in modules.items()}
    return {modules[name] for name in names} if is_as_built and all(map(runs_own_forward, modules.values())) else set()


def _tried(model_class: type, config: Any) -> tuple[dict[str, type], set[str]]:
    if (key := (model_class, repr(config.to_dict()))) not in _trials:
        _trials[key] = {}, set()
        with suppress(Exception):  # A model's code can raise anything.
            _trials[key] = try_on_stand_in(model_class, copy.deepcopy(config), _try)
    return _trials[key]


def _try(model: Any) -> tuple[dict[str, type], set[str]]:
    modules, ids = dict(model.named_modules()), torch.arange(5, 9)[None]
    with torch.autocast("cpu", torch.bfloat16), _Uses() as uses:
        for training in (True, False):
            model.train(training)(input_ids=ids, labels=ids, use_cache=False)
    rounded = uses.rounded - uses.other
    names = {name for name, module in modules.items() if type(module) is nn.Linear and id(module.weight) in rounded}
    return {name: type(module) for name, module in modules.items()}, names


class _Uses(TorchFunctionMode):
    """Sorts parameters by what is done with them. All still runs in fp32, as a cast would give them memory."""

    def __init__(self) -> None:
        super().__init__()
        self.rounded: set[int] = set()
        self.other: set[int] = set()

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        used = [id(leaf) for leaf in tree_leaves((args, kwargs)) if isinstance(leaf, nn.Parameter)]
        if func is F.linear and torch.is_autocast_enabled("cpu"):
            self.rounded.update(used)
        elif used and not any(getattr(func, "__self__", None) is fact for fact in _HARMLESS_FACTS):
            self.other.update(used)
        with torch.autocast("cpu", enabled=False):
            return func(*args, **kwargs or {})


class NarrowGathers:
    """Not the root's: it stays gathered after forward, when a user's own loss may read the head."""

    def __init__(self, units: Sequence[Any], layers: set[nn.Module], precision: Precision) -> None:
        self._blocks, self._precision, self._dtype = units[1:], precision, torch.float32
        self._records: list[ShardedParameter] = []
        for block in self._blocks:
            matrices = (record for record in sharded_parameters(block) if record.slot[1] == "weight")
            if own := [r for r in matrices if layers.issuperset(r.owners) and r.sharded.dtype == torch.float32]:
                keep_gradients_wide(block, own)
                self._records += own

    def follow_precision(self) -> None:
        """Before a gather. A resumed run may go back to the dtype that it began in."""
        if self._records and self._dtype != self._precision.dtype:
            self._dtype = self._precision.dtype
            for block in self._blocks:
                block.reshard()
            for record in self._records:
                record.gather_as(self._dtype)
