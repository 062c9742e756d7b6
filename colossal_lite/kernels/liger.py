"""All that we call of Liger: its kernels, without its autograd functions. They write over their inputs.

Its functions would do so to tensors that autograd still needs, and its cross-entropy's reads back to the host.
"""

import importlib
from typing import Any

import torch
from torch import Tensor

PACKAGE = "liger_kernel"
_GATED = {"silu": "swiglu", "gelu": "geglu"}
_WIDEST_BLOCK = 1 << 15


def _operator(module: str, name: str) -> Any:
    return getattr(importlib.import_module(f"{PACKAGE}.ops.{module}"), name)


def rotate(query: Tensor, key: Tensor, cos: Tensor, sin: Tensor, backward: bool) -> tuple[Tensor, Tensor]:
    """It reads only the first half of each table's row."""
    return _operator("rope", "rope_backward" if backward else "rope_forward")(query, key, cos, sin)[:2]


def gate(gates: Tensor, values: Tensor, activation: str) -> Tensor:
    return _operator(_GATED[activation], f"{_GATED[activation]}_forward")(gates, values)[2]


def gate_backward(gates: Tensor, values: Tensor, grad: Tensor, activation: str) -> tuple[Tensor, Tensor]:
    return _operator(_GATED[activation], f"{_GATED[activation]}_backward")(gates, values, grad)


def cross_entropy(logits: Tensor, labels: Tensor, cap: float | None, factor: float | None) -> Tensor:
    """Each row's loss. Given a `factor`, the logits become their gradient times that."""
    rows, vocabulary = logits.shape
    # For torch's check of the labels: the kernel would write outside its row.
    losses = logits.gather(1, labels[:, None]).view(rows).float()
    unused = dict.fromkeys(("weight_ptr", "z_loss_ptr", "token_accuracy_ptr", "predicted_tokens_ptr"))
    zeros = dict.fromkeys(("token_accuracy_stride", "predicted_tokens_stride", "weight_sum", "label_smoothing"), 0)
    off = dict.fromkeys(("RETURN_Z_LOSS", "RETURN_TOKEN_ACCURACY", "RETURN_PREDICTED_TOKENS", "HAS_WEIGHT"), False)
    # A mean divides the gradient by its count before it is rounded, and the loss too.
    count = 1 / (factor or 1)
    _operator("cross_entropy", "liger_cross_entropy_kernel")[(rows,)](
        X_ptr=logits,
        X_stride=logits.stride(0),
        Y_ptr=labels,
        Y_stride=labels.stride(0),
        loss_ptr=losses,
        loss_stride=1,
        n_cols=vocabulary,
        reduction="mean",
        n_non_ignore=count,
        sum_non_ignore_weight=count,
        ignore_index=-100,
        lse_square_scale=0.0,
        softcap=cap,
        HAS_SOFTCAPPING=cap is not None,
        HAS_GRADIENTS=factor is not None,
        BLOCK_SIZE=min(1 << (vocabulary - 1).bit_length(), _WIDEST_BLOCK),
        num_warps=16 if torch.version.hip else 32,
        **unused | zeros | off,
    )
    return losses if count == 1 else losses.mul_(count)
