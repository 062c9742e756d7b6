"""Which parameters may be rounded when they are gathered."""

from collections.abc import Sequence
from contextlib import suppress

from torch import nn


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
