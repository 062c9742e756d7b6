"""What one rank remembers about a model's FP8 communication."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor

from .codec import Codec
from .config import FP8Config
from .exchange import Exchange


class FP8State:
    """Counts traffic, and holds the residuals of error feedback.

    Attributes:
        bytes_sent: What this rank has sent for gradients and parameters, exact parts included.
        bytes_saved: How much more the same collectives would have sent uncompressed.
    """

    def __init__(self, config: FP8Config) -> None:
        self.config, self.codec = config, Codec(config.format, config.block_size)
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

    def count(self, uncompressed: int, work: Any) -> Any:
        """Returns `work`, which is one of our handles, or else comes from a collective that sent everything."""
        sent = getattr(work, "bytes_sent", uncompressed)
        self.bytes_sent += sent
        self.bytes_saved += uncompressed - sent
        return work

    @contextmanager
    def leaving_no_trace(self) -> Iterator[None]:
        """For collectives whose results are thrown away."""
        kept, self._shapes = (self._shapes, self.bytes_sent, self.bytes_saved), {}
        try:
            yield
        finally:
            self._shapes, self.bytes_sent, self.bytes_saved = kept

    def declare(self, name: str, shape: tuple[int, ...]) -> None:
        if self.config.error_feedback:
            self._shapes[name] = shape

    def exchange(self, group: Any, sizes: dict[str, int], device: torch.device, async_op: bool) -> Exchange:
        """For the gradients with these names and sizes. It updates their residuals in place."""
        for name in [name for name in sizes if name in self._shapes and name not in self._pending]:
            pending = self._pending[name] = torch.empty(self._shapes[name], dtype=torch.float32, device=device)
            pending.copy_(self._residuals[name]) if name in self._residuals else pending.zero_()
        residuals = [self._pending[name] for name in sizes if name in self._shapes]
        return Exchange(group, self.codec, async_op, list(sizes.values()), residuals)


def all_reduce_bytes(size: int, ranks: int) -> int:
    """What each rank sends in a ring all-reduce of `size` bytes."""
    return 2 * size * (ranks - 1) // ranks
