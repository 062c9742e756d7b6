"""transformers' attention, steered on a GPU to the kernels whose memory is linear and whose start costs nothing."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.backends import cuda
from torch.nn.attention import SDPBackend, sdpa_kernel

from .linear import autocast_dtype

# Above this, some cards have no backward for flash attention.
_LARGEST_FLASH_HEAD = 192
# Stands in for a layer whose keys have been repeated, so that transformers sees no groups.
_UNGROUPED = nn.Identity()


def fused_attention(
    module: nn.Module, query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None, **options: Any
) -> tuple[Tensor, None]:
    from transformers.integrations.sdpa_attention import sdpa_attention_forward

    if not _is_steered(query.device):
        return sdpa_attention_forward(module, query, key, value, mask, **options)
    if dtype := autocast_dtype(query.device):
        query, key, value = (tensor.to(dtype) for tensor in (query, key, value))
    group = query.shape[1] // key.shape[1]
    # Only flash attention takes grouped queries. The next in line would be the math kernel, which keeps every score.
    # With a mask, transformers repeats the keys by itself.
    if group > 1 and mask is None and not suits_flash(query):
        key, value = (tensor[:, :, None].expand(-1, -1, group, -1, -1).flatten(1, 2) for tensor in (key, value))
        if options.get("is_causal") is None:
            options["is_causal"] = getattr(module, "is_causal", True)
        module = _UNGROUPED
    with sdpa_kernel(_kernels()):
        return sdpa_attention_forward(module, query, key, value, mask, **options)


def suits_flash(query: Tensor) -> bool:
    return query.element_size() == 2 and query.shape[-1] <= _LARGEST_FLASH_HEAD and _has_flash(query.device)


def _is_steered(device: torch.device) -> bool:
    return device.type != "cpu"


# Not can_use_flash_attention(), whose argument torch.compile can't trace.
@torch.compiler.assume_constant_result
def _has_flash(device: torch.device) -> bool:
    is_on = device.type == "cuda" and cuda.is_flash_attention_available() and cuda.flash_sdp_enabled()
    return is_on and torch.cuda.get_device_capability(device) >= (8, 0)


@torch.compiler.assume_constant_result
def _kernels() -> list[SDPBackend]:
    """Those that the user has left on, less cuDNN's, which builds and keeps a graph for each new length."""
    switches = {
        SDPBackend.FLASH_ATTENTION: cuda.flash_sdp_enabled(),
        SDPBackend.EFFICIENT_ATTENTION: cuda.mem_efficient_sdp_enabled(),
        SDPBackend.MATH: cuda.math_sdp_enabled(),
    }
    return [kernel for kernel, is_on in switches.items() if is_on] or [SDPBackend.CUDNN_ATTENTION]
