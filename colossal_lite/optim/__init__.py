"""Adam with 8-bit state on sharded parameters, and an analyser of what 8 bits cost."""

from colossal_lite.optim.adam import Adam, Adam8bit, Adam32bit, AdamW8bit
from colossal_lite.optim.analysis import AnalysisAdam

__all__ = ["Adam", "Adam8bit", "Adam32bit", "AdamW8bit", "AnalysisAdam"]
