"""Clipping to a percentile of recent global gradient norms."""

from collections.abc import Sequence

import torch
import torch.distributed as dist
from torch import Tensor

from colossal_lite.optim.moments import reduced_over_shards
from colossal_lite.shards import local, shard_group

_HISTORY_LENGTH = 100


def record_gradient_norm(history: Tensor | None, gradients: Sequence[Tensor]) -> Tensor:
    """The last norms, ending with that of `gradients`. NaN marks a place with no usable norm."""
    norm = _global_norm(gradients)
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


def _global_norm(gradients: Sequence[Tensor]) -> Tensor:
    # Replicas hold the same gradient, so squares are summed across shards only.
    by_layout: dict[tuple[dist.ProcessGroup | None, torch.device], list[Tensor]] = {}
    for gradient in gradients:
        by_layout.setdefault((shard_group(gradient), gradient.device), []).append(gradient)
    squares = []
    for alike in by_layout.values():
        norms = torch.stack([torch.linalg.vector_norm(local(gradient), dtype=torch.float32) for gradient in alike])
        squares.append(reduced_over_shards(norms.double().square().sum(), alike[0]).to(gradients[0].device))
    return torch.stack(squares).sum().sqrt().float()
