"""Quantized weights and FP8 communication."""

from ..comm.config import FP8Config
from . import fp8, utils
from .config import BnbQuantizationConfig
from .convert import quantize_model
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
