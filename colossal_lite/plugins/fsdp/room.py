"""What a rank has room to keep through a whole step: its gradients, or the gathered model too."""

import math

from ...accelerator import free_memory, working_memory
from ...distributed.meetings import meet
from ...distributed.peers import Peers

# Of gradients that a rank may keep whole through a step. Only an adapter on experts tends to pass the second.
_SMALL_GRADIENT_BYTES, _SMALL_ADAPTER_BYTES = 1 << 28, 1 << 30
# Of weights for which waiting for the other ranks at each unit isn't worth the memory that it saves.
_SMALL_MODEL_BYTES = 1 << 30


def keeps_whole_gradients(has_adapter: bool, trained_bytes: int) -> bool:
    return trained_bytes <= (_SMALL_ADAPTER_BYTES if has_adapter else _SMALL_GRADIENT_BYTES)


def is_small(model_bytes: int) -> bool:
    return model_bytes <= _SMALL_MODEL_BYTES


def has_room_for(model_bytes: int, spare_bytes: int) -> bool:
    """To stay gathered, with as much again to spare."""
    return 2 * model_bytes <= spare_bytes


class Room:
    """`gathers_once` says whether the model stays gathered through a step. None: in the steps that have room for it.

    All ranks make the same calls, and get the same answers.
    """

    def __init__(self, peers: Peers, model_bytes: int, gathers_once: bool | None) -> None:
        self._peers, self.model_bytes, self.gathers_once = peers, model_bytes, gathers_once
        self._tokens = math.inf
        # What steps have needed unit by unit, by the tokens in their longest micro-batch.
        self._needs: dict[float, int] = {}

    def holds_model(self, beside: int = 0) -> bool:
        return all(meet(self._peers, has_room_for(self.model_bytes, free_memory(self._peers.size) - beside)))

    def begin_step(self, tokens: float, defers_reduction: bool) -> bool:
        """Whether a step, with so many tokens in its longest micro-batch, gathers once."""
        self._tokens = tokens
        # A whole model's gradients are sent last. Only if they would be anyway are the sums the same either way.
        if self.gathers_once is not None or not defers_reduction:
            return bool(self.gathers_once) and defers_reduction
        needs = [need for longest, need in self._needs.items() if longest >= tokens]
        return bool(needs) and self.holds_model(beside=min(needs))

    def end_step(self) -> None:
        """Notes the most that any rank has needed, since the longest micro-batch may come to another one next time."""
        if self.gathers_once is None and max(self._needs, default=0) < self._tokens < math.inf:
            self._needs[self._tokens] = max(meet(self._peers, working_memory()))

    def note_repeated_unit(self) -> None:
        """It sends its gradients twice, which rounds otherwise than sending them last."""
        if self.gathers_once is None and self._tokens < math.inf:
            self.gathers_once = False
