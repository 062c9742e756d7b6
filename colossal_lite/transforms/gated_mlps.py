"""Fuses the activation and the product in an MLP whose forward is `down(activation(gate(x)) * up(x))` and no more."""

import dis
import functools
import inspect
from contextlib import suppress
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from .._compat import has_global_hooks, has_hooks, slots
from ..kernels.gated import ACTIVATIONS, gated
from ..quantization.layers import QuantizedLinear
from .context import Context
from .fused_lora import is_lora_linear
from .patching import HookCheck, patch, runs_own_forward
from .structure import is_plain_tensor


class _Parts(NamedTuple):
    gate: str
    up: str
    down: str
    activation: str


class _Term:
    """Stands in for a module or a tensor, and notes calls and products. Anything else that is done with it raises."""

    __slots__ = ("term",)
    __bool__ = __eq__ = None  # type: ignore[assignment]

    def __init__(self, term: Any) -> None:
        self.term = term

    def __call__(self, argument: "_Term") -> "_Term":
        return _Term((self.term, argument.term))

    def __mul__(self, other: "_Term") -> "_Term":
        return _Term(["*", self.term, other.term])


class _Self:
    __slots__ = ()

    def __getattr__(self, name: str) -> _Term:
        return _Term(name)


@functools.cache
def _parts(forward: Any) -> _Parts | None:
    # Code that names no global can reach only what it is given, so it is safe to run.
    if not inspect.isfunction(forward) or forward.__closure__ or forward.__code__.co_argcount != 2:
        return None
    if len(forward.__code__.co_names) != 4 or any("GLOBAL" in step.opname for step in dis.get_instructions(forward)):
        return None
    with suppress(Exception):
        match forward(_Self(), _Term(None)).term:
            case (down, ["*", (activation, (gate, None)), (up, None)]) if len({gate, up, down, activation}) == 4:
                return _Parts(gate, up, down, activation)
    return None


def find(model: nn.Module) -> list[nn.Module]:
    return [module for module in model.modules() if len(slots(module).children) > 2 and _parts(type(module).forward)]


def apply(mlp: Any, _: Context) -> str | None:
    if "forward" in vars(mlp):
        return "its forward has been replaced"
    parts: Any = _parts(type(mlp).forward)
    modules = [getattr(mlp, name, None) for name in parts]
    if not all(map(_makes_new_outputs, modules[:2])):
        return "its gate or its values don't come from linear layers"
    if (activation := _activation_name(modules[3])) is None:
        return "its activation is neither SiLU nor GELU's tanh form"
    patch(mlp, "forward", _FusedMLP(mlp, dict(zip(parts, modules, strict=True)), activation))
    return None


def _makes_new_outputs(layer: Any) -> bool:
    is_linear = type(layer) is nn.Linear or isinstance(layer, QuantizedLinear) or is_lora_linear(layer)
    return is_linear and runs_own_forward(layer)


def _activation_name(module: Any) -> str | None:
    if not isinstance(module, nn.Module) or module.state_dict() or slots(module).children or "forward" in vars(module):
        return None
    magnitudes = torch.logspace(-4, 6, 201, dtype=torch.float32, device="cpu")
    values = torch.cat([magnitudes, -magnitudes])
    with suppress(Exception), torch.random.fork_rng(devices=[]):
        outputs = module.forward(values.clone())
        return next(name for name, known in ACTIVATIONS.items() if torch.allclose(outputs, known(values), 1e-5, 1e-6))
    return None


class _FusedMLP:
    def __init__(self, mlp: nn.Module, parts: dict[str, Any], activation: str) -> None:
        self.mlp, self.parts, self.activation, self.is_hooked = mlp, parts, activation, HookCheck()

    def __call__(self, forward: Any, /, *args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_compiling() or kwargs or len(args) != 1 or not is_plain_tensor(args[0]):
            return forward(*args, **kwargs)
        gate, up, down, activate = self.parts.values()
        is_unchanged = all(getattr(self.mlp, name) is part for name, part in self.parts.items())
        # A hook may hold on to an output, which backward writes over.
        if not is_unchanged or self.is_hooked(
            has_hooks(*gate.modules(), *up.modules(), activate) or has_global_hooks()
        ):
            return forward(*args)
        gates: Tensor = gate(*args)
        values: Tensor = up(*args)
        is_alike = (gates.shape, gates.dtype) == (values.shape, values.dtype) and gates.numel() > 0
        return down(gated(gates, values, self.activation) if is_alike else activate(gates) * values)
