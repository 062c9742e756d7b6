"""A GPU kernel is used only after it has matched its plain version on that GPU."""

import functools
import importlib.util
import warnings
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from .._compat import tree_leaves, tree_map_only
from ..errors import brief

# Makes random values of a shape, in the dtype and on the device that are being tried.
Noise = Callable[..., Tensor]
# On the relative error against fp64: a few roundings.
_BOUNDS = {torch.bfloat16: 2e-2, torch.float16: 3e-3, torch.float32: 1e-4}


@dataclass(eq=False)
class CheckedKernel:
    """`fused` and `plain` take the same arguments, and `example(noise, *settings)` makes a small set of those.

    They are compared by what they return, and by their gradients where the example asks for any.
    """

    name: str
    fused: Callable[..., Any]
    plain: Callable[..., Any]
    example: Callable[..., Sequence[Any]]
    needs: str = "torch"
    passed: set[tuple[Any, ...]] = field(default_factory=set)
    failure: str | None = None

    def __post_init__(self) -> None:
        KERNELS.append(self)

    def choose(self, device: torch.device, dtype: torch.dtype, *settings: Any) -> Callable[..., Any]:
        return self.fused if self.works(device, dtype, *settings) else self.plain

    def works(self, device: torch.device, dtype: torch.dtype, *settings: Any) -> bool:
        """`settings` are all that makes a kernel take another way, such as the width of a row."""
        if device.type in ("cpu", "meta") or torch.compiler.is_compiling():
            return False
        if dtype not in _BOUNDS or self.failure or not is_installed(self.needs):
            return False
        if (device, dtype, *settings) not in self.passed:
            try:
                self.check(device, dtype, *settings)
            except torch.OutOfMemoryError:
                raise
            except Exception as error:  # A compiler or a driver can raise anything.
                self.failure = brief(error)
                warnings.warn(f"The fused {self.name} failed its check, and isn't used: {self.failure}.", stacklevel=2)
                return False
            self.passed.add((device, dtype, *settings))
        return True

    def check(self, device: torch.device, dtype: torch.dtype, *settings: Any) -> None:
        # It runs in the middle of a pass, whose modes and checkpoints must neither see it nor change it.
        with (
            torch.inference_mode(False),
            torch.enable_grad(),
            torch.autocast(device.type, enabled=False),
            torch.autograd.graph.saved_tensors_hooks(Tensor.detach, Tensor.detach),
        ):
            arguments = self.example(_noise(device, dtype), *settings)
            expected = _results(self.plain, tree_map_only(Tensor, _exact_copy, arguments), _noise(device, dtype))
            actual = _results(self.fused, arguments, _noise(device, dtype))
        for ours, theirs in zip(actual, expected, strict=True):
            error = float((ours.double() - theirs).norm() / theirs.double().norm())
            if ours.shape != theirs.shape or not error < _BOUNDS[dtype]:
                raise ArithmeticError(f"in {dtype} it is off by {error:.2g}, where {_BOUNDS[dtype]:g} is allowed")


KERNELS: list[CheckedKernel] = []


@functools.cache
def is_installed(package: str) -> bool:
    return importlib.util.find_spec(package) is not None


def _noise(device: torch.device, dtype: torch.dtype) -> Noise:
    generator = torch.Generator().manual_seed(0)
    return lambda *shape: torch.randn(shape, generator=generator, dtype=torch.float32, device="cpu").to(device, dtype)


def _exact_copy(tensor: Tensor) -> Tensor:
    dtype = torch.float64 if tensor.is_floating_point() else tensor.dtype
    return tensor.detach().to(dtype, copy=True).requires_grad_(tensor.requires_grad)


def _results(function: Callable[..., Any], arguments: Sequence[Any], noise: Noise) -> list[Tensor]:
    outputs = tree_leaves(function(*arguments))
    if leaves := [leaf for leaf in arguments if isinstance(leaf, Tensor) and leaf.requires_grad]:
        # Reversed, as this noise is the same as the first argument's.
        outputs += torch.autograd.grad(outputs, leaves, [noise(*out.shape).flip(-1).to(out.dtype) for out in outputs])
    return [output.detach() for output in outputs]
