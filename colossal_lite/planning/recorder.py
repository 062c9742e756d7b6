"""Runs a row through the real transforms on fake tensors, and notes each tensor that comes and goes."""

import math
import weakref
from collections import defaultdict
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from .. import _compat
from .._compat import FakeTensor, FakeTensorMode, TorchDispatchMode, tree_leaves, tree_map_only
from ..distributed.context_group import ContextGroup
from ..kernels.spans import abridging
from ..plugins.backward import on_gradients
from ..plugins.fsdp.ends import is_lookup
from ..transforms.patching import patched
from ..transforms.split_rows import Stripe, running, splitting
from ..transforms.structure import language_model
from .skeleton import Skeleton, is_placeholder

# Elements. Small tensors stay real, because the model's code branches on positions, labels and masks.
_LARGEST_REAL = 1 << 22
_PLAIN = {Tensor, nn.Parameter, FakeTensor}


class LongLoopError(Exception):
    """A block goes through the row in a Python loop, which would take minutes on fake tensors."""


@dataclass(frozen=True)
class Weight:
    shape: tuple[int, ...]
    element_size: int
    trains: bool
    is_narrowed: bool = False

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.element_size


Unit = tuple[Weight, ...]


@dataclass
class Stretch:
    """The activations' bytes, relative to its start. It ends with a gradient, a change of `needs`, or its phase."""

    # The highest after each kind of operation, since not all of them grow alike with the row.
    levels: dict[Any, int] = field(default_factory=dict)
    change: int = 0
    gradient: int = 0
    # The trace's embedding or head, while it has to be gathered.
    needs: Unit = ()

    @property
    def highest(self) -> int:
        return max([0, *self.levels.values()])


@dataclass
class Phase:
    """A block's forward or backward, or, with no `unit`, what happens before, between or after those."""

    unit: Unit = ()
    is_backward: bool = False
    stretches: list[Stretch] = field(default_factory=lambda: [Stretch()])
    # Bytes that it puts in host memory, that attention sends, and of the hidden states that it returns.
    offloaded: int = 0
    sent: int = 0
    handed_on: int = 0


@dataclass(frozen=True)
class Trace:
    parameters: int
    root: Unit
    blocks: list[Unit]
    buffer_bytes: int
    phases: list[Phase]
    weights_at: Callable[[str], Unit]  # a path in the decoder
    # Where they are units of their own. Else they are empty, and their weights are in the root.
    embedding: Unit = ()
    head: Unit = ()

    @property
    def weights(self) -> Unit:
        return tuple(weight for unit in (self.root, self.embedding, *self.blocks, self.head) for weight in unit)


def record(skeleton: Skeleton, row: dict[str, Any], most_turns: float = math.inf) -> Trace:
    """A loop is known by the index that it counts up, and may take `most_turns`."""
    return _Recorder(skeleton, most_turns).run(row)


def record_stripe(skeleton: Skeleton, lengths: list[int], ranks: int) -> Trace:
    """Of the first of the `ranks` that share a row."""
    recorder = _Recorder(skeleton, math.inf)
    stripe = Stripe(lengths, ContextGroup.imagined(0, ranks, recorder.note_sent))
    positions = torch.from_numpy(stripe.positions)[None]
    ids = torch.ones_like(positions)
    with splitting(language_model(skeleton.model).config), running(stripe):
        return recorder.run({"input_ids": ids, "labels": ids, "position_ids": positions, "use_cache": False})


