"""What to quantize, and how."""

from dataclasses import dataclass

import torch

from ..interface.precision import DTYPES


@dataclass
class BnbQuantizationConfig:
    """`llm_int8_threshold` is accepted and has no effect: activations are never quantized, so none is an outlier."""

    load_in_8bit: bool = False
    llm_int8_threshold: float = 6.0
    load_in_4bit: bool = False
    bnb_4bit_quant_type: str = "fp4"
    bnb_4bit_use_double_quant: bool = False
    bnb_4bit_compute_dtype: str | torch.dtype = "auto"
    torch_dtype: str | torch.dtype | None = None
    skip_modules: list[str] | None = None
    keep_in_fp32_modules: list[str] | None = None

    def __post_init__(self) -> None:
        if bool(self.load_in_4bit) == bool(self.load_in_8bit):
            raise ValueError("Set exactly one of load_in_4bit=True and load_in_8bit=True.")
        if self.bnb_4bit_quant_type not in ("nf4", "fp4"):
            raise ValueError(f"bnb_4bit_quant_type must be 'nf4' or 'fp4', got {self.bnb_4bit_quant_type!r}.")
        if self.bnb_4bit_compute_dtype != "auto":
            self.bnb_4bit_compute_dtype = _parse_dtype("bnb_4bit_compute_dtype", self.bnb_4bit_compute_dtype)
        if self.torch_dtype is not None:
            self.torch_dtype = _parse_dtype("torch_dtype", self.torch_dtype)
        for option in ("skip_modules", "keep_in_fp32_modules"):
            if isinstance(names := getattr(self, option), str):
                raise TypeError(f"{option} takes a list of module names: write [{names!r}].")


def default_quantization() -> BnbQuantizationConfig:
    return BnbQuantizationConfig(load_in_4bit=True, bnb_4bit_quant_type="nf4", bnb_4bit_use_double_quant=True)


def _parse_dtype(option: str, value: str | torch.dtype) -> torch.dtype:
    dtype = DTYPES.get(value) if isinstance(value, str) else value
    if dtype is None or dtype not in DTYPES.values():
        raise ValueError(f"{option} must be 'fp32', 'fp16', 'bf16' or one of those torch dtypes, got {value!r}.")
    return dtype
