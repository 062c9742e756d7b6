"""Chooses a model's layers to quantize, and swaps them."""

import copy
import sys
import warnings
from collections import Counter
from collections.abc import Container, Iterable
from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import nn

from . import experts
from .config import BnbQuantizationConfig
from .formats import WeightFormat, pack_nested_scales
from .layers import Linear4bit, Linear8bit, QuantizedLinear, QuantizedStack, QuantizedWeight
from .stack_adapters import fit_to_quantized_stacks

_BLOCK_4BIT = 64
# Below this share of the model, skipped convolutions and the like aren't worth a warning.
_NOTABLE_SHARE = 0.01


def quantize_model(model: nn.Module, bnb_quantization_config: BnbQuantizationConfig) -> nn.Module:
    """Quantizes linear layers and experts in place, but no head, router or tied weight. Returns `model`."""
    check_config(model, bnb_quantization_config)
    replace_weights(model, choose_weights(model, bnb_quantization_config), bnb_quantization_config)
    for layer in quantized_layers(model).values():
        layer.quantize_now()
    return model


def check_config(model: nn.Module, config: BnbQuantizationConfig) -> None:
    if not isinstance(config, BnbQuantizationConfig):
        raise TypeError(
            f"Expected colossal_lite.quantization.BnbQuantizationConfig, got {type(config).__name__}. "
            "transformers' BitsAndBytesConfig goes to from_pretrained()."
        )
    adopt_bitsandbytes_layers(model)
    wanted = ("int8", False) if config.load_in_8bit else (config.bnb_4bit_quant_type, config.bnb_4bit_use_double_quant)
    present = {(layer.format.kind, layer.format.nested) for layer in quantized_layers(model).values()}
    for kind, nested in present - {wanted}:
        warnings.warn(
            f"The model is quantized already, to {kind}{' with double quantization' * nested}, and stays so. "
            "Load it unquantized for this config to apply.",
            stacklevel=3,
        )


def quantized_layers(model: nn.Module) -> dict[str, QuantizedWeight]:
    return {name: module for name, module in model.named_modules() if isinstance(module, QuantizedWeight)}


def is_transposed_linear(module: nn.Module) -> bool:
    return (type(module).__module__, type(module).__name__) == ("transformers.pytorch_utils", "Conv1D")


def choose_weights(model: nn.Module, config: BnbQuantizationConfig) -> set[nn.Parameter]:
    """Weights and not layers, since peft may yet replace a layer with replicas that share its weight."""
    modules, stacks = dict(model.named_modules()), experts.dense_stacks(model)
    for option in ("skip_modules", "keep_in_fp32_modules"):
        for wanted in getattr(config, option) or ():
            if not any(is_named(name, [wanted]) for name in (*modules, *stacks)):
                warnings.warn(f"{option} names {wanted!r}, but the model has no such module.", stacklevel=3)
    skipped = [*(config.skip_modules or ()), *(config.keep_in_fp32_modules or ())]
    skipped += getattr(model, "_keep_in_fp32_modules", None) or ()
    uses = Counter(parameter for module in modules.values() for parameter in module.parameters(recurse=False))
    heads = _output_heads(model, guess=config.skip_modules is None)
    stacks = {name: stack for name, stack in stacks.items() if uses[stack] == 1 and not is_named(name, skipped)}
    # Beside experts that are skipped they are quantized, as in the first release, whose runs go on that way.
    routers = experts.routers_of(model, stacks)
    return set(stacks.values()) | {
        module.get_parameter("weight")
        for name, module in modules.items()
        if name
        and (is_transposed_linear(module) or _is_plain_linear(module))
        and module not in heads
        and module not in routers
        and uses[module.get_parameter("weight")] == 1
        and not is_named(name, skipped)
    }


def replace_weights(
    model: nn.Module, chosen: set[nn.Parameter], config: BnbQuantizationConfig, except_in: Container[nn.Module] = ()
) -> None:
    """Swaps the `chosen` weights for quantized ones, which make their codes on first use."""
    layers = {}
    for module in [module for module in model.modules() if module not in except_in]:
        for name, weight in list(module.named_parameters(recurse=False)):
            if weight in chosen and weight.ndim == 3:
                experts.take_quantized(module, name, QuantizedStack(weight, *_format_of(weight, config)))
            elif weight in chosen:
                layers[module] = _quantized_version(module, config)
    swap_modules(model, layers)
    fit_to_quantized_stacks(model)
    kept_in_fp32 = config.keep_in_fp32_modules or ()
    for name, module in model.named_modules():
        dtype = torch.float32 if is_named(name, kept_in_fp32) else config.torch_dtype
        if isinstance(dtype, torch.dtype) and not getattr(module, "travels_exactly", False):
            if isinstance(module, QuantizedWeight):
                module.weight_dtype = dtype
            for parameter in module.parameters(recurse=False):
                if parameter.is_floating_point() and "lora_" not in name:
                    parameter.data = parameter.data.to(dtype)
    _warn_of_what_stayed_dense(model, config)


