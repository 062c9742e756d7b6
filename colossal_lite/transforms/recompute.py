"""Activation checkpointing: each block keeps only its input, and runs again during backward."""

import inspect
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from typing import Any

import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

from ..accelerator import get_accelerator
from .structure import find_blocks, is_instance, is_pretrained_model, outermost, wrap_method


def apply_activation_checkpointing(model: nn.Module) -> None:
    blocks = find_blocks(model)
    if not blocks:
        raise ValueError(
            "activation_checkpointing=True found no blocks. Keep the model's layers in an nn.ModuleList or "
            "nn.Sequential, or name their classes in a `_no_split_modules` attribute."
        )
    for block in blocks:
        norms = [module for module in block.modules() if getattr(module, "track_running_stats", False)]
        wrap_method(block, "forward", _call_checkpointed, norms)
    for pretrained in outermost(model, is_pretrained_model):
        parameters = inspect.signature(pretrained.forward).parameters
        takes_keywords = any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters.values())
        if "use_cache" in parameters or (takes_keywords and getattr(pretrained.config, "use_cache", False)):
            wrap_method(pretrained, "forward", _call_without_cache)


def _holds_cache(args: tuple[Any, ...], kwargs: dict[str, Any]) -> bool:
    return any(is_instance(value, "transformers.cache_utils", "Cache") for value in (*args, *kwargs.values()))


def _call_without_cache(forward: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    if torch.is_grad_enabled() and not _holds_cache(args, kwargs):
        kwargs["use_cache"] = False
    return forward(*args, **kwargs)


def _call_checkpointed(norms: list[nn.Module], forward: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    # Running a block twice would append to the caller's key-value cache twice.
    if not torch.is_grad_enabled() or _holds_cache(args, kwargs):
        return forward(*args, **kwargs)
    # torch restores the random state and autocast only for the devices of positional tensors.
    on_device = torch.empty(0, device=get_accelerator().get_current_device())

    def run(_: torch.Tensor, *args: Any) -> Any:
        return forward(*args, **kwargs)

    return checkpoint(
        run, on_device, *args, use_reentrant=False, context_fn=lambda: (nullcontext(), _statistics_kept(norms))
    )


@contextmanager
def _statistics_kept(norms: list[nn.Module]) -> Iterator[None]:
    """The second run updates copies of the running statistics, so that a batch counts once."""
    originals = [(norm, name, buffer) for norm in norms for name, buffer in norm.named_buffers(recurse=False)]
    for norm, name, buffer in originals:
        setattr(norm, name, buffer.clone())
    try:
        yield
    finally:
        for norm, name, buffer in originals:
            setattr(norm, name, buffer)
