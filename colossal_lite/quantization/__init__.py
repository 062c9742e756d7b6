"""Quantized weights and FP8 communication."""

from . import fp8, utils
from .config import BnbQuantizationConfig
from .convert import quantize_model
from .fp8.config import FP8Config
from .int_codes import IntCodes
from .layers import Linear4bit, Linear8bit

__all__ = [
    "BnbQuantizationConfig",
    "FP8Config",
    "IntCodes",
    "Linear4bit",
    "Linear8bit",
    "fp8",
    "quantize_model",
    "utils",
]
