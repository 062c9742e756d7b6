"""What a model's own code gets in the place of its experts' stacked weight.

Whichever way that code multiplies by the stack, or by one expert of it, becomes a grouped product. So no layout needs
a forward of ours, and the orientation of a matrix is the one in which the model uses it.
"""

import operator
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, NoReturn

import torch
import torch.nn.functional as F
from torch import Tensor

from .._compat import tree_map_only
from ..accelerator import get_accelerator
from ..kernels.grouped import Groups, even_ends, grouped_product
from ..kernels.linear import StoredWeight, autocast_dtype
from .layers import READ_ONLY, QuantizedStack


class LowRank(NamedTuple):
    """An adapter's term: `scaling * left[expert] @ right[expert]`."""

    left: Tensor
    right: Tensor
    scaling: float


@dataclass(frozen=True, eq=False, repr=False)
class Stack:
    """Reads as a 3-D tensor. Used in any other way than in a product, it is made dense."""

    base: QuantizedStack | Tensor
    # For a dense base, outside autocast.
    dense_dtype: torch.dtype | None = None
    adapters: tuple[LowRank, ...] = ()
    tuned_for: str | None = None
    expert: int | None = None
    is_transposed: bool = False

    @property
    def shape(self) -> torch.Size:
        count, *matrix = self.base.shape
        return torch.Size([count] * (self.expert is None) + matrix[:: -1 if self.is_transposed else 1])

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def device(self) -> torch.device:
        return self.base.device

    @property
    def dtype(self) -> torch.dtype:
        """The model casts its inputs to this."""
        if isinstance(self.base, Tensor):
            own = self.dense_dtype or self.base.dtype
        else:
            own = self.base.compute_dtype or self.base.weight_dtype
        return autocast_dtype(get_accelerator().get_current_device()) or autocast_dtype(torch.device("cpu")) or own

    @property
    def requires_grad(self) -> bool:
        return False

    @property
    def data(self) -> NoReturn:
        raise RuntimeError(READ_ONLY)

    def transpose(self, first: int, second: int) -> Any:
        if {first % self.ndim, second % self.ndim} != {self.ndim - 2, self.ndim - 1}:
            return self.dequantize().transpose(first, second)
        return replace(self, is_transposed=not self.is_transposed)

    def dequantize(self, dtype: torch.dtype | None = None) -> Tensor:
        """Dense, with the adapters. If the stack is sharded, every rank must call this."""
        dtype = dtype or self.dtype
        dense = self.base.to(dtype) if isinstance(self.base, Tensor) else self.base.dequantize(dtype)
        for left, right, scaling in self.adapters:
            dense = dense + (left @ right * scaling).to(dtype)
        dense = dense if self.expert is None else dense[self.expert]
        return dense.mT if self.is_transposed else dense

    def __len__(self) -> int:
        return self.shape[0]

    def __getitem__(self, index: Any) -> Any:
        is_one = isinstance(index, int) or (isinstance(index, Tensor) and index.ndim == 0)
        if self.expert is not None or not is_one:
            return self.dequantize()[index]
        return replace(self, expert=range(len(self))[operator.index(index)])

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_") or not hasattr(Tensor, name):
            raise AttributeError(name)
        if name.endswith("_"):
            raise RuntimeError(READ_ONLY)
        return getattr(self.dequantize(), name)

    def __setstate__(self, state: dict[str, Any]) -> None:
        """It may be unpickled in a process that has quantized nothing."""
        from .stack_adapters import show_stacks_to_peft

        vars(self).update(state)
        show_stacks_to_peft()

    def __repr__(self) -> str:
        return f"stacked experts of {tuple(self.shape)}"

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, kwargs = getattr(func, "__name__", ""), kwargs or {}
        if len(args) > 1 and isinstance(inputs := args[0], Tensor) and isinstance(stack := args[1], cls):
            options = {key: value for key, value in kwargs.items() if value is not None}
            if "grouped_mm" in name and inputs.ndim == 2 and len(args) == 2 and options.keys() == {"offs"}:
                return stack._product(inputs, options["offs"])
            if func is F.linear and len(args) == 2 and not options and stack.ndim == 2:
                return inputs @ stack.transpose(0, 1)
            is_paired = stack.ndim == 2 or (inputs.ndim == 3 and len(inputs) == len(stack))
            if name in ("bmm", "mm", "matmul", "__matmul__") and is_paired and not options:
                return stack._even_product(inputs)
        dense, kwargs = tree_map_only(cls, cls.dequantize, (args, kwargs))
        return func(*dense, **kwargs)

    def _even_product(self, inputs: Tensor) -> Tensor:
        """Each expert, or the one, has as many rows."""
        rows, count = inputs.reshape(-1, inputs.shape[-1]), len(self) if self.expert is None else 1
        ends = even_ends(count, len(rows) // count, rows.device)
        return self._product(rows, ends).reshape(*inputs.shape[:-1], self.shape[-1]).contiguous()

    def _product(self, inputs: Tensor, ends: Tensor) -> Tensor:
        autocast, flip = autocast_dtype(inputs.device), self.is_transposed
        if isinstance(self.base, Tensor):
            weight, dtype = StoredWeight(self.base), autocast or inputs.dtype
        else:
            self.base.quantize_now()
            weight, dtype = self.base.stored, autocast or self.base.compute_dtype or inputs.dtype
        groups = Groups(ends, self.base.shape[0], self.expert or 0, self.tuned_for or inputs.device.type)
        rows = inputs.to(dtype)
        outputs = grouped_product(rows, weight, groups, flip)
        for left, right, scaling in self.adapters:
            first, second = (StoredWeight(factor) for factor in ((right, left) if flip else (left, right)))
            outputs += grouped_product(grouped_product(rows, first, groups, flip) * scaling, second, groups, flip)
        return outputs if autocast else outputs.to(inputs.dtype)
