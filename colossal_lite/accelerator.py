"""The device that this process computes on: CUDA where there is a GPU, else the CPU."""

import os
import re
import resource
import sys
import warnings
from pathlib import Path

import psutil
import torch

from .errors import UserError

__all__ = ["get_accelerator"]

_DRIVER_FILE = Path("/proc/driver/nvidia/version")
# A container's limit, under each version of cgroups.
_LIMIT_FILES = Path("/sys/fs/cgroup/memory.max"), Path("/sys/fs/cgroup/memory/memory.limit_in_bytes")
# CUDA's errors 802 to 804 are a driver whose parts don't match each other or the card.
_BAD_DRIVER = re.compile(r"too old|Error 80[234]")


class DeviceError(RuntimeError, UserError):
    """A rank can't have the GPU that it should."""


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
        torch.cuda.empty_cache()  # which does nothing unless CUDA has started

    def max_memory_allocated(self) -> int:
        """Peak bytes: of tensors on a GPU, or of the process's resident set on the CPU."""
        if self.name == "cuda":
            return torch.cuda.max_memory_allocated()
        return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)


def get_accelerator() -> Accelerator:
    return Accelerator()


def native_dtypes() -> list[torch.dtype]:
    """What the hardware has instructions for, the best first. Emulated, bf16 is 8 to 37 times slower than fp32."""
    if get_accelerator().name == "cpu":
        features = torch.cpu.get_capabilities()
        has_bf16 = any(features.get(name) for name in ("avx512_bf16", "amx_bf16"))
        return [torch.bfloat16] * has_bf16 + [torch.float32]
    return [torch.bfloat16] * torch.cuda.is_bf16_supported(including_emulation=False) + [torch.float16, torch.float32]


def free_memory(ranks_sharing: int) -> int:
    """The bytes that this rank could still take. `ranks_sharing` may be on its host."""
    if get_accelerator().name == "cuda":
        free, total = torch.cuda.mem_get_info()
        allowed = int(total * torch.cuda.get_per_process_memory_fraction())
        return min(free + torch.cuda.memory_reserved(), allowed) - torch.cuda.memory_allocated()
    limits = (text for file in _LIMIT_FILES if file.exists() and (text := file.read_text().strip()).isdigit())
    left = (int(limit) // ranks_sharing - psutil.Process().memory_info().rss for limit in limits)
    return min([psutil.virtual_memory().available // ranks_sharing, *left])


def working_memory() -> int:
    """The bytes that this rank has needed so far beyond those that it holds now, with the allocator's waste."""
    peak = get_accelerator().max_memory_allocated()
    if get_accelerator().name == "cuda":
        return max(peak, torch.cuda.memory_reserved()) - torch.cuda.memory_allocated()
    return max(peak - psutil.Process().memory_info().rss, 0)


def driver_version() -> str | None:
    """Of NVIDIA's kernel module, which says it even where CUDA can't start."""
    version = re.search(r"\d+\.\d+(\.\d+)?", _DRIVER_FILE.read_text()) if _DRIVER_FILE.exists() else None
    return version and version.group()


def require_usable_gpus() -> None:
    """Raises if torch would fall back to the CPU beside a GPU that the user hasn't hidden."""
    if get_accelerator().name != "cpu" or os.environ.get("CUDA_VISIBLE_DEVICES") in ("", "-1"):
        return
    driver, use_cpu = driver_version(), "To train on the CPU, set CUDA_VISIBLE_DEVICES to ''."
    if not (torch.version.cuda or torch.version.hip):
        if driver:
            warnings.warn(
                f"This machine has NVIDIA's driver {driver}, but torch {torch.__version__} is built for the CPU alone. "
                f"To use the GPU, install a CUDA build. {use_cpu}",
                stacklevel=3,
            )
        return
    try:
        torch.cuda.init()
        cause = "torch finds no device"
    except (RuntimeError, AssertionError) as error:
        cause = str(error).split(". ")[0] if "too old" in str(error) else str(error).partition("\n")[0]
    # The count comes from the driver itself, and needs no CUDA.
    if torch.cuda.device_count() or _BAD_DRIVER.search(cause):
        build = f"CUDA {torch.version.cuda}" if torch.version.cuda else f"ROCm {torch.version.hip}"
        raise DeviceError(
            f"This machine has a GPU, but torch {torch.__version__}, built for {build}, can't use it with the driver "
            f"{driver or 'that is installed'}: {cause.rstrip('.')}. Update the driver, or install a torch built for "
            f"the CUDA version that nvidia-smi shows. {use_cpu}"
        )
