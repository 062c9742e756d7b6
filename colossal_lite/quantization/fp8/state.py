"""What one rank remembers about a model's FP8 communication."""

from collections.abc import Mapping, Sequence

import torch
from torch import Tensor


class FP8State:
    """Counts traffic, and holds the residuals of error feedback.

    Attributes:
        bytes_sent: What this rank has sent for gradients and parameters, exact parts included.
        bytes_saved: How much more the same collectives would have sent uncompressed.
    """

    def __init__(self) -> None:
        self.bytes_sent = 0
        self.bytes_saved = 0
        self._shapes: dict[str, tuple[int, ...]] = {}
        self._residuals: dict[str, Tensor] = {}
        # Backward works on copies: a skipped step throws its gradients away, and what they owed with them.
        self._pending: dict[str, Tensor] = {}

    def finish_step(self, skipped: bool) -> None:
        """Call after each optimizer step, or in place of one that the loss scaler skipped."""
        if not skipped:
            self._residuals.update(self._pending)
        self._pending.clear()

    def rescale(self, factor: float) -> None:
        """Call when the loss scale is multiplied by `factor`."""
        for residual in (*self._residuals.values(), *self._pending.values()):
            residual.mul_(factor)

    def state_dict(self) -> dict[str, Tensor]:
        """A CPU copy of this rank's residuals, by parameter name."""
        return {name: residual.to("cpu", copy=True) for name, residual in (self._residuals | self._pending).items()}

    def load_state_dict(self, residuals: Mapping[str, Tensor]) -> None:
        """Replaces the residuals. Those that are missing start from zero."""
        for name, residual in residuals.items():
            if self._shapes.get(name) != tuple(residual.shape):
                raise ValueError(
                    f"The FP8 residual {name!r} of shape {tuple(residual.shape)} doesn't fit this run. Resume with "
                    "error_feedback=True and the same model, plugin and ranks, or load {} to start from zero."
                )
        self._residuals = {name: residual.to(torch.float32, copy=True) for name, residual in residuals.items()}
        self._pending.clear()

    def count(self, sent: int, uncompressed: int) -> None:
        self.bytes_sent += sent
        self.bytes_saved += uncompressed - sent

    def declare(self, name: str, shape: tuple[int, ...]) -> None:
        self._shapes[name] = shape

    def borrow(self, names: Sequence[str], device: torch.device) -> list[Tensor] | None:
        """The residuals for a collective to update in place, or None without error feedback."""
        if not self._shapes:
            return None
        for name in names:
            if name in self._pending:
                continue
            if name in self._residuals:
                self._pending[name] = self._residuals[name].to(device, copy=True)
            else:
                self._pending[name] = torch.zeros(self._shapes[name], dtype=torch.float32, device=device)
        return [self._pending[name] for name in names]


def all_reduce_bytes(size: int, ranks: int) -> int:
    """What each rank sends in a ring all-reduce of `size` bytes."""
    return 2 * size * (ranks - 1) // ranks
