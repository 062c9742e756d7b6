"""The cross-entropy of an output head, a few rows of logits at a time.

The plain version is `F.cross_entropy` on all the logits.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from . import liger
from .checked import CheckedKernel, Noise
from .linear import autocast_dtype, weight_gradient
from .rerun import gradients_by_rerun
from .spans import span_starts

# Logits in one matrix product, and in one softmax. On a CPU the latter is sized for the cache.
_CHUNK = {"cpu": 1 << 23, "cuda": 1 << 27}
_TILE = {"cpu": 1 << 17, "cuda": 1 << 27}
# Gradients are made before the loss scale is known, and small probabilities would underflow in fp16.
_FP16_HEADROOM = 256.0


@dataclass(frozen=True)
class Logits:
    """How a model makes logits of its head's output: keep the first `vocabulary`, multiply by `scale`, then squash
    into (-cap, cap).

    `tuned_for` is the kind of device for which the chunks are sized, up to `most_rows`.
    """

    vocabulary: int
    scale: float = 1.0
    cap: float | None = None
    tuned_for: str = "cpu"
    most_rows: int | None = None

    @property
    def chunk(self) -> int:
        rows = max(_CHUNK[self.tuned_for] // self.vocabulary // 32 * 32, 32)
        return min(rows, self.most_rows or rows)

    def __call__(self, logits: Tensor) -> Tensor:
        logits = logits if self.scale == 1 else logits * self.scale
        return logits if self.cap is None else torch.tanh(logits / self.cap) * self.cap


def head_cross_entropy(
    head: nn.Module,
    hidden: Tensor,
    targets: Tensor,
    transform: Logits,
    forward: Callable[..., Tensor] | None = None,
    reduction: str = "sum",
) -> Tensor:
    """`forward` runs a head that isn't a plain linear layer. `reduction` is "sum" or "none"."""
    training = torch.is_grad_enabled()
    # The head's gradient sums over rows, so it can't be made before each row's weight in the loss is known.
    must_wait = training and reduction == "none" and any(weight.requires_grad for weight in head.parameters())
    # FSDP gives its units a subclass.
    if type(head).forward is nn.Linear.forward and type(head.weight) is nn.Parameter and not must_wait:
        hidden = hidden.to(autocast_dtype(hidden.device) or torch.promote_types(hidden.dtype, head.weight.dtype))
        return _LinearCrossEntropy.apply(hidden, head.weight, head.bias, targets, transform, training, reduction)

    def chunk_losses(rows: Tensor, labels: Tensor) -> Tensor:
        return _plain((forward or head)(rows), labels, transform, "none")

    # A head with an adapter, say: autograd does the work, at the cost of computing each chunk's logits twice.
    pairs = zip(hidden.split(transform.chunk), targets.split(transform.chunk), strict=True)
    losses = torch.cat([checkpoint(chunk_losses, *pair, use_reentrant=False) for pair in pairs])
    return losses.sum() if reduction == "sum" else losses


def _plain(outputs: Tensor, labels: Tensor, transform: Logits, reduction: str) -> Tensor:
    outputs = outputs[:, : transform.vocabulary].to(torch.promote_types(outputs.dtype, torch.float32))
    return F.cross_entropy(transform(outputs), labels, reduction=reduction)


