"""Keeps a CPU rank's memory from creeping up as the shapes of its micro-batches change."""

import ctypes
import math
import os
import platform
from typing import Any

import transformers
from torch import Tensor, nn

from .preparation import Job

_DEFAULT_CAPACITY = 1024
_LINEAR_SHAPES = 40
# Attention makes five kinds of product for each tile of 64 queries, and a sample's last tile has a size of its own.
_SHAPES_A_TILE, _TILE = 5, 64
# Each trim makes the next block fetch its pages anew, so trimming at every one would be slow.
_BLOCKS_A_TRIM = 5


def bound_kernel_caches(job: Job, ranks: int) -> None:
    """oneDNN keeps some 0.6 MB for each shape of 16-bit product. Leaves it room for one micro-batch's shapes.

    It reads these variables at its first product.
    """
    lengths = job.train.lengths
    samples = min(
        math.ceil(job.settings.batch_size / ranks) * (1 + job.train.pairs),
        math.ceil(job.settings.micro_tokens / lengths.mean()),
    )
    shapes = _LINEAR_SHAPES + _SHAPES_A_TILE * (int(lengths.max()) // _TILE + samples)
    for variable in ("ONEDNN_PRIMITIVE_CACHE_CAPACITY", "LRU_CACHE_CAPACITY"):
        os.environ.setdefault(variable, str(min(shapes, _DEFAULT_CAPACITY)))


def keep_heap_trimmed(model: nn.Module) -> None:
    """Around the forward pass, and every few blocks in both directions. The last block makes room for the loss."""
    for register in (model.register_forward_pre_hook, model.register_forward_hook):
        register(lambda *_: return_freed_memory())
    blocks = [module for module in model.modules() if isinstance(module, transformers.GradientCheckpointingLayer)]
    for block in blocks[::-_BLOCKS_A_TRIM]:
        block.register_forward_hook(_trim_in_both_passes)


def _trim_in_both_passes(_: nn.Module, __: Any, outputs: Any) -> None:
    hidden = outputs[0] if isinstance(outputs, tuple) else outputs
    if isinstance(hidden, Tensor) and hidden.requires_grad:
        return_freed_memory()
        hidden.register_hook(lambda _: return_freed_memory())


def return_freed_memory() -> None:
    """glibc holds on to the gaps that activations leave, and the next pass's rarely fit them."""
    if platform.libc_ver()[0] == "glibc":
        ctypes.CDLL(None).malloc_trim(0)
