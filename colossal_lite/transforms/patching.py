"""Changes to a module that leave its names and its class alone."""

import functools
import inspect
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from types import MethodType
from typing import Any

from torch import Tensor, nn

from .._compat import slots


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
