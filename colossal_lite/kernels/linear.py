"""Linear layers on one input, quantized or dense, each with an optional low-rank adapter, as one autograd function.

The plain version is `F.linear` on each dense weight, plus peft's term.
Backward decodes or casts a weight again. A copy kept between the passes would be whole on every rank under FSDP.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .._compat import foreach_copy_, may_write_to_outputs
from .checked import CheckedKernel


class StoredWeight(NamedTuple):
    """Codes and scales in `format`; or, with neither scales nor format, a dense (out, in) matrix of any dtype.

    A format has `decode(codes, scales, dtype)` and `multiply(rows, codes, scales, transposed)`.
    """

    values: Tensor
    scales: Tensor | None = None
    format: Any = None


class Projection(NamedTuple):
    weight: StoredWeight
    bias: Tensor | None
    # The adapter's.
    down: Tensor | None = None
    up: Tensor | None = None


def autocast_dtype(device: torch.device) -> torch.dtype | None:
    return torch.get_autocast_dtype(device.type) if torch.is_autocast_enabled(device.type) else None


def stored_linear(inputs: Tensor, weight: StoredWeight, bias: Tensor | None, dtype: torch.dtype) -> Tensor:
    return project(inputs, [Projection(weight, bias)], dtype)[0]


def project(
    inputs: Tensor,
    layers: Sequence[Projection],
    dtype: torch.dtype,
    scaling: float = 1.0,
    dropped: Tensor | None = None,
) -> list[Tensor]:
    """For each layer, `inputs @ weight.T + bias` plus `scaling` times its adapter's term, computed in `dtype`.

    Under dropout the adapters read `dropped`.
    """
    rows = inputs.reshape(-1, inputs.shape[-1]).to(dtype)
    if dropped is not None:
        dropped = dropped.reshape(rows.shape).to(dtype)
    # Autograd sees only tensors that are arguments themselves.
    tensors = [tensor for weight, *others in layers for tensor in (weight.values, weight.scales, *others)]
    outputs = _StoredLinear.apply(rows, dropped, scaling, tuple(layer.weight.format for layer in layers), *tensors)
    return [output.view(*inputs.shape[:-1], output.shape[-1]) for output in outputs]


def weight_gradient(grad: Tensor, rows: Tensor) -> Tensor:
    """`grad.T @ rows`. A GPU hands its fp32 sums over as they are, which saves rounding them and casting them back."""
    if grad.element_size() != 2 or torch.is_grad_enabled():
        return grad.T @ rows
    return _WIDE_PRODUCT.choose(grad.device, grad.dtype)(grad.T, rows)


_WIDE_PRODUCT = CheckedKernel(
    "weight gradient in fp32",
    lambda left, right: torch.mm(left, right, out_dtype=torch.float32),
    torch.mm,
    lambda noise: (noise(37, 24).T, noise(37, 48)[:, 16:32]),
)


def _layers(tensors: Sequence[Any], formats: Sequence[Any]) -> list[Any]:
    each = [tensors[5 * at : 5 * at + 5] for at in range(len(formats))]
    return [Projection(StoredWeight(own[0], own[1], kind), *own[2:]) for own, kind in zip(each, formats, strict=True)]


def _multiply(rows: Tensor, weight: StoredWeight, transposed: bool) -> Tensor:
    if weight.format is not None:
        return weight.format.multiply(rows, weight.values, weight.scales, transposed)
    dense = weight.values.to(rows.dtype)
    return rows @ (dense.T if transposed else dense)


def _dense(weight: StoredWeight, dtype: torch.dtype) -> Tensor:
    return weight.values.to(dtype) if weight.format is None else weight.format.decode(*weight[:2], dtype)


def _scaled_product(left: Tensor, right: Tensor, factor: float) -> Tensor:
    if torch.compiler.is_compiling():
        return left @ right * factor
    return torch.addmm(left.new_empty(()), left, right, beta=0, alpha=factor)


def _joined(parts: Sequence[Tensor], dim: int) -> Tensor:
    return parts[0] if len(parts) == 1 else torch.cat(list(parts), dim)


def _adapters(layers: Sequence[Any], dtype: torch.dtype) -> list[Tensor]:
    """In `dtype`, by one launch: all the down matrices as one, then each up matrix."""
    downs, ups = [layer.down for layer in layers], [layer.up for layer in layers]
    # A second derivative has to see how they came about.
    if downs[0].dtype == dtype or torch.is_grad_enabled() or torch.compiler.is_compiling():
        return [matrix.to(dtype) for matrix in (_joined(downs, 0), *ups)]
    ranks = [len(down) for down in downs]
    shapes = (sum(ranks), downs[0].shape[1]), *(up.shape for up in ups)
    joined, *copies = (downs[0].new_empty(shape, dtype=dtype) for shape in shapes)
    foreach_copy_([*joined.split(ranks), *copies], downs + ups)
    return [joined, *copies]


class _StoredLinear(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, rows: Tensor, dropped: Any, scaling: float, formats: Any, *tensors: Any
    ) -> tuple[Tensor, ...]:
        layers, in_place = _layers(tensors, formats), may_write_to_outputs()
        outputs = [_multiply(rows, layer.weight, transposed=True) for layer in layers]
        kept: list[Tensor] = []
        if adapted := [at for at, layer in enumerate(layers) if layer.down is not None]:
            down, *ups = _adapters([layers[at] for at in adapted], rows.dtype)
            adapter_input = rows if dropped is None else dropped
            low_rank = _scaled_product(adapter_input, down.T, scaling)
            for at, part, up in zip(adapted, low_rank.split([up.shape[1] for up in ups], 1), ups, strict=True):
                outputs[at] = (Tensor.addmm_ if in_place else Tensor.addmm)(outputs[at], part, up.T)
            kept = [adapter_input, low_rank, down, *ups]
        for at, (_, bias, *_) in enumerate(layers):
            if bias is not None:
                outputs[at] = outputs[at].add_(bias) if in_place else (outputs[at] + bias).to(rows.dtype, copy=True)
        kept_rows = rows if any(layer.weight.values.requires_grad for layer in layers) else None
        ctx.save_for_backward(kept_rows, *(None if at % 5 == 2 else one for at, one in enumerate(tensors)), *kept)
        ctx.formats, ctx.scaling, ctx.has_dropout = formats, scaling, dropped is not None
        if len(layers) > 1:
            # A layer whose output goes unused gets no gradient, as if it had run alone.
            ctx.set_materialize_grads(False)
        return tuple(outputs)

    @staticmethod
    def backward(ctx: Any, *grads: Any) -> tuple[Tensor | None, ...]:
        rows, *saved = ctx.saved_tensors
        layers, kept = _layers(saved, ctx.formats), saved[5 * len(grads) :]
        (needs_rows, needs_dropped), needs = ctx.needs_input_grad[:2], _layers(ctx.needs_input_grad[4:], ctx.formats)
        grad_rows: Any = None
        grad_dropped = None
        # For each layer, in the order of the arguments: values, scales, bias, down, up.
        found: list[list[Any]] = [[None] * 5 for _ in layers]
        for layer, needed, own, grad in zip(layers, needs, found, grads, strict=True):
            if grad is None:
                continue
            if needs_rows and grad_rows is None:
                grad_rows = _multiply(grad, layer.weight, transposed=False)
            elif needs_rows:
                grad_rows.addmm_(grad, _dense(layer.weight, grad.dtype))
            own[0] = weight_gradient(grad, rows) if needed.weight.values else None
            own[2] = grad.sum(0, dtype=torch.promote_types(grad.dtype, torch.float32)) if needed.bias else None
        adapted = [at for at, layer in enumerate(layers) if layer.down is not None]
        if any(grads[at] is not None for at in adapted):
            adapter_input, low_rank, down, *ups = kept
            if torch.is_grad_enabled():
                down, *ups = _adapters([layers[at] for at in adapted], low_rank.dtype)
                low_rank = _scaled_product(adapter_input, down.T, ctx.scaling)
            ranks, parts = [up.shape[1] for up in ups], []
            for at, part, up in zip(adapted, low_rank.split(ranks, 1), ups, strict=True):
                is_used = grads[at] is not None
                parts.append(_scaled_product(grads[at], up, ctx.scaling) if is_used else torch.zeros_like(part))
                found[at][4] = weight_gradient(grads[at], part) if is_used and needs[at].up else None
            grad_low_rank = _joined(parts, 1)
            if any(needs[at].down for at in adapted):
                for at, part in zip(adapted, weight_gradient(grad_low_rank, adapter_input).split(ranks), strict=True):
                    found[at][3] = part if grads[at] is not None and needs[at].down else None
            if needs_dropped:
                grad_dropped = grad_low_rank @ down
            elif grad_rows is not None and not ctx.has_dropout:
                grad_rows.addmm_(grad_low_rank, down)
        return grad_rows, grad_dropped, None, None, *(grad for own in found for grad in own)
