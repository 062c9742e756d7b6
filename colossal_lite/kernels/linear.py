"""A linear layer's weight, quantized or dense, plus an optional low-rank adapter, as one autograd function.

The plain version is `F.linear` on the dense weight, plus peft's term.
Backward decodes or casts the weight again. A copy kept between the passes would be whole on every rank under FSDP.
"""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from .._compat import may_write_to_outputs


class StoredWeight(NamedTuple):
    """Codes and scales in `format`; or, with neither scales nor format, a dense (out, in) matrix of any dtype.

    A format has `multiply(rows, codes, scales, transposed)`.
    """

    values: Tensor
    scales: Tensor | None = None
    format: Any = None


class Adapter(NamedTuple):
    down: Tensor
    up: Tensor
    scaling: float
    dropped_input: Tensor | None = None  # None without dropout


def autocast_dtype(device: torch.device) -> torch.dtype | None:
    return torch.get_autocast_dtype(device.type) if torch.is_autocast_enabled(device.type) else None


def stored_linear(
    inputs: Tensor, weight: StoredWeight, bias: Tensor | None, dtype: torch.dtype, adapter: Adapter | None = None
) -> Tensor:
    """`inputs @ weight.T + bias`, plus the adapter's term, computed in `dtype`."""
    rows = inputs.reshape(-1, inputs.shape[-1]).to(dtype)
    down, up, scaling, dropped = adapter or (None, None, 1.0, None)
    if dropped is not None:
        dropped = dropped.reshape(rows.shape).to(dtype)
    outputs = _StoredLinear.apply(rows, dropped, down, up, bias, scaling, *weight)
    return outputs.view(*inputs.shape[:-1], outputs.shape[-1])


def _multiply(rows: Tensor, weight: StoredWeight, transposed: bool) -> Tensor:
    if weight.format is not None:
        return weight.format.multiply(rows, weight.values, weight.scales, transposed)
    dense = weight.values.to(rows.dtype)
    return rows @ (dense.T if transposed else dense)


class _StoredLinear(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, rows: Tensor, *inputs: Any) -> Tensor:
        # Autograd sees only tensors that are arguments themselves.
        dropped, down, up, bias, scaling, values, scales, stored_as = inputs
        outputs = _multiply(rows, StoredWeight(values, scales, stored_as), transposed=True)
        adapter_input = low_rank = None
        in_place = may_write_to_outputs()
        if down is not None and up is not None:
            adapter_input = rows if dropped is None else dropped
            low_rank = adapter_input @ down.to(rows.dtype).T
            addmm = Tensor.addmm_ if in_place else Tensor.addmm
            outputs = addmm(outputs, low_rank, up.to(rows.dtype).T, alpha=scaling)
        if bias is not None:
            outputs = outputs.add_(bias) if in_place else (outputs + bias).to(rows.dtype, copy=True)
        kept_rows = rows if values.requires_grad else None
        ctx.save_for_backward(values, scales, kept_rows, adapter_input, low_rank, down, up)
        ctx.stored_as, ctx.scaling, ctx.has_dropout = stored_as, scaling, dropped is not None
        return outputs

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        values, scales, rows, adapter_input, low_rank, down, up = ctx.saved_tensors
        needs_rows, needs_dropped, needs_down, needs_up, needs_bias = ctx.needs_input_grad[:5]
        if down is not None and torch.is_grad_enabled():
            # A second derivative has to see how `low_rank` came about.
            low_rank = adapter_input @ down.to(grad.dtype).T
        grad_rows = grad_dropped = grad_down = grad_up = None
        if needs_rows:
            grad_rows = _multiply(grad, StoredWeight(values, scales, ctx.stored_as), transposed=False)
        if down is not None:
            grad_low_rank = (grad @ up.to(grad.dtype)) * ctx.scaling
            if needs_down:
                grad_down = (grad_low_rank.T @ adapter_input).to(down.dtype)
            if needs_up:
                grad_up = (grad.T @ low_rank).to(up.dtype) * ctx.scaling
            if needs_dropped:
                grad_dropped = grad_low_rank @ down.to(grad.dtype)
            elif grad_rows is not None and not ctx.has_dropout:
                grad_rows.addmm_(grad_low_rank, down.to(grad.dtype))
        grad_bias = grad.sum(0, dtype=torch.promote_types(grad.dtype, torch.float32)) if needs_bias else None
        grad_values = None if rows is None else grad.T @ rows
        return grad_rows, grad_dropped, grad_down, grad_up, grad_bias, None, grad_values, None, None
