"""How a check ends, other than by returning what it found."""

from torch import Tensor


class Skipped(Exception):
    """The check doesn't apply here, or the fast path is off. The message says why."""


class Mismatch(Exception):
    """A wrong result. Raise it only after the check's last collective, as the ranks go on in the same group."""


def relative_error(actual: Tensor, expected: Tensor) -> float:
    actual, expected = actual.detach().cpu().double(), expected.detach().cpu().double()
    return ((actual - expected).norm() / expected.norm()).item()


def within(reference: str, errors: dict[str, tuple[float, float]]) -> str:
    """`errors` has, for each thing compared, its relative error and the bound on that."""
    for name, (error, bound) in errors.items():
        if not error < bound:
            raise Mismatch(f"{name}: {error:.2g} from {reference}, where {bound:g} is allowed")
    return f"Relative error against {reference}: " + ", ".join(f"{n} {e:.1g}" for n, (e, _) in errors.items())
