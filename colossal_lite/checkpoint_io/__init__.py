"""Saving and loading: portable files, adapters, and the whole training state."""

from .io import CheckpointIO, GeneralCheckpointIO
from .per_plugin import FSDPQLoRACheckpointIO, PipelineCheckpointIO, TorchDDPCheckpointIO, TorchFSDPCheckpointIO

__all__ = [
    "CheckpointIO",
    "FSDPQLoRACheckpointIO",
    "GeneralCheckpointIO",
    "PipelineCheckpointIO",
    "TorchDDPCheckpointIO",
    "TorchFSDPCheckpointIO",
]
