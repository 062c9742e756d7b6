"""Runs a user's loss apart from the model. Each item's part runs on one rank, so it must need no other."""

import numbers
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from ..distributed.meetings import refusing_meetings
from .items import Item, split_by_item

LossFunction = Callable[[Any, Any], Tensor]
_RUNS_ALONE = (
    "loss_fn runs on one rank, so it can't call a model that needs the others. Score the items with log_probs() "
    "before the step, and keep the results in the items."
)


def loss_and_gradient(loss_fn: LossFunction, members: list[Item], log_probs: Tensor) -> tuple[Tensor, Tensor | None]:
    """The sum of the items' parts, and its gradient with respect to `log_probs`, if it has one."""
    start = log_probs.detach().requires_grad_()
    parts = [start.new_zeros(())]
    for item, own in zip(members, split_by_item(start, members), strict=True):
        with refusing_meetings(_RUNS_ALONE):
            part = loss_fn(item.given, own)
        if not isinstance(part, Tensor | numbers.Real) or torch.as_tensor(part).numel() != 1:
            found = f"a tensor of shape {tuple(part.shape)}" if isinstance(part, Tensor) else repr(part)
            raise TypeError(f"loss_fn must return one number, the item's part of the loss, but gave {found:.60}.")
        parts.append(torch.as_tensor(part).reshape(()).to(start))
    loss = torch.stack(parts).sum()
    if not loss.requires_grad:
        return loss, None
    _require_only_leaf(loss, start)
    return loss.detach(), torch.autograd.grad(loss, start)[0]


def _require_only_leaf(loss: Tensor, leaf: Tensor) -> None:
    """Nothing would sum another one's gradient over the ranks."""
    waiting: list[Any] = [loss.grad_fn]
    seen = set(waiting)
    while waiting:
        node = waiting.pop()
        if getattr(node, "variable", leaf) is not leaf:
            raise ValueError(
                f"loss_fn's result depends on a tensor of shape {tuple(node.variable.shape)} that requires gradients, "
                "but only log_probs may. Detach it; or, to train it, use booster.backward() on a loss of your own."
            )
        following = {other for other, _ in node.next_functions if other is not None} - seen
        seen |= following
        waiting += following