def adopt_bitsandbytes_layers(model: nn.Module) -> None:
    """Swaps bitsandbytes' layers, whose scales can't be sharded, for ours with the same codes."""
    bnb = sys.modules.get("bitsandbytes")
    if bnb is not None:
        adopted = {layer: _adopt_4bit(layer) for layer in model.modules() if isinstance(layer, bnb.nn.Linear4bit)}
        adopted |= {layer: _adopt_8bit(layer) for layer in model.modules() if isinstance(layer, bnb.nn.Linear8bitLt)}
        for layer in adopted.values():
            layer.is_adopted = True
        swap_modules(model, dict(adopted))
        # If the user has called get_peft_model() already, its layers expect bitsandbytes' under them.
        for wrapper in model.modules():
            if type(wrapper).__module__ == "peft.tuners.lora.bnb":
                wrapper.__class__ = sys.modules["peft.tuners.lora"].Linear


def dense_linear(weight: torch.Tensor, bias: nn.Parameter | None) -> nn.Linear:
    dense = nn.Linear(weight.shape[1], weight.shape[0], device="meta")
    dense.weight, dense.bias = nn.Parameter(weight), bias  # type: ignore[assignment]
    return dense


def swap_modules(model: nn.Module, replacements: dict[nn.Module, nn.Module]) -> None:
    for name, module in list(model.named_modules(remove_duplicate=False)):
        if module in replacements:
            model.set_submodule(name, replacements[module].train(module.training))


def is_named(path: str, names: Iterable[str]) -> bool:
    """Whether the module at `path`, or one around it, has one of the (possibly dotted) `names`."""
    return any(f".{name}." in f".{path}." for name in names)


def _is_plain_linear(layer: nn.Module) -> bool:
    """A subclass counts if it has nothing that a Linear lacks, and computes the same on a small, random weight."""
    if type(layer) is nn.Linear:
        return True
    if not isinstance(layer, nn.Linear) or isinstance(layer, QuantizedLinear):
        return False
    additions = {name for name in dir(layer) if not name.startswith("_")} - {*dir(nn.Linear(1, 1, device="meta"))}
    # torch's own subclass marks the layer whose weight MultiheadAttention reads.
    if additions or type(layer).__module__.startswith("torch.") or type(layer.weight) is not nn.Parameter:
        return False
    draw = partial(torch.randn, generator=torch.Generator().manual_seed(0), device="cpu", dtype=torch.float32)
    probe = copy.copy(layer)
    vars(probe).update(weight=draw(5, 8), bias=None if layer.bias is None else draw(5), in_features=8, out_features=5)
    inputs = 100 * draw(2, 3, 8)
    expected = nn.functional.linear(inputs, probe.weight, probe.bias)
    with suppress(Exception), torch.random.fork_rng(devices=[]):
        outputs = [type(layer).forward(probe, inputs) for probe.training in (False, True)]
        return all(each.shape == expected.shape and torch.allclose(each, expected, atol=1e-3) for each in outputs)
    return False


def _output_heads(model: nn.Module, guess: bool) -> set[nn.Module]:
    is_pretrained = hasattr(model, "get_output_embeddings")
    heads = {model.get_output_embeddings()} if is_pretrained else set()  # type: ignore[operator]
    if guess or is_pretrained:
        heads.update([module for module in model.modules() if list(module.parameters(recurse=False))][-1:])
    return heads


def quantized_like(layer: nn.Linear, other: QuantizedWeight) -> QuantizedLinear:
    (rows, columns), kind = layer.weight.shape, other.format
    stored_as = replace(kind, rows=rows, columns=columns, block=columns if kind.kind == "int8" else kind.block)
    quantized = _replacement(layer, layer.weight, stored_as, other.compute_dtype)
    quantized.quantize_now()
    return quantized


def _quantized_version(layer: Any, config: BnbQuantizationConfig) -> nn.Module:
    weight = layer.weight.T if is_transposed_linear(layer) else layer.weight
    return _replacement(layer, weight, *_format_of(weight, config))


