"""Which fast paths are on. Most are read from the autograd graph of a real step, as `finetune` would build it."""

import functools
from collections.abc import Callable

import torch

from .. import Booster
from ..accelerator import get_accelerator, native_dtypes
from ..comm import codec, rings
from ..kernels import checked
from ..plugins import FSDPQLoRAPlugin, TorchDDPPlugin
from .outcomes import Skipped
from .tiny import llama, own_batch, with_lora

_BY_SAMPLE = ("SplitWithSizes", "tiled_", "varlen_attn", "EfficientAttentionBackward")


@functools.cache
def _backward_functions() -> str:
    booster = Booster(mixed_precision="auto", plugin=TorchDDPPlugin(), fused_loss=True)
    model = booster.boost(with_lora(llama().to(native_dtypes()[0]), booster))[0]
    seen, pending = set(), [model(**own_batch(0, packed=True)).loss.grad_fn]
    while pending:
        if (node := pending.pop()) is not None and node not in seen:
            seen.add(node)
            pending += [following for following, _ in node.next_functions]
    return " ".join(node.name() for node in seen)


def _on_if(is_on: bool, what_it_does: str, why_not: str) -> str:
    if not is_on:
        raise Skipped(f"Off. {why_not}")
    return f"On. {what_it_does}"


def _seen_in_backward(what_it_does: str, library: str, *functions: str) -> Callable[[], str]:
    why_not = f"It doesn't recognize this version of {library}. Install the one in constraints.txt"
    return lambda: _on_if(any(name in _backward_functions() for name in functions), what_it_does, why_not)


lora = _seen_in_backward("Base and adapter are one function", "peft", "_StoredLinear")
loss = _seen_in_backward("The whole logits are never built", "transformers", "_LinearCrossEntropy")
packing = _seen_in_backward("A packed row is attended to sample by sample", "transformers", *_BY_SAMPLE)
rotary = _seen_in_backward("Queries and keys turn in one function", "transformers", "_Rotary")
gated = _seen_in_backward("Activation and product are one function", "transformers", "_Gated")


def norms() -> str:
    if native_dtypes()[0] == torch.float32:
        raise Skipped("Off. In fp32 there are no copies to save")
    return _seen_in_backward("RMS norms keep no fp32 copies", "transformers", "RMSNorm", "FusedRmsNorm")()


def attention() -> str:
    kernels = {
        "tiled_attention": "Tiled bf16 products",
        "FlashAttentionForCpu": "torch's kernel. Our tiled one is faster only with AVX512-BF16 and without AMX",
        "varlen_attn": "Flash attention, in one call for a packed row",
        "FlashAttention": "Flash attention",
        "EfficientAttention": "The memory-efficient kernel, on repeated key heads. Flash attention needs an Ampere GPU",
    }
    kernel = next((kernel for name, kernel in kernels.items() if name in _backward_functions()), "")
    return _on_if(bool(kernel), kernel, "This build of torch has no fused kernel for the device: memory is quadratic")


def gpu_kernels() -> str:
    if get_accelerator().name == "cpu":
        raise Skipped("Off. They are for GPUs")
    booster = Booster(mixed_precision="auto", plugin=FSDPQLoRAPlugin(), fused_loss=True)
    model = booster.boost(with_lora(llama().to(native_dtypes()[0]), booster))[0]
    model(**own_batch(0, packed=True)).loss.backward()
    passed = ", ".join(kernel.name for kernel in checked.KERNELS if kernel.passed and not kernel.failure)
    off = [f"The {kernel.name} failed: {kernel.failure}" for kernel in checked.KERNELS if kernel.failure]
    if absent := ", ".join(kernel.name for kernel in checked.KERNELS if not checked.is_installed(kernel.needs)):
        off.append(f"pip install 'colossal-lite[gpu]' adds: {absent}")
    outcome = f"These matched their plain versions here: {passed or 'none'}"
    return _on_if(not off, outcome, ". ".join([*off, outcome]))


def cpu_rings() -> str:
    is_on = rings.suits(None)
    return _on_if(is_on, "FSDP gathers and reduces in its own buffers", "They are for CPU ranks; GPUs use torch's own")


def fp8_kernels() -> str:
    device = get_accelerator().get_current_device()
    if device.type != "cuda":
        raise Skipped("Off. They are for GPUs; a CPU uses integer operations")
    why_not = "torch.compile can't build them. It needs Triton, a C compiler and Python's headers"
    return _on_if(codec.can_fuse(device), "Encoding and decoding are compiled", why_not)
