"""Saving and loading: portable files, adapters, and the whole training state."""

from .io import CheckpointIO, GeneralCheckpointIO

__all__ = ["CheckpointIO", "GeneralCheckpointIO"]
