"""What is rounded, and how: the options of `fp8_communication=`, and the parameters that always travel exactly."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass

from torch import nn

FORMATS = ("e4m3", "e5m2")
DEFAULT_BLOCK_SIZE = 256


def check_format(fp8_format: str) -> None:
    if fp8_format not in FORMATS:
        raise ValueError(f"The FP8 format must be 'e4m3' or 'e5m2', got {fp8_format!r}.")


@dataclass(frozen=True)
class FP8Config:
    """How gradients and parameters are rounded on their way between ranks.

    Args:
        format: "e4m3" errs half as much as "e5m2", which spans a wider range within one block.
        block_size: How many values share one fp32 scale.
        gradients: Send gradients as FP8.
        parameters: Gather FSDP's weight matrices as FP8. The shards that the optimizer updates stay exact.
        error_feedback: Add what rounding took from a gradient to the next one.
    """

    format: str = "e4m3"
    block_size: int = DEFAULT_BLOCK_SIZE
    gradients: bool = True
    parameters: bool = True
    error_feedback: bool = False

    def __post_init__(self) -> None:
        check_format(self.format)
        if type(self.block_size) is not int or self.block_size < 1:
            raise ValueError(f"block_size must be a positive integer, such as 256, got {self.block_size!r}.")
        for name in ("gradients", "parameters", "error_feedback"):
            if not isinstance(getattr(self, name), bool):
                raise TypeError(f"{name} must be True or False, got {getattr(self, name)!r}.")
        if self.error_feedback and not self.gradients:
            raise ValueError("error_feedback corrects rounded gradients. Set gradients=True, or turn it off.")


def exact_modules(root: nn.Module) -> set[nn.Module]:
    """Norms, embeddings, a language model's head, and all that is inside a module with `travels_exactly = True`."""
    exact: set[nn.Module] = set()
    for module in root.modules():
        if isinstance(module, nn.Embedding) or "norm" in type(module).__name__.lower():
            exact.add(module)
        if getattr(module, "travels_exactly", False) is True:
            exact.update(module.modules())
        # Rounding the vocabulary's matrix can move a model's predictions more than rounding all the others together.
        with suppress(AttributeError, NotImplementedError):
            exact.update(module.get_output_embeddings().modules())  # type: ignore[operator]
    return exact


def is_matrix(shape: Sequence[int]) -> bool:
    # A single column is a vector. That is also how bitsandbytes disguises packed codes as floats.
    return sum(length > 1 for length in shape) >= 2
