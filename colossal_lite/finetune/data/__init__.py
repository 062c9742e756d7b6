"""From a user's file to token ids: sources > records > chat > samples."""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from .samples import Samples, load_samples, load_tokenizer

__all__ = ["Samples", "load_samples", "load_tokenizer"]


def __getattr__(name: str) -> Any:
    # Imported on first use, so that reading records doesn't wait for numpy.
    if name in __all__:
        return getattr(importlib.import_module(".samples", __name__), name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
