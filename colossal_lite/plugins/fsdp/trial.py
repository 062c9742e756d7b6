"""What a transformers decoder does with its weights, as a stand-in for it shows."""

import copy
from collections.abc import Callable
from contextlib import suppress
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from ..._compat import tree_leaves
from ...transforms.patching import patch
from ...transforms.stand_in import try_on_stand_in


class Findings(NamedTuple):
    """Modules go by their names. All is empty if the stand-in doesn't run."""

    classes: dict[str, type]
    # Linear layers whose weight is used through autocast alone.
    rounded: set[str]
    # Of the embedding and the head, those whose weights are used in their own call alone.
    self_contained: set[str]


_findings: dict[tuple[type, str], Findings] = {}


def findings(decoder: Any) -> Findings:
    if (key := (type(decoder), repr(decoder.config.to_dict()))) not in _findings:
        _findings[key] = Findings({}, set(), set())
        with suppress(Exception):  # A model's code can raise anything.
            _findings[key] = try_on_stand_in(type(decoder), copy.deepcopy(decoder.config), _try)
    return _findings[key]


def _try(model: Any) -> Findings:
    modules, ids, uses = dict(model.named_modules()), torch.arange(5, 9)[None], _Uses()
    ends = {model.get_input_embeddings(), model.get_output_embeddings()} - {None}
    for end in ends:
        patch(end, "forward", uses.call, end)
    with torch.autocast("cpu", torch.bfloat16), uses:
        for training in (True, False):
            model.train(training)(input_ids=ids, labels=ids, use_cache=False)
    rounded = uses.rounded - uses.other
    return Findings(
        {name: type(module) for name, module in modules.items()},
        {name for name, module in modules.items() if type(module) is nn.Linear and id(module.weight) in rounded},
        {name for name, end in modules.items() if end in ends and uses.outside.isdisjoint(map(id, end.parameters()))},
    )


class _Uses(TorchFunctionMode):
    """Sorts parameters by what is done with them. All still runs in fp32, as a cast would give them memory."""

    def __init__(self) -> None:
        super().__init__()
        self.rounded: set[int] = set()
        self.other: set[int] = set()
        self.outside: set[int] = set()
        self._called: set[int] = set()

    def call(self, module: nn.Module, forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        self._called = set(map(id, module.parameters()))
        outputs = forward(*args, **kwargs)
        self._called = set()
        return outputs

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        fact = getattr(func, "__self__", None)
        leaves = () if fact is Tensor.shape else tree_leaves((args, kwargs))
        used = {id(leaf) for leaf in leaves if isinstance(leaf, nn.Parameter)}
        # A shard may have another device and dtype than what is gathered.
        self.outside |= used - self._called
        if func is F.linear and torch.is_autocast_enabled("cpu"):
            self.rounded |= used
        elif fact is not Tensor.device:
            self.other |= used
        with torch.autocast("cpu", enabled=False):
            return func(*args, **kwargs or {})
