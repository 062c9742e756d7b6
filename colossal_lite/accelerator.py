"""The device that this process computes on: CUDA where there is a GPU, else the CPU."""

import resource
import sys

import torch

__all__ = ["get_accelerator"]


class Accelerator:
    def __init__(self) -> None:
        self.name = "cuda" if torch.cuda.is_available() else "cpu"
        self.communication_backend = "nccl" if self.name == "cuda" else "gloo"

    def get_current_device(self) -> torch.device:
        return torch.device("cuda", torch.cuda.current_device()) if self.name == "cuda" else torch.device("cpu")

    def synchronize(self) -> None:
        if self.name == "cuda":
            torch.cuda.synchronize()

    def empty_cache(self) -> None:
        if self.name == "cuda":
            torch.cuda.empty_cache()

    def max_memory_allocated(self) -> int:
        """Peak bytes: of tensors on a GPU, or of the process's resident set on the CPU."""
        if self.name == "cuda":
            return torch.cuda.max_memory_allocated()
        return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)


def get_accelerator() -> Accelerator:
    return Accelerator()


def native_compute_dtype() -> torch.dtype:
    """bf16 where the hardware has instructions for it. Emulated, it is 8 to 37 times slower than fp32."""
    if torch.cuda.is_available():
        native = torch.cuda.is_bf16_supported(including_emulation=False)
    else:
        features = torch.cpu.get_capabilities()
        native = any(features.get(name) for name in ("avx512_bf16", "amx_bf16"))
    return torch.bfloat16 if native else torch.float32
