"""Linear layers that get the same input, as q, k and v do, run as one autograd function when the first is called.

The source of their parent's forward says which to expect. Each call then proves that it has the very same input, and
otherwise runs by itself.
"""

import ast
import functools
import inspect
import textwrap
from collections import Counter, defaultdict
from collections.abc import Callable
from contextvars import ContextVar
from typing import Any

import torch
from torch import Tensor, nn

from .._compat import has_hooks, slots, write_count
from ..kernels.linear import autocast_dtype
from .context import Context
from .fused_lora import describe_call, is_lora_linear, run_calls
from .patching import HookCheck, patch, patches, runs_own_forward
from .structure import is_plain_tensor

# While a parent runs: for each layer that has run ahead, its input, the circumstances and its output.
_ahead: ContextVar[dict[nn.Module, tuple[Tensor, Any, Tensor]] | None] = ContextVar("ahead", default=None)
_CONDITIONAL = (ast.IfExp, ast.BoolOp, ast.Lambda, ast.comprehension)


def find(model: nn.Module) -> list[nn.Module]:
    return [module for module in model.modules() if _groups(module)]


def apply(parent: nn.Module, _: Context) -> None:
    for group in _groups(parent):
        is_hooked = HookCheck()
        for layer in group:
            patch(layer, "forward", _call_member, layer, group, is_hooked)
    patch(parent, "forward", _call_parent)


def _groups(parent: nn.Module) -> list[list[nn.Module]]:
    children = slots(parent).children.items()
    linear = {name: layer for name, layer in children if isinstance(layer, nn.Linear) or is_lora_linear(layer)}
    linear = {name: layer for name, layer in linear.items() if runs_own_forward(layer)}
    expected = _called_alike(type(parent).forward) if len(linear) > 1 else []
    groups = (list(dict.fromkeys(linear[name] for name in names if name in linear)) for names in expected)
    return [group for group in groups if len(group) > 1]


@functools.cache
def _called_alike(forward: Callable[..., Any]) -> list[list[str]]:
    """The attributes that it always calls with the same variable and nothing else."""
    try:
        function: Any = ast.parse(textwrap.dedent(inspect.getsource(forward))).body[0]
    except (OSError, TypeError, SyntaxError):
        return []
    by_value, assignments = defaultdict(list), Counter[str]()
    for statement in getattr(function, "body", ()):
        nodes = list(ast.walk(statement))
        always_runs = isinstance(statement, ast.Assign | ast.Return) and not any(
            isinstance(n, _CONDITIONAL) for n in nodes
        )
        for node in nodes if always_runs else ():
            match node:
                case ast.Call(ast.Attribute(ast.Name("self"), name), [ast.Name(variable)], []):
                    by_value[variable, assignments[variable]].append(name)
        assignments.update(node.id for node in nodes if isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store))
    return [sorted(names) for names in by_value.values()]


def _call_parent(forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    if torch.compiler.is_compiling():
        return forward(*args, **kwargs)
    token = _ahead.set({})
    try:
        return forward(*args, **kwargs)
    finally:
        _ahead.reset(token)


def _call_member(
    layer: nn.Module, group: list[nn.Module], is_hooked: HookCheck, forward: Any, /, *args: Any, **kwargs: Any
) -> Any:
    if torch.compiler.is_compiling() or (ahead := _ahead.get()) is None or kwargs or len(args) != 1:
        return forward(*args, **kwargs)
    (x,) = args
    # In inference mode a tensor doesn't count the writes to it.
    if not is_plain_tensor(x) or x.is_inference() or x.dtype == torch.float64:
        return forward(x)
    circumstances = write_count(x), torch.is_grad_enabled(), autocast_dtype(x.device)
    # A hook may change a weight, or gather it as FSDP's does.
    if layer not in ahead and not is_hooked(has_hooks(*group)) and (calls := _calls_to_share(group, x)):
        outputs = run_calls(calls, x)
        ahead.update({member: (x, circumstances, output) for member, output in zip(group, outputs, strict=True)})
    given, then, output = ahead.pop(layer, (None, None, None))
    return output if given is x and then == circumstances else forward(x)


def _calls_to_share(group: list[nn.Module], x: Tensor) -> Any:
    # What has been put around our patch may do as a hook does.
    outermost = (next(patches(layer.forward), None) for layer in group)
    if not all(found and found.wrapper.func is _call_member for found in outermost):
        return None
    calls: list[Any] = [describe_call(layer, x) for layer in group]
    if None in calls or any(call.dropout is not None for call in calls):
        return None
    is_alike = len({call.dtype for call in calls}) == 1 and len({call.scaling for call in calls} - {None}) <= 1
    return calls if is_alike else None
