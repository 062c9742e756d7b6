"""Keeps FSDP's gathers matched when the ranks don't run the same units.

Before each unit, forward and backward, the ranks tell each other which one they need. Without gradients, they help
with each other's gathers, so evaluation batches and generated lengths may differ. With gradients, different units are
an error: left alone they would hang, or quietly mix the shards of two units of the same size.
"""

from typing import Any
from weakref import WeakKeyDictionary, WeakValueDictionary

import torch

from ..._compat import is_gathered
from ...distributed.meetings import UNEVEN_CALLS, meet
from ...distributed.peers import Peers

_PASS_DONE, _EPOCH_DONE = -1, -2
# What a unit is entered for. The last is a backward under no_sync.
EVALUATING, GENERATING, TRAINING, BACKWARD, LOCAL_BACKWARD = range(5)
_NEEDS_GATHER, _FLAGS = 8, 16


def gather(unit: Any) -> None:
    # The buffers are reused, and training can't use ones that were made in inference mode.
    with torch.inference_mode(False), torch.no_grad():
        unit.unshard()


class Lockstep:
    """Shared by all the models of a plugin."""

    def __init__(self, peers: Peers) -> None:
        self._peers = peers
        self._count = 0
        # A plugin may outlive its models.
        self._units: WeakValueDictionary[int, Any] = WeakValueDictionary()
        self._names: WeakKeyDictionary[Any, str] = WeakKeyDictionary()

    def add(self, name: str, unit: Any) -> int:
        self._units[self._count], self._names[unit] = unit, name
        self._count += 1
        return self._count - 1

    def enter(self, index: int, purpose: int) -> None:
        unit = self._units[index]
        self._exchange(index * _FLAGS + purpose + _NEEDS_GATHER * (not is_gathered(unit)))
        if torch.is_inference_mode_enabled() and not is_gathered(unit):
            gather(unit)

    def finish_pass(self) -> None:
        while max(self._exchange(_PASS_DONE)) >= 0:
            pass

    def finish_epoch(self) -> None:
        while self._count and max(self._exchange(_EPOCH_DONE)) != _EPOCH_DONE:
            pass

    def _exchange(self, own: int) -> list[int]:
        messages = meet(self._peers, own)
        if len(set(messages)) == 1:
            return messages
        requests = [message for message in messages if message >= 0]
        active = {message // _FLAGS for message in messages if message != _EPOCH_DONE}
        purposes = {request % _NEEDS_GATHER for request in requests}
        is_training = max(purposes, default=EVALUATING) >= TRAINING
        # A forward with gradients on some ranks alone does no harm, as long as no backward follows.
        is_one_forward = purposes <= {EVALUATING, TRAINING} and len(active) == 1
        if is_training and not is_one_forward and (len(purposes) > 1 or _EPOCH_DONE in messages):
            raise RuntimeError(f"Some ranks are in a training step that the others aren't in. {UNEVEN_CALLS}")
        if is_training and len(active) > 1:
            raise RuntimeError(self._describe_split(messages))
        for index in sorted({request // _FLAGS for request in requests if request & _NEEDS_GATHER}):
            unit = self._units[index]
            keep = is_gathered(unit) or index == own // _FLAGS
            unit.reshard()
            gather(unit)
            if not keep:
                unit.reshard()
        return messages

    def _describe_split(self, messages: list[int]) -> str:
        names = {index: self._names[unit] for index, unit in self._units.items()}
        places = {names.get(message // _FLAGS, "the end"): rank for rank, message in enumerate(messages)}
        where = "; ".join(f"rank {rank} is at {place}" for place, rank in places.items())
        return (
            f"The ranks took different branches of the model ({where}), but under FSDP all must train the same units "
            "in the same order. Pass an auto_wrap_policy that keeps the branches in one unit, or use TorchDDPPlugin."
        )
