"""Layers whose weight is a pair of flat, frozen integer parameters, which any plugin can shard."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from .._compat import Convertible, make_wrapper_subclass, no_torch_function, tree_map_only, writes_in_place
from ..accelerator import get_accelerator
from ..distributed import shards
from ..kernels.linear import StoredWeight, autocast_dtype, stored_linear
from .formats import Origin, WeightFormat


class QuantizedWeight(Convertible):
    """Holds on to the dense `source` until its codes are needed, so that FSDP can have each rank make only its own."""

    def __init__(self, source: Tensor, stored_as: WeightFormat, compute_dtype: torch.dtype | None) -> None:
        nn.Module.__init__(self)
        self.shape, self.format = source.shape, stored_as
        self.compute_dtype, self.weight_dtype = compute_dtype, source.dtype
        self.origin: Origin | None = None
        # Whether the layer that this replaced kept its weight as (in, out), as GPT-2's does.
        self.replaces_transposed = False
        self.is_adopted = False  # from bitsandbytes
        # The names carry the format, so that a file can't be read as another format of the same size.
        self.codes_name = f"{stored_as.kind}_codes"
        self.scales_name = "nested_scales" if stored_as.nested else "scales"
        codes = torch.empty(stored_as.code_count, dtype=stored_as.code_dtype, device="meta")
        self.take_codes(codes, torch.empty(stored_as.scale_count, dtype=torch.int32, device="meta"))
        self.source: Tensor | None = source.detach()
        self.register_state_dict_pre_hook(_make_codes)
        self.register_load_state_dict_pre_hook(_make_codes)

    @property
    def stored(self) -> Any:
        return StoredWeight(getattr(self, self.codes_name), getattr(self, self.scales_name), self.format)

    @property
    def device(self) -> torch.device:
        return (self.stored.values if self.source is None else self.source).device

    def dense_name(self, path: str) -> str:
        """Of the weight that the layer at `path` stands for."""
        raise NotImplementedError

    def encode(self, weight: Tensor, group: Any = None) -> list[Tensor]:
        """Codes and scales for this layer, on the device. With a `group`, this rank's shards of them."""
        device = get_accelerator().get_current_device()
        *parts, self.origin = self.format.encode(weight.flatten(0, -2), device, group)
        return parts

    def take_codes(self, codes: Tensor, scales: Tensor) -> None:
        self.register_parameter(self.codes_name, nn.Parameter(codes, requires_grad=False))
        self.register_parameter(self.scales_name, nn.Parameter(scales, requires_grad=False))
        self.source = None

    def quantize_now(self) -> None:
        if self.source is not None and not self.source.is_meta:
            with torch.inference_mode(False):
                self.take_codes(*self._encode_source(self.source))

    def dequantize(self, dtype: torch.dtype | None = None) -> Tensor:
        """The dense weight, (out, in) for a linear layer. If the layer is sharded, every rank must call this."""
        if self.source is not None:
            codes, scales = self._encode_source(self.source)
        else:
            codes, scales = (shards.whole(part) for part in self.stored[:2])
        return self.format.decode(codes, scales, dtype or self.weight_dtype).view(self.shape)

    def adjust_conversion(self, convert: Callable[[Tensor], Tensor]) -> Callable[[Tensor], Tensor]:
        self.quantize_now()
        self.weight_dtype = convert(torch.empty(0, dtype=self.weight_dtype)).dtype
        return convert

    def _encode_source(self, source: Tensor) -> list[Tensor]:
        return [part.to(source.device) for part in self.encode(source)]


def _make_codes(layer: Any, *_: Any) -> None:
    layer.quantize_now()


class QuantizedStack(QuantizedWeight):
    """The matrices of all of a layer's experts, row after row as the model holds them."""

    # Not the weight's own name, which peft would take for a layer to adapt.
    SUFFIX = "_stored"

    def dense_name(self, path: str) -> str:
        return path.removesuffix(self.SUFFIX)

    def extra_repr(self) -> str:
        return f"{tuple(self.shape)}, {self.format.kind}"


class QuantizedLinear(QuantizedWeight, nn.Linear):
    def __init__(self, source: Tensor, bias: Any, stored_as: WeightFormat, compute_dtype: torch.dtype | None) -> None:
        super().__init__(source, stored_as, compute_dtype)
        self.out_features, self.in_features = stored_as.rows, stored_as.columns
        self.register_parameter("bias", bias)

    @property
    def weight(self) -> Tensor:  # type: ignore[override]
        """Read-only. Its shape, dtype and device cost nothing; computing with it dequantizes."""
        return _DequantizedOnUse(self)

    def dense_name(self, path: str) -> str:
        return f"{path}.weight"

    def forward(self, input: Tensor) -> Tensor:
        self.quantize_now()
        autocast = autocast_dtype(input.device)
        outputs = stored_linear(input, self.stored, self.bias, autocast or self.compute_dtype or input.dtype)
        return outputs if autocast else outputs.to(input.dtype)

    def extra_repr(self) -> str:
        return f"{super().extra_repr()}, {self.format.kind}"


class Linear4bit(QuantizedLinear):
    """NF4 or FP4 codes, two to a byte, with a scale for each 64 weights. Made by `quantize_model` or `enable_lora`."""


class Linear8bit(QuantizedLinear):
    """int8 codes with a scale for each row. Made by `quantize_model` or `enable_lora`."""


READ_ONLY = (
    "A quantized weight is read-only. To fold an adapter into it, use booster.save_merged_as_pretrained(). For an "
    "adapter that rewrites its base, such as PiSSA, load the model unquantized and let enable_lora() quantize it. "
    "A layer that the model itself writes to belongs in skip_modules."
)


class _DequantizedOnUse(Tensor):
    layer: QuantizedLinear
    __torch_function__ = no_torch_function

    @staticmethod
    def __new__(cls: Any, layer: QuantizedLinear) -> "_DequantizedOnUse":
        weight = make_wrapper_subclass(cls, layer.shape, dtype=layer.weight_dtype, device=layer.device)
        weight.layer = layer
        return weight

    @property
    def data(self) -> Tensor:
        return self

    @data.setter
    def data(self, _: Tensor) -> None:
        raise RuntimeError(READ_ONLY)

    def __repr__(self) -> str:  # type: ignore[override]
        return f"weight of {self.layer}"

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        dense, kwargs = tree_map_only(cls, lambda weight: weight.layer.dequantize(), (args, kwargs or {}))
        if not (writes_in_place(func) and isinstance(args[0], cls)):
            return func(*dense, **kwargs)
        # A write that changes nothing passes: Gemma 3n clips some weights in every forward.
        if not torch.equal(dense[0].clone(), func(*dense, **kwargs)):
            raise RuntimeError(READ_ONLY)
        return args[0]
