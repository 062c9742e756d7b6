"""Clipping to a percentile of recent global gradient norms."""

import torch
from torch import Tensor

_HISTORY_LENGTH = 100


def record_norm(history: Tensor | None, norm: Tensor) -> Tensor:
    """The last norms, ending with `norm`. NaN marks a place with no usable norm."""
    if history is None:
        history = norm.new_full((_HISTORY_LENGTH,), torch.nan)
    # As a limit, zero would stop training and infinity would stop clipping.
    usable = norm.isfinite() & (norm > 0)
    return torch.cat([history[1:].to(norm), norm.where(usable, torch.nan)[None]])


def scale_to_percentile(history: Tensor, percentile: float) -> Tensor:
    """The factor, at most 1, that brings the newest norm down to `percentile` of `history`."""
    # Rounding the position down lets a spike be clipped even while it is the top of a short history.
    position = ((~history.isnan()).sum() - 1).clamp_min(0).double() * percentile // 100
    limit = history.sort().values.gather(0, position.long()[None])[0]  # NaN sorts last.
    return torch.where(history[-1] > limit, limit / history[-1], 1.0)
