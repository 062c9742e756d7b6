"""Adam with 8-bit state on sharded parameters, and an analyser of what 8 bits cost."""

from .adam import Adam, Adam8bit, Adam32bit, AdamW8bit
from .analysis import AnalysisAdam

__all__ = ["Adam", "Adam8bit", "Adam32bit", "AdamW8bit", "AnalysisAdam"]
