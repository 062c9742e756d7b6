"""A whole step in which groups of ranks share each row. The items are dealt to the groups."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils.checkpoint import get_device_states

from ..distributed.context_group import ContextGroup
from ..distributed.peers import Peers
from ..errors import SplitRefusedError
from ..interface import ModelWrapper
from ..transforms.split_rows import Stripe, running, splitting
from ..transforms.split_trial import why_not_split
from .custom_loss import LossFunction, loss_and_gradient
from .items import IGNORED, Item, Sample
from .runner import StepRunner


def require_splittable(model: Any) -> None:
    if reason := why_not_split(model):
        raise SplitRefusedError(reason)


class SplitStepRunner(StepRunner):
    def __init__(self, model: ModelWrapper, peers: Peers, group: ContextGroup) -> None:
        super().__init__(model, peers)
        self._group, self._ranks_a_row = group, group.size

    def forward_backward(self, *args: Any, **kwargs: Any) -> Tensor:
        # Its config or its adapter may have changed since boost().
        require_splittable(self._model.unwrap())
        with splitting(self._config), drawing_apart(self._group.rank, self._device):
            return super().forward_backward(*args, **kwargs)

    def log_probs(self, given: Iterable[Any], micro_tokens: int) -> list[Any]:
        with splitting(self._config):
            return super().log_probs(given, micro_tokens)

    def _cross_entropy(self, row: list[Sample], reduction: str) -> Tensor:
        """This rank's part: of the sum, or of each label's, which is 0 for those that another rank predicts."""
        stripe = Stripe([len(sample.ids) for sample in row], self._group)
        inputs, places, targets, order = striped(row, stripe)
        with running(stripe):
            losses = self._score(inputs, places, targets, reduction)
        if reduction == "sum":
            return losses
        everyones = losses.new_zeros(sum(sample.label_count for sample in row))
        return everyones.index_copy(0, torch.from_numpy(order).to(self._device, non_blocking=True), losses)

    def _loss_and_gradient(
        self, loss_fn: LossFunction, members: list[Item], values: Tensor
    ) -> tuple[Tensor, Any, bool]:
        """`loss_fn` still runs once for each item, on the group's first rank."""
        whole = self._group.sum(values.detach().clone())
        loss, gradient = (
            loss_and_gradient(loss_fn, members, whole) if self._group.rank == 0 else (whole[:0].sum(), None)
        )
        return loss, self._group.sum(torch.zeros_like(whole) if gradient is None else gradient), gradient is not None


@contextmanager
def drawing_apart(rank: int, device: torch.device) -> Iterator[None]:
    """Ranks are often seeded alike, and neighbouring tokens would then share their dropout masks."""

    def states() -> Tensor:
        return torch.cat([torch.get_rng_state(), *get_device_states(torch.empty(0, device=device))[1]])

    def draw() -> int:
        return int(torch.randint(1 << 31, (), device="cpu"))

    with torch.random.fork_rng([device] if device.type == "cuda" else []):
        torch.manual_seed(draw() + rank)
        before = states()
        yield
        has_drawn = not torch.equal(states(), before)
    # The next step needs another seed. Without dropout, the user's random numbers stay those of a run with no split.
    if has_drawn:
        draw()


def striped(row: list[Sample], stripe: Stripe) -> tuple[dict[str, Any], np.ndarray, np.ndarray, np.ndarray]:
    """The model's inputs, on the host; the places that predict a label; those labels; and their order in the row."""
    ids, labels = map(np.concatenate, zip(*row, strict=True))
    # Shifted before the split. No sample's first token has a label, so none passes to the sample before.
    following = np.roll(labels, -1)
    places = np.flatnonzero(stripe.is_real & (following[stripe.in_row] != IGNORED))
    columns = {"input_ids": ids[stripe.in_row], "position_ids": stripe.positions}
    inputs = {name: torch.from_numpy(column)[None] for name, column in columns.items()} | {"use_cache": False}
    in_row = stripe.in_row[places]
    return inputs, places, following[in_row], np.cumsum(following != IGNORED)[in_row] - 1