class _Recorder(TorchDispatchMode):
    def __init__(self, skeleton: Skeleton, most_turns: float) -> None:
        super().__init__()
        self._most_turns = most_turns
        self._hooks: list[Any] = []
        self._skeleton, self._fake_mode = skeleton, FakeTensorMode(allow_non_fake_inputs=True)
        tensors = (*skeleton.model.parameters(), *skeleton.model.buffers())
        with self._fake_mode:
            self._fakes = {id(t): torch.empty(t.shape, dtype=t.dtype) for t in tensors if is_placeholder(t)}
        self._known = {id(tensor.untyped_storage()) for tensor in (*tensors, *self._fakes.values())}
        # The blocks' outputs. A skipped block hands on the very same one.
        self._handed_on: set[int] = set()
        self._called: list[nn.Module] = []
        self._start, self._loss, self._end = Phase(), Phase(), Phase(is_backward=True)
        self._phase = self._start

        owners = {p: unit for unit in (*reversed(skeleton.units), *skeleton.ends.units) for p in unit.parameters()}
        weights: dict[nn.Module | None, list[Weight]] = defaultdict(list)
        self._weights: dict[Tensor, Weight] = {}
        for parameter in skeleton.model.parameters():
            is_narrowed = parameter in skeleton.narrowed
            weight = Weight(tuple(parameter.shape), parameter.element_size(), parameter.requires_grad, is_narrowed)
            weights[owners.get(parameter)].append(self._weights.setdefault(parameter, weight))
            if parameter.requires_grad:
                self._hooks.append(parameter.register_post_accumulate_grad_hook(self._take))
        self._root = tuple(weights[None])
        self._embedding, self._head = (() if end is None else tuple(weights[end]) for end in skeleton.ends)
        self._forward = {unit: Phase(tuple(weights[unit])) for unit in skeleton.units}
        self._backward = {unit: Phase(tuple(weights[unit]), is_backward=True) for unit in skeleton.units}
        self._repeats = {id(self._forward[unit]): count for unit, count in skeleton.units.items()}
        lists = [module for module in skeleton.model.modules() if isinstance(module, nn.ModuleList)]
        self._inner_blocks = {block for blocks in lists for block in list(blocks)[:-1]}
        for unit in skeleton.units:
            self._hooks.append(unit.register_forward_pre_hook(self._enter_block, with_kwargs=True))
            self._hooks.append(unit.register_forward_hook(self._leave_block))
        for block in skeleton.skipped:
            self._hooks.append(block.register_forward_pre_hook(lambda skipped, _: self._called.append(skipped.like)))

    def note_sent(self, tensor: Tensor) -> None:
        self._phase.sent += tensor.nbytes

    def run(self, row: dict[str, Any]) -> Trace:
        self._is_packed, self._largest_real = "position_ids" in row, max(_LARGEST_REAL, 2 * row["input_ids"].numel())
        try:
            with self, abridging(), ExitStack() as patches:
                for end in self._skeleton.ends.units:
                    patches.enter_context(patched(end, "forward", self._call_end, end))
                self._skeleton.model(**row).loss.backward()
        finally:
            for hook in self._hooks:
                hook.remove()
        forward = [self._forward[block] for block in self._called]
        backward = [self._backward[block] for block in reversed(self._called)]
        return Trace(
            self._skeleton.parameters,
            self._root,
            [self._forward[unit].unit for unit in self._skeleton.units.elements()],
            sum(buffer.nbytes for buffer in self._skeleton.model.buffers()),
            [self._start, *forward, self._loss, *backward, self._end],
            self._weights_at,
            self._embedding,
            self._head,
        )

    def _weights_at(self, path: str) -> Unit:
        module = language_model(self._skeleton.model).get_submodule(path)
        return tuple(self._weights[parameter] for parameter in vars(module).get("like", module).parameters())

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is torch.ops.prim.device.default:  # Most calls are this one.
            return torch.device("cpu")
        if func is torch.ops.aten.select.int and self._phase.unit and args[2] == self._most_turns:
            raise LongLoopError
        if not set(types) <= _PLAIN:
            # Such as a quantized layer's weight. What it does comes back here.
            return NotImplemented
        args, kwargs = tree_map_only(Tensor, self._operand, (args, kwargs or {}))
        if func is torch.ops.aten.equal.default and isinstance(args[0], FakeTensor):
            # Asked of a lone sample's mask, built only because it isn't plainly causal; or of a weight, once clipped.
            return args[0].dtype != torch.bool
        if func is torch.ops.aten.histc.default and isinstance(args[0], FakeTensor):
            # The experts' counts of tokens. They decide how the stacks are cut, so they have to be real.
            shares = np.diff(np.linspace(0, args[0].numel(), args[1] + 1).round())
            outputs = torch.from_numpy(shares).to(args[0].dtype)
        elif self._elements_made(func, args) > self._largest_real:
            with self._fake_mode:
                outputs = func(*args, **kwargs)
        elif func is _compat.grouped_mm:
            # The experts' product runs in any dtype, but its shape rule knows only bf16.
            shape = func(args[0].bfloat16(), args[1].bfloat16(), *args[2:], **kwargs).shape
            outputs = args[0].new_empty(shape)
        else:
            outputs = func(*args, **kwargs)
        for output in () if _compat.writes_in_place(func) else tree_leaves(outputs):
            if isinstance(output, Tensor) and id(storage := output.untyped_storage()) not in self._known:
                self._known.add(id(storage))
                if func is torch.ops.colossal_lite.to_host.default:
                    self._phase.offloaded += storage.nbytes()
                    weakref.finalize(storage, self._known.discard, id(storage)).atexit = False
                    continue
                self._grow(storage.nbytes(), (func, output.ndim))
                weakref.finalize(storage, self._release, id(storage), storage.nbytes(), self._phase).atexit = False
        return outputs

    def _operand(self, tensor: Tensor) -> Tensor:
        """Fake tensors mix only with plain ones, and a packed row's mask is of a class of its own."""
        tensor = self._fakes.get(id(tensor), tensor)
        return tensor if type(tensor) in _PLAIN else tensor.as_subclass(Tensor)

    def _elements_made(self, func: Any, args: Any) -> int:
        """By an operation that can make a large tensor out of nothing, or a mask or a table out of positions."""
        if args and isinstance(args[0], list) and all(isinstance(size, int) for size in args[0]):
            return math.prod(args[0])
        if func is torch.ops.aten.bmm.default:
            return math.prod(args[0].shape[:2]) * args[1].shape[2]
        # A packed row's mask, if it is built, has to be real: attention reads the samples' lengths from it.
        is_of_floats = any(isinstance(arg, Tensor) and arg.ndim and arg.is_floating_point() for arg in args)
        if torch.Tag.pointwise in func.tags and (is_of_floats or not self._is_packed):
            return math.prod(np.broadcast_shapes(*(arg.shape for arg in args if isinstance(arg, Tensor))))
        return 0

    def _grow(self, size: int, kind: Any) -> None:
        stretch = self._phase.stretches[-1]
        stretch.change += size
        stretch.levels[kind] = max(stretch.levels.get(kind, stretch.change), stretch.change)

    def _release(self, key: int, size: int, made_in: Phase) -> None:
        self._known.discard(key)
        # What a block leaves until the end of forward, such as its router's logits, the skipped ones leave too.
        is_repeated = self._phase is self._loss and key not in self._handed_on
        self._phase.stretches[-1].change -= size * (self._repeats.get(id(made_in), 1) if is_repeated else 1)
        self._handed_on.discard(key)

    def _take(self, parameter: Tensor) -> None:
        """From here on, where a gradient lives is up to the plugin."""
        parameter.grad = None
        self._phase.stretches[-1].gradient = parameter.nbytes
        self._need(self._phase.stretches[-1].needs)

    def _need(self, unit: Unit) -> None:
        self._phase.stretches.append(Stretch(needs=unit))

    def _call_end(self, end: nn.Module, forward: Any, /, *args: Any, **kwargs: Any) -> Any:
        if end is self._skeleton.ends.head:
            self._need(self._head)
            on_gradients(args[:1], lambda _: self._need(()))
            return forward(*args, **kwargs)
        self._need(self._embedding)
        outputs = forward(*args, **kwargs)
        self._need(())
        if not is_lookup(end):
            self._end.stretches[0].needs = self._embedding if outputs.requires_grad else ()
        return outputs

    def _enter_block(self, block: nn.Module, args: Any, kwargs: Any) -> None:
        if not self._called:
            self._begin_in_backward(self._end, (args, kwargs))
        self._called.append(block)
        self._phase = self._forward[block]

    def _leave_block(self, block: nn.Module, _: Any, outputs: Any) -> None:
        self._begin_in_backward(self._backward[block], outputs)
        self._forward[block].handed_on = _hidden_states(outputs).nbytes
        self._handed_on.add(id(_hidden_states(outputs).untyped_storage()))
        if block not in self._inner_blocks:
            self._phase = self._loss

    def _begin_in_backward(self, phase: Phase, values: Any) -> None:
        """`phase` begins when the gradient of the hidden states, among `values`, is ready."""
        if (hidden := _hidden_states(values)).requires_grad:
            hidden.register_hook(lambda _: setattr(self, "_phase", phase))


def _hidden_states(values: Any) -> Tensor:
    return next(value for value in tree_leaves(values) if isinstance(value, Tensor))
