"""Integer tensors inside float parameters, for wrappers that shard only floats."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from .._compat import Convertible

_STORAGE_DTYPES = (torch.float64, torch.float32, torch.float16, torch.bfloat16)


class IntCodes(Convertible):
    """Holds the bytes of the integer tensor `codes` in a frozen float parameter. Calling it returns `codes`.

    The parameter's values mean nothing as floats, and may be NaN. `.to(dtype)`, `.half()` and the like leave it alone.
    """

    # Tells mixed precision and the FP8 all-gather not to round this module's parameter.
    travels_exactly = True

    def __init__(self, codes: Tensor, storage_dtype: torch.dtype = torch.float64) -> None:
        super().__init__()
        self.register_load_state_dict_pre_hook(_refuse_cast_codes)
        if not isinstance(codes, Tensor) or codes.is_floating_point() or codes.is_complex():
            found = codes.dtype if isinstance(codes, Tensor) else type(codes).__name__
            raise TypeError(f"IntCodes holds an integer tensor, not {found}. Round it first: x.round().to(torch.int8).")
        if storage_dtype not in _STORAGE_DTYPES:
            raise ValueError(f"storage_dtype must be one of {_STORAGE_DTYPES}, not {storage_dtype!r}.")
        self.codes_shape, self.codes_dtype, self.storage_dtype = codes.shape, codes.dtype, storage_dtype
        # At least one element, because FSDP cannot shard nothing.
        length = max(1, -(-codes.numel() * codes.itemsize // storage_dtype.itemsize))
        packed = torch.zeros(length, dtype=storage_dtype, device=codes.device)
        self._codes_in(packed).copy_(codes)
        self.packed = nn.Parameter(packed, requires_grad=False)

    def forward(self) -> Tensor:
        if self.packed.dtype != self.storage_dtype:
            raise RuntimeError(
                f"IntCodes' parameter was cast from {self.storage_dtype} to {self.packed.dtype}, which destroys the "
                "codes. Keep it out of mixed precision: wrap IntCodes modules on their own, and for "
                "FullyShardedDataParallel pass MixedPrecision(..., _module_classes_to_ignore=[IntCodes])."
            )
        # A copy, because FSDP frees the gathered parameter as soon as this call returns.
        return self._codes_in(self.packed.detach().clone())

    def extra_repr(self) -> str:
        return f"shape={tuple(self.codes_shape)}, dtype={self.codes_dtype}, storage_dtype={self.storage_dtype}"

    def _codes_in(self, packed: Tensor) -> Tensor:
        size = self.codes_shape.numel() * self.codes_dtype.itemsize
        return packed.view(torch.uint8)[:size].view(self.codes_dtype).view(self.codes_shape)

    def adjust_conversion(self, convert: Callable[[Tensor], Tensor]) -> Callable[[Tensor], Tensor]:
        def without_casting(tensor: Tensor) -> Tensor:
            probe = convert(torch.empty(0, dtype=tensor.dtype, device=tensor.device))
            return convert(tensor) if probe.dtype == tensor.dtype else tensor.to(probe.device)

        return without_casting


def _refuse_cast_codes(module: Any, state_dict: dict[str, Any], prefix: str, *_: Any) -> None:
    saved = state_dict.get(f"{prefix}packed")
    if isinstance(saved, Tensor) and saved.dtype != module.storage_dtype:
        raise RuntimeError(
            f"{prefix}packed holds integer codes as {module.storage_dtype}, but the state dict has it as "
            f"{saved.dtype}. Save it without casting, and load it with the storage_dtype that it was saved with."
        )
