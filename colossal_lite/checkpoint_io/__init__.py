"""Saving and loading: portable files, adapters, and the whole training state."""

from .io import CheckpointIO, GeneralCheckpointIO
from .per_plugin import FSDPQLoRACheckpointIO, TorchDDPCheckpointIO, TorchFSDPCheckpointIO

__all__ = [
    "CheckpointIO",
    "FSDPQLoRACheckpointIO",
    "GeneralCheckpointIO",
    "TorchDDPCheckpointIO",
    "TorchFSDPCheckpointIO",
]
