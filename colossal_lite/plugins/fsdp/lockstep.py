"""Keeps FSDP's gathers matched when the ranks don't run the same units.

Before each unit, forward and backward, the ranks tell each other which one they need. Without gradients, they help
with each other's gathers, so evaluation batches and generated lengths may differ. With gradients, different units are
an error: left alone they would hang, or quietly mix the shards of two units of the same size.
"""

from typing import Any

import torch

from ..._compat import is_gathered
from ...distributed.peers import Peers

_PASS_DONE, _EPOCH_DONE = -1, -2
_TRAINING, _NEEDS_GATHER, _FLAGS = 1, 2, 4


def _gather(unit: Any) -> None:
    # The buffers are reused, and training can't use ones that were made in inference mode.
    with torch.inference_mode(False), torch.no_grad():
        unit.unshard()


class Lockstep:
    """Shared by all the models of a plugin."""

    def __init__(self, peers: Peers) -> None:
        self._peers = peers
        self._units: list[tuple[str, Any]] = []

    def add(self, name: str, unit: Any) -> int:
        self._units.append((name, unit))
        return len(self._units) - 1

    def enter(self, index: int, training: bool) -> None:
        _, unit = self._units[index]
        self._exchange(index * _FLAGS + _TRAINING * training + _NEEDS_GATHER * (not is_gathered(unit)))
        if torch.is_inference_mode_enabled() and not is_gathered(unit):
            _gather(unit)

    def finish_pass(self) -> None:
        while max(self._exchange(_PASS_DONE)) >= 0:
            pass

    def finish_epoch(self) -> None:
        while self._units and max(self._exchange(_EPOCH_DONE)) != _EPOCH_DONE:
            pass

    def _exchange(self, own: int) -> list[int]:
        messages = self._peers.gather_number(own)
        if len(set(messages)) == 1:
            return messages
        requests = [message for message in messages if message >= 0]
        active = {message // _FLAGS for message in messages if message != _EPOCH_DONE}
        if len(active) > 1 and any(request & _TRAINING for request in requests):
            raise RuntimeError(self._describe_split(messages))
        for index in sorted({request // _FLAGS for request in requests if request & _NEEDS_GATHER}):
            _, unit = self._units[index]
            keep = is_gathered(unit) or index == own // _FLAGS
            unit.reshard()
            _gather(unit)
            if not keep:
                unit.reshard()
        return messages

    def _describe_split(self, messages: list[int]) -> str:
        places = {self._units[m // _FLAGS][0] if m >= 0 else "the end": rank for rank, m in enumerate(messages)}
        where = "; ".join(f"rank {rank} is at {place}" for place, rank in places.items())
        return (
            f"The ranks took different branches of the model ({where}), but under FSDP all must train the same units "
            "in the same order. Pass an auto_wrap_policy that keeps the branches in one unit, or use TorchDDPPlugin."
        )
