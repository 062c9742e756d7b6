"""Whether a model's code keeps the samples of a packed row apart, tried on a stand-in."""

import copy
import re
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.distributed.fsdp import FSDPModule

from ..errors import brief
from .stand_in import try_on_stand_in

# Settings that change what a model does once a row is longer than they are.
_LIMIT = re.compile(r"\w*(window|chunk)(_size)?|index_topk|floor_scale")
Limits = tuple[tuple[str, int], ...]


class Verdict(NamedTuple):
    obstacle: str | None  # to taking the row as it is
    may_pad: bool


_verdicts: dict[tuple[type, str], Verdict] = {}


def takes_packed_rows(model: Any, longest: int) -> bool:
    """As they are, at any length up to `longest`."""
    lengths = [0, longest, *(limit for limit in _limits(model.config).values() if limit < longest)]
    reached = {scaled_limits(model.config, length) for length in lengths}
    model_class = next(own for own in type(model).__mro__ if not issubclass(own, FSDPModule))
    return not any(judge(model_class, model.config, limits).obstacle for limits in reached)


def scaled_limits(config: Any, length: int) -> Limits:
    """With these, the trial's short row reaches the limits that one of `length` does, and no others."""
    return tuple((name, min(value, 4 if value <= length else 32)) for name, value in _limits(config).items())


def _limits(config: Any) -> dict[str, int]:
    settings = vars(config.get_text_config())
    return {name: value for name, value in settings.items() if type(value) is int and _LIMIT.fullmatch(name)}


def judge(model_class: type, config: Any, limits: Limits) -> Verdict:
    config = copy.deepcopy(config)
    config.get_text_config().update(dict(limits))
    if (key := (model_class, repr(config.to_dict()))) not in _verdicts:
        try:
            is_apart, may_pad = try_on_stand_in(model_class, config, _gives_each_its_own)
            _verdicts[key] = Verdict(None if is_apart else "in one row, they would affect each other", may_pad)
        except Exception as error:  # A model's code can raise anything.
            _verdicts[key] = Verdict(f"it couldn't be tried on a packed row ({brief(error)})", True)
    return _verdicts[key]


def _gives_each_its_own(model: Any) -> tuple[bool, bool]:
    """Whether a sample has its own logits in a packed row; and whether it has, at least, in a padded one."""
    ids, positions = torch.arange(5, 23)[None], torch.cat([torch.arange(length) for length in (7, 9, 2)])[None]
    alone = model(input_ids=ids[:, 7:16], use_cache=False).logits

    def error(logits: Tensor) -> float:
        # Against how much the tokens differ, so that logits which say nothing prove nothing.
        return float((logits - alone).norm() / (alone - alone.mean(1)).norm())

    is_real = (torch.arange(18) < 9).long()[None]
    rounding = error(model(input_ids=ids.roll(-7) * is_real, attention_mask=is_real, use_cache=False).logits[:, :9])
    if not rounding < 1e-2:
        return False, False
    try:
        packed = model(input_ids=ids, position_ids=positions, use_cache=False).logits[:, 7:16]
    except TypeError:  # It takes no positions.
        return False, True
    return error(packed) < 1e-4 + 5 * rounding, True
