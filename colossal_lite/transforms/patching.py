"""Changes to a module that leave its names and its class alone."""

import functools
import inspect
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from types import CellType, FunctionType, MethodType
from typing import Any

import torch
from torch import Tensor, nn

from .._compat import is_in_backward, slots


class Patch:
    """Holds what a patched method needs. It is an object and no closure, so a deep copy calls the copy's modules."""

    def __init__(self, module: nn.Module, name: str, wrapper: functools.partial[Any]) -> None:
        self.owner, self.name, self.inner, self.wrapper = type(module), name, getattr(module, name), wrapper

    @property
    def method(self) -> MethodType:
        # A real method: torch.compile tells those apart by their code, so alike blocks still share a graph.
        def method(self: Patch, /, *args: Any, **kwargs: Any) -> Any:
            return self.wrapper(self.inner, *args, **kwargs)

        # generate() reads forward's signature to learn which inputs the model takes.
        method.__signature__ = inspect.signature(getattr(self.owner, self.name, method))  # type: ignore[attr-defined]
        return MethodType(method, self)


def patch(module: nn.Module, name: str, wrapper: Callable[..., Any], *context: Any) -> None:
    """From now on `module.name(...)` calls `wrapper(*context, previous_method, ...)`."""
    setattr(module, name, Patch(module, name, functools.partial(wrapper, *context)).method)


@contextmanager
def patched(module: nn.Module, name: str, wrapper: Callable[..., Any], *context: Any) -> Iterator[None]:
    """As `patch`, but only inside."""
    own = vars(module).get(name)
    patch(module, name, wrapper, *context)
    try:
        yield
    finally:
        delattr(module, name) if own is None else setattr(module, name, own)


def patches(method: Any) -> Iterator[Patch]:
    """Those that make up `method`, from the outside in."""
    while isinstance(found := getattr(method, "__self__", None), Patch):
        yield found
        method = found.inner


def runs_own_forward(module: nn.Module) -> bool:
    """Whether its class's `forward` is what lies under our patches."""
    *_, forward = module.forward, *(found.inner for found in patches(module.forward))
    return forward == MethodType(type(module).forward, module)


def global_names(module: nn.Module) -> set[str]:
    """The globals that its class's `forward` reads."""
    function = inspect.unwrap(type(module).forward)
    return (
        {name for name in function.__code__.co_names if name in function.__globals__}
        if inspect.isfunction(function)
        else set()
    )


def patch_globals(module: nn.Module, wrappers: dict[str, Callable[..., Any]]) -> str | None:
    """From now on, where this module's `forward` calls the global `name`, it calls `wrappers[name](name's value, ...)`.

    Other modules of its class are left as they are, and so is the compiler. Returns why it can't be done.
    """
    if "forward" in vars(module):
        return "its forward has been replaced"
    patch(module, "forward", _WithGlobals(wrappers))
    return None


class _WithGlobals:
    def __init__(self, wrappers: dict[str, Callable[..., Any]]) -> None:
        self.wrappers = wrappers
        self.function: Any = None

    def __call__(self, forward: MethodType, /, *args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_compiling():
            return forward(*args, **kwargs)
        self.function = self.function or _rebuilt(forward.__func__, self.wrappers)
        return self.function(forward.__self__, *args, **kwargs)

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"function": None}


class _Globals(dict[str, Any]):
    """A live view of a module's globals."""

    def __init__(self, real: dict[str, Any], wrappers: dict[str, Callable[..., Any]]) -> None:
        super().__init__({name: value for name, value in real.items() if name.startswith("__")})
        self.real, self.wrappers = real, wrappers

    def __missing__(self, name: str) -> Any:
        return functools.partial(self.wrappers[name], self.real[name]) if name in self.wrappers else self.real[name]


def _rebuilt(function: Any, wrappers: dict[str, Callable[..., Any]]) -> Any:
    """The same code under the same decorators. One that doesn't keep its function in a closure undoes the change."""
    if not inspect.isfunction(function):
        return function
    inner, cells = getattr(function, "__wrapped__", None), list(function.__closure__ or ())
    for at, cell in enumerate(cells if inner is not None else ()):
        with suppress(ValueError):  # It is empty.
            cells[at] = CellType(_rebuilt(inner, wrappers)) if cell.cell_contents is inner else cell
    names = _Globals(function.__globals__, wrappers) if inner is None else function.__globals__
    copy = FunctionType(function.__code__, names, function.__name__, function.__defaults__, tuple(cells))
    copy.__kwdefaults__ = function.__kwdefaults__
    return copy


class HookCheck:
    """Whether hooks stand in a fast path's way. A recomputation gets the answer that its forward got."""

    in_forward: bool | None = None

    def __call__(self, has_hooks: bool) -> bool:
        if is_in_backward():
            return has_hooks if self.in_forward is None else self.in_forward
        if torch.is_grad_enabled():
            self.in_forward = has_hooks
        return has_hooks


def keep_patches(model: nn.Module, change: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """Puts back each patched `forward` that `change` drops. One that it replaces stays replaced."""
    patched = {module: vars(module)["forward"] for module in model.modules() if "forward" in vars(module)}
    result = change(*args, **kwargs)
    for module, forward in patched.items():
        if isinstance(getattr(forward, "__self__", None), Patch):
            vars(module).setdefault("forward", forward)
    return result


@contextmanager
def swapped_tensors(module: nn.Module, names: Iterable[str], convert: Callable[[Tensor], Tensor]) -> Iterator[None]:
    """Inside, the named parameters and buffers are `convert` of themselves."""
    originals = []
    try:
        for path, _, name in (name.rpartition(".") for name in names):
            tables = slots(module.get_submodule(path))
            table = tables.parameters if name in tables.parameters else tables.buffers
            originals.append((table, name, table[name]))
            table[name] = convert(table[name])
        yield
    finally:
        for table, name, tensor in originals:
            table[name] = tensor
