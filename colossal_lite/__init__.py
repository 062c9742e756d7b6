"""Distributed training for your own PyTorch loop."""

import importlib.util
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from .booster import Booster
    from .initialize import launch, launch_from_openmpi, launch_from_slurm, launch_from_torch

__version__ = "0.1.0"
__all__ = ["Booster", "launch", "launch_from_openmpi", "launch_from_slurm", "launch_from_torch"]


def __getattr__(name: str) -> Any:
    # Imported on first use, so that the command line answers without loading torch.
    if name in __all__:
        return getattr(importlib.import_module(".booster" if name == "Booster" else ".initialize", __name__), name)
    if name[:1].isalpha() and name.isidentifier() and importlib.util.find_spec(f".{name}", __name__):
        return importlib.import_module(f".{name}", __name__)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
