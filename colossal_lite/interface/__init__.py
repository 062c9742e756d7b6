"""What `boost` hands back in place of the model and the optimizer."""

from .model import ModelWrapper
from .optimizer import OptimizerWrapper

__all__ = ["ModelWrapper", "OptimizerWrapper"]
