"""transformers' attention, steered on a GPU to the kernels whose memory is linear and whose start costs nothing."""

from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor, nn
from torch.backends import cuda
from torch.nn.attention import SDPBackend, sdpa_kernel

from ..quantization.matmul import autocast_dtype


def fused_attention(
    module: nn.Module, query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None, **options: Any
) -> tuple[Tensor, None]:
    from transformers.integrations.sdpa_attention import sdpa_attention_forward

    if query.device.type == "cpu":
        return sdpa_attention_forward(module, query, key, value, mask, **options)
    if dtype := autocast_dtype(query.device):
        query, key, value = (tensor.to(dtype) for tensor in (query, key, value))
    group = query.shape[1] // key.shape[1]
    # Only flash attention takes grouped queries, and it needs 16 bits and an Ampere card. The next in line would be
    # the math kernel, which keeps every score. With a mask, transformers repeats the keys by itself.
    if group > 1 and mask is None and not _flash_takes(query, key, value, options.get("dropout", 0.0)):
        key, value = (tensor[:, :, None].expand(-1, -1, group, -1, -1).flatten(1, 2) for tensor in (key, value))
        module = SimpleNamespace(is_causal=getattr(module, "is_causal", True))  # type: ignore[assignment]
    with sdpa_kernel(_kernels()):
        return sdpa_attention_forward(module, query, key, value, mask, **options)


def _flash_takes(query: Tensor, key: Tensor, value: Tensor, dropout: float) -> bool:
    return query.is_cuda and cuda.can_use_flash_attention(
        cuda.SDPAParams(query, key, value, None, dropout, False, True)
    )


@torch.compiler.assume_constant_result
def _kernels() -> list[SDPBackend]:
    """Those that the user has left on, less cuDNN's, which builds and keeps a graph for each new length."""
    switches = {
        SDPBackend.FLASH_ATTENTION: cuda.flash_sdp_enabled(),
        SDPBackend.EFFICIENT_ATTENTION: cuda.mem_efficient_sdp_enabled(),
        SDPBackend.MATH: cuda.math_sdp_enabled(),
    }
    return [kernel for kernel, is_on in switches.items() if is_on] or [SDPBackend.CUDNN_ATTENTION]