class _LinearCrossEntropy(torch.autograd.Function):
    """Makes the gradients during forward, while each chunk's logits exist."""

    @staticmethod
    def forward(ctx: Any, hidden: Tensor, weight: Tensor, bias: Any, targets: Tensor, *options: Any) -> Tensor:
        transform, training, ctx.reduction = options
        ctx.transform, inputs = transform, (hidden, weight, bias, targets)
        needs_hidden, needs_weight, needs_bias = (training and needed for needed in ctx.needs_input_grad[:3])
        upcast = torch.promote_types(hidden.dtype, torch.float32)
        grad_hidden = torch.empty_like(hidden) if needs_hidden else None
        grad_weight = torch.zeros_like(weight, dtype=upcast) if needs_weight else None
        grad_bias = torch.zeros(len(weight), dtype=upcast, device=hidden.device) if needs_bias else None
        ctx.headroom = _FP16_HEADROOM if hidden.dtype == torch.float16 else 1.0
        gradient_scale = ctx.headroom if needs_hidden or needs_weight or needs_bias else None
        kept = slice(transform.vocabulary)
        weight, bias = weight[kept].to(hidden.dtype), None if bias is None else bias[kept].to(hidden.dtype)
        losses_of = KERNEL.choose(hidden.device, hidden.dtype, transform, gradient_scale)
        losses = [hidden.new_zeros(0, dtype=upcast)]
        chunk, tile = transform.chunk, max(_TILE[transform.tuned_for] // len(weight), 1)
        with torch.autocast(hidden.device.type, enabled=False):
            for start in span_starts(len(hidden), chunk):
                rows = slice(start, start + chunk)
                logits = F.linear(hidden[rows], weight, bias)
                for part, labels in zip(logits.split(tile), targets[rows].split(tile), strict=True):
                    losses.append(losses_of(part, labels, transform, gradient_scale)[0])
                if grad_hidden is not None:
                    torch.mm(logits, weight, out=grad_hidden[rows])
                if grad_weight is not None:
                    # In fp16 this sum over rows can overflow, and no lower loss scale would help.
                    summed_in = upcast if hidden.dtype == torch.float16 else hidden.dtype
                    grad_weight[kept].add_(weight_gradient(logits.to(summed_in), hidden[rows].to(summed_in)))
                if grad_bias is not None:
                    grad_bias[kept].add_(logits.sum(0, dtype=upcast))
                del logits, part  # or they would live on beside the next chunk's
        ctx.save_for_backward(grad_hidden, grad_weight, grad_bias, *inputs)
        return torch.cat(losses).sum() if ctx.reduction == "sum" else torch.cat(losses)

    @staticmethod
    def backward(ctx: Any, grad_loss: Tensor) -> tuple[Tensor | None, ...]:
        *gradients, hidden, weight, bias, targets = ctx.saved_tensors
        # A gradient penalty differentiates this again, and the gradients that forward made have no graph.
        if torch.is_grad_enabled():
            autocast = hidden.dtype if hidden.element_size() == 2 else None

            def loss(*operands: Tensor) -> Tensor:
                return _plain(F.linear(*operands), targets, ctx.transform, ctx.reduction)

            return *gradients_by_rerun(loss, (hidden, weight, bias), autocast, grad_loss), None, None, None, None
        factor = (grad_loss if ctx.reduction == "sum" else grad_loss[:, None]) / ctx.headroom
        scaled = (None if saved is None else saved.to(factor.dtype) * factor for saved in gradients)
        return *scaled, None, None, None, None


def _losses(logits: Tensor, labels: Tensor, transform: Logits, gradient_scale: float | None) -> list[Tensor]:
    """Each row's loss; and, given a `gradient_scale`, `logits` overwritten with their gradient times that."""
    transformed = transform(logits.to(torch.promote_types(logits.dtype, torch.float32)))
    log_probabilities = transformed.log_softmax(-1)
    chosen = log_probabilities.gather(1, labels[:, None])
    if gradient_scale is not None:
        gradient = log_probabilities.exp_().scatter_(1, labels[:, None], chosen.expm1())
        if transform.cap is not None:
            gradient *= 1 - (transformed / transform.cap).square()
        if (factor := transform.scale * gradient_scale) != 1:
            gradient *= factor
        logits.copy_(gradient)
    return [-chosen.squeeze(1), *[logits] * (gradient_scale is not None)]


def _fused_losses(logits: Tensor, labels: Tensor, transform: Logits, gradient_scale: float | None) -> list[Tensor]:
    scaled = logits if transform.scale == 1 else logits.mul_(transform.scale)
    losses = liger.cross_entropy(scaled, labels, transform.cap, gradient_scale and gradient_scale * transform.scale)
    return [losses, *[logits] * (gradient_scale is not None)]


def _example(noise: Noise, transform: Logits, gradient_scale: float | None) -> tuple[Any, ...]:
    logits = noise(3, transform.vocabulary) * (2 / transform.scale)
    labels = torch.tensor([0, transform.vocabulary // 2, transform.vocabulary - 1], device=logits.device)
    return logits, labels, transform, gradient_scale


KERNEL = CheckedKernel("cross-entropy", _fused_losses, _losses, _example, liger.PACKAGE)
