"""Which parameters may be rounded when they are gathered."""

from collections.abc import Sequence

from torch import nn


def exact_modules(root: nn.Module) -> set[nn.Module]:
    """Norms, and all that is inside a module with `travels_exactly = True`."""
    exact = {module for module in root.modules() if "norm" in type(module).__name__.lower()}
    for module in root.modules():
        if getattr(module, "travels_exactly", False) is True:
            exact.update(module.modules())
    return exact


def is_matrix(shape: Sequence[int]) -> bool:
    # A single column is a vector. That is also how bitsandbytes disguises packed codes as floats.
    return sum(length > 1 for length in shape) >= 2
