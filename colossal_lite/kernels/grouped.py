"""Rows that are sorted by expert, each times its expert's matrix.

The plain version is a loop over the experts. Codes are decoded, and dense weights cast, a few experts at a time, and
again in backward.
"""

import itertools
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.utils.weak import WeakTensorKeyDictionary

from .linear import StoredWeight

# The most weights and experts that are dense at once, but always one expert. A CPU's then stay in its cache.
_AT_ONCE = {"cpu": (1 << 20, 8), "cuda": (1 << 27, 32)}
_ALIGNMENT = 16
# A layer's products share their `ends`, and so one read from the device.
_on_host = WeakTensorKeyDictionary()


class Groups(NamedTuple):
    """Of all the `experts`, those from `first` on have rows, which stop at their `ends`."""

    ends: Tensor
    experts: int
    first: int
    tuned_for: str

    @property
    def bounds(self) -> list[int]:
        if self.ends not in _on_host:
            _on_host[self.ends] = self.ends.tolist()
        return [0, *_on_host[self.ends]]

    def runs(self, most: int) -> Iterator[range]:
        """Of at most so many groups. The empty ones around each are left out."""
        used = [at for at, (start, end) in enumerate(itertools.pairwise(self.bounds)) if end > start]
        while used:
            run = [at for at in used if at < used[0] + most]
            used = used[len(run) :]
            yield range(run[0], run[-1] + 1)


def even_ends(groups: int, size: int, device: torch.device) -> Tensor:
    ends = torch.arange(1, groups + 1, dtype=torch.int32, device=device) * size
    _on_host[ends] = [size * (at + 1) for at in range(groups)]
    return ends


def grouped_product(rows: Tensor, weight: StoredWeight, groups: Groups, transposed: bool = False) -> Tensor:
    """`rows @ weight[expert]`, or its transpose, in the dtype of `rows`. Rows after the last group get no values.

    A dense `weight` is 3-D, and may be on another device. A format has the experts' rows one after another.
    """
    return _GroupedProduct.apply(rows, *weight, groups, transposed)


class _GroupedProduct(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, rows: Tensor, values: Tensor, scales: Any, kind: Any, groups: Groups, flip: bool) -> Tensor:
        ctx.save_for_backward(rows if values.requires_grad else None, values, scales)
        ctx.kind, ctx.groups, ctx.flip = kind, groups, flip
        with torch.autocast(rows.device.type, enabled=False):
            return _multiply(rows, StoredWeight(values, scales, kind), groups, flip)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        rows, values, scales = ctx.saved_tensors
        grad_rows = grad_values = None
        if ctx.needs_input_grad[0]:
            grad_rows = grouped_product(grad, StoredWeight(values, scales, ctx.kind), ctx.groups, not ctx.flip)
        if ctx.needs_input_grad[1]:
            grad_values = _GroupedOuterProduct.apply(*((grad, rows) if ctx.flip else (rows, grad)), ctx.groups)
        return grad_rows, grad_values, None, None, None, None


class _GroupedOuterProduct(torch.autograd.Function):
    """`left.T @ right` over each expert's rows."""

    @staticmethod
    def forward(ctx: Any, left: Tensor, right: Tensor, groups: Groups) -> Tensor:
        ctx.save_for_backward(left, right)
        ctx.groups, ends = groups, groups.ends
        if _has_grouped_mm(left.device, left.dtype):
            # By rows: a GPU can't start a group in the middle of 16 bytes.
            sums = F.grouped_mm(_aligned(left, by_rows=True).T, _aligned(right, by_rows=True), offs=ends)
            # A kernel may leave the result of an empty group unwritten.
            sums.masked_fill_((ends == F.pad(ends[:-1], (1, 0)))[:, None, None], 0)
        else:
            sums = torch.stack([left[a:b].T @ right[a:b] for a, b in itertools.pairwise(groups.bounds)])
        others = groups.first, groups.experts - groups.first - len(ends)
        return F.pad(sums, (0, 0, 0, 0, *others)) if any(others) else sums

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        (left, right), weight = ctx.saved_tensors, StoredWeight(grad)
        return grouped_product(right, weight, ctx.groups, True), grouped_product(left, weight, ctx.groups), None


def _multiply(rows: Tensor, weight: StoredWeight, groups: Groups, flip: bool) -> Tensor:
    kind, values = weight.format, weight.values
    height, width = values.shape[1:] if kind is None else (kind.rows // groups.experts, kind.columns)

    def dense(run: range) -> Tensor:
        first, end = groups.first + run.start, groups.first + run.stop
        if kind is None:
            matrices = values[first:end].to(rows.device, rows.dtype)
        else:
            matrices = kind.decode(*weight[:2], rows.dtype, range(first * height, end * height)).view(-1, height, width)
        return matrices.mT if flip else matrices

    most_weights, most = _AT_ONCE.get(groups.tuned_for, _AT_ONCE["cuda"])
    everyone, is_grouped = range(len(groups.ends)), _has_grouped_mm(rows.device, rows.dtype)
    is_ready = kind is None and (values.device, values.dtype) == (rows.device, rows.dtype)
    # An adapter's matrices are thin, so all of them at once take little.
    is_thin = kind is None and (values.requires_grad or values.numel() <= most_weights)
    most = min(most, max(most_weights // (height * width), 1)) if is_grouped else 1
    if is_grouped and (is_ready or is_thin or len(everyone) <= most):
        return F.grouped_mm(_aligned(rows), _aligned(dense(everyone)), offs=groups.ends)
    outputs, bounds = rows.new_empty(len(rows), height if flip else width), groups.bounds
    for run in groups.runs(most):
        own = slice(bounds[run.start], bounds[run.stop])
        if len(run) == 1:
            torch.mm(rows[own], dense(run)[0], out=outputs[own])
        else:
            ends = groups.ends[run.start : run.stop] - own.start
            outputs[own] = F.grouped_mm(_aligned(rows[own]), _aligned(dense(run)), offs=ends)
    return outputs


def _has_grouped_mm(device: torch.device, dtype: torch.dtype) -> bool:
    is_too_old = device.type == "cuda" and torch.cuda.get_device_capability(device) < (8, 0)
    return dtype != torch.float64 and not is_too_old


def _aligned(matrices: Tensor, by_rows: bool = False) -> Tensor:
    """As grouped_mm needs them: rows, or else columns, that are dense and start at multiples of 16 bytes."""
    unit = _ALIGNMENT // matrices.element_size()
    for view in (matrices,) if by_rows else (matrices, matrices.mT):
        *outer, inner = view.stride()
        is_dense = inner == 1 and outer[-1] >= view.shape[-1]
        if is_dense and not any(step % unit for step in (*outer, view.storage_offset())):
            return matrices
    width = matrices.shape[-1]
    return matrices.new_empty(*matrices.shape[:-1], width + -width % unit)[..., :width].copy_(matrices)