def _format_of(weight: torch.Tensor, config: BnbQuantizationConfig) -> tuple[WeightFormat, Any]:
    """And the dtype to compute in."""
    rows, columns = weight.shape[:-1].numel(), weight.shape[-1]
    if config.load_in_8bit:
        return WeightFormat("int8", rows, columns, block=columns), None
    kind, nested, dtype = config.bnb_4bit_quant_type, config.bnb_4bit_use_double_quant, config.bnb_4bit_compute_dtype
    return WeightFormat(kind, rows, columns, _BLOCK_4BIT, bool(nested)), None if dtype == "auto" else dtype


def _replacement(layer: Any, source: torch.Tensor, stored_as: WeightFormat, compute_dtype: Any) -> QuantizedLinear:
    new = (Linear8bit if stored_as.kind == "int8" else Linear4bit)(source, layer.bias, stored_as, compute_dtype)
    new.replaces_transposed = getattr(layer, "source_cls", type(layer)).__name__ == "Conv1D"
    return new


def _adopt_4bit(layer: Any) -> QuantizedLinear:
    state = getattr(layer.weight, "quant_state", None)
    if state is None:
        raise ValueError("A bitsandbytes Linear4bit isn't quantized yet. Move the model to its device first.")
    if getattr(state, "packing_format_for_cpu", False):
        raise ValueError(
            "bitsandbytes has repacked this model for CPU inference, which rounds its scales. Load it again, "
            "and call enable_lora() before running it in eval mode."
        )
    stored_as = WeightFormat(state.quant_type, state.shape[0], state.shape[1], state.blocksize, state.nested)
    scales = state.absmax.float().view(torch.int32)
    if state.nested:
        scales = pack_nested_scales(torch.as_tensor(state.offset).to(scales.device), state.state2.absmax, state.absmax)
    source = torch.empty(state.shape, dtype=state.dtype, device="meta")
    adopted = _replacement(layer, source, stored_as, layer.compute_dtype)
    adopted.take_codes(layer.weight.data.reshape(-1).view(torch.uint8), scales)
    return adopted


def _adopt_8bit(layer: Any) -> QuantizedLinear:
    # bitsandbytes moves the scales from the weight to the layer's state in the first forward.
    scales = getattr(layer.weight, "SCB", None)
    scales = getattr(layer.state, "SCB", None) if scales is None else scales
    if scales is None or layer.weight.dtype != torch.int8:
        raise ValueError("A bitsandbytes Linear8bitLt holds no int8 weight. Load it with has_fp16_weights=False.")
    rows, columns = layer.weight.shape
    source = torch.empty(rows, columns, dtype=torch.float32 if layer.bias is None else layer.bias.dtype, device="meta")
    adopted = _replacement(layer, source, WeightFormat("int8", rows, columns, block=columns), None)
    adopted.take_codes(layer.weight.data.reshape(-1), scales.float().view(torch.int32))
    return adopted


def _warn_of_what_stayed_dense(model: nn.Module, config: BnbQuantizationConfig) -> None:
    layers = quantized_layers(model).values()
    if not layers:
        warnings.warn(
            "No layer was quantized: the model has no plain nn.Linear besides its output head, tied weights and "
            "skip_modules. Pass skip_modules=[] to quantize a plain module's last layer too.",
            stacklevel=4,
        )
    floats = {name: parameter for name, parameter in model.named_parameters() if parameter.is_floating_point()}
    total = sum(map(torch.numel, floats.values())) + sum(layer.shape.numel() for layer in layers)
    embeddings = [module for module in model.modules() if isinstance(module, nn.Embedding | nn.EmbeddingBag)]
    heads = _output_heads(model, guess=True) - {None}
    routers = experts.routers_of(model, experts.quantized_stacks(model))
    expected = {parameter for module in (*embeddings, *heads, *routers) for parameter in module.parameters()}
    asked = [*(config.skip_modules or ()), *(config.keep_in_fp32_modules or ()), "modules_to_save", "original_module"]
    matrices = {
        name: parameter.numel()
        for name, parameter in floats.items()
        if parameter.ndim > 1 and parameter not in expected and not is_named(name, asked)
        if "lora_" not in name and not name.endswith("bias")
    }
    if (share := sum(matrices.values()) / max(total, 1)) >= _NOTABLE_SHARE:
        largest = sorted(matrices, key=lambda name: -matrices[name])
        names = ", ".join(largest[:3]) + (f" and {len(largest) - 3} more" if len(largest) > 3 else "")
        warnings.warn(
            f"{share:.0%} of the model's weights were not quantized, because they are experts in an unknown layout, "
            f"convolutions, tied, kept in fp32 by the model, or in layers that aren't plain linear ones: {names}.",
            stacklevel=4,
        )
