"""From a user's file to a step's token ids: sources > records > chat > samples > steps."""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from .loader import StepLoader
    from .loading import load_samples

__all__ = ["StepLoader", "load_samples"]


def __getattr__(name: str) -> Any:
    # Imported on first use, so that `inspect` answers without loading numpy.
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module(".loader" if name == "StepLoader" else ".loading", __name__), name)
