"""What "all-linear" stands for: peft's own choice and the experts, less what can't carry an adapter."""

import copy
import inspect
import re
import warnings
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import Any

import torch
from peft import LoraConfig
from peft.tuners.tuners_utils import (
    _check_lora_target_modules_mamba,
    _maybe_include_all_linear_layers,
    check_target_module_exists,
)
from peft.utils.transformers_weight_conversion import convert_peft_config_for_transformers
from torch import Tensor, nn

from ..quantization.experts import dense_stacks
from ..quantization.layers import QuantizedLinear
from .patching import swapped_tensors
from .structure import is_pretrained_model

ALL_LINEAR = "all-linear"
# peft has no such adapter for a stack of experts.
_NOT_FOR_EXPERTS = ("lora_dropout", "use_dora", "lora_bias", "fan_in_fan_out")
_STARTS_FOR_EXPERTS = (True, False, "gaussian")


def add_expert_targets(model: nn.Module, config: Any, pretrained_dir: Any) -> None:
    """peft's "all-linear" has the experts of some families only. This adds the others', unless parameters are named."""
    stacks = dense_stacks(model)
    if not stacks or ALL_LINEAR not in map(str.lower, _asked(config)) or config.target_parameters is not None:
        return
    by_peft = copy.deepcopy(config)
    by_peft.target_modules = ALL_LINEAR
    convert_peft_config_for_transformers(by_peft, model, None)
    left = [path for path in stacks if not _matches(path, by_peft.target_parameters or ())]
    by_peft.target_modules = {path.rpartition(".")[0] for path in left}
    wanted = [path for path in left if check_target_module_exists(by_peft, path.rpartition(".")[0])]
    if wanted and pretrained_dir and (saved := Path(pretrained_dir, "adapter_config.json")).is_file():
        trained = LoraConfig.from_json_file(str(saved)).get("target_parameters") or ()
        wanted = [path for path in wanted if _matches(path, trained)]
    if wanted and (option := _unfit_option(config)):
        warnings.warn(
            f"The experts get no adapter, because peft has none for them with {option}. Leave that option out, or "
            "pass target_parameters=[] to go without.",
            stacklevel=5,
        )
    elif wanted:
        short = {".".join(path.split(".")[-2:]) for path in wanted}
        is_exact = {name for name, _ in model.named_parameters() if _matches(name, short)} == set(wanted)
        config.target_parameters = sorted(short if is_exact else wanted)
        config.runtime_config.added_experts = tuple(wanted)


def require_matches(model: nn.Module, config: Any) -> None:
    """peft drops a parameter's name that matches nothing, and can't say which option to change for the experts."""
    names = [name for name, _ in model.named_parameters()]
    for target in () if config.runtime_config.is_pretrained else config.target_parameters or ():
        if not any(_matches(name, [target]) for name in names):
            known = sorted({".".join(path.split(".")[-2:]) for path in dense_stacks(model)})
            fix = f" Its experts are {known}." if known else " Leave it out."
            raise ValueError(f"target_parameters names {target!r}, but the model has no such parameter.{fix}")
    if (option := _unfit_option(config)) and config.target_modules and (stacks := dense_stacks(model)):
        converted = copy.deepcopy(config)
        convert_peft_config_for_transformers(converted, model, None)
        if any(_matches(path, converted.target_parameters or ()) for path in stacks):
            raise ValueError(
                f"peft has no adapter for stacked experts with {option}. Leave that option out, or target only other "
                "layers, such as q_proj and v_proj."
            )


def _asked(config: Any) -> set[str]:
    return {config.target_modules} if isinstance(config.target_modules, str) else set(config.target_modules or ())


def _matches(path: str, targets: Any) -> bool:
    return any(f".{path}".endswith(f".{target}") for target in targets)


def _unfit_option(config: Any) -> str | None:
    variants = (name for name in ("kasa_config", "velora_config", "alora_invocation_tokens") if hasattr(config, name))
    if option := next((name for name in (*_NOT_FOR_EXPERTS, *variants) if getattr(config, name)), None):
        return option
    start = config.init_lora_weights
    return None if start in _STARTS_FOR_EXPERTS else f"init_lora_weights={start!r}"


def resolve_targets(model: nn.Module, config: Any) -> None:
    """Rewrites `config` to name the modules, unless peft's choice works as it is: saved runs depend on that one."""
    asked = _asked(config)
    others = {name for name in asked if name.lower() != ALL_LINEAR}
    if others == asked:
        return
    config.target_modules = ALL_LINEAR
    by_peft = _maybe_include_all_linear_layers(copy.copy(config), model)
    paths = {path for path in by_peft.target_modules if check_target_module_exists(by_peft, path)}
    unfit = {path for path in paths if _is_refused(model, config, path) or _changes_shape(model.get_submodule(path))}
    if unfit:
        unfit |= {path for path in paths if is_read_by_parent(model, path)}
    elif not others:
        return
    everything = [f".{path}" for path, _ in model.named_modules()]
    if unknown := _unknown_targets(model, others):
        raise ValueError(f"target_modules names {unknown[0]!r}, but the model has no such module.")
    # This adds the stacked experts, which peft counts as linear layers.
    convert_peft_config_for_transformers(config, model, None)
    paths -= unfit
    ambiguous = {_last_name(path) for path in everything if path[1:] not in paths}
    config.target_modules = others | {path if _last_name(path) in ambiguous else _last_name(path) for path in paths}


def _unknown_targets(model: nn.Module, names: set[str]) -> list[str]:
    """Those that name no module, nor the experts that transformers has stacked, such as Mixtral's w2."""
    paths = [f".{path}" for path, _ in model.named_modules()]
    missing = {name for name in names if not any(path.endswith(f".{name}") for path in paths)}
    if not missing or not is_pretrained_model(model):
        return sorted(missing)
    config = LoraConfig(target_modules=list(names))
    convert_peft_config_for_transformers(config, model, None)
    return sorted(missing & {*(config.target_modules or ())})


def is_read_by_parent(model: nn.Module, path: str) -> bool:
    """Whether the module around the layer computes with its weight, which goes past an adapter.

    The source also shows the branches that only a GPU takes, such as Mamba's fused kernels.
    """
    parent, _, name = path.rpartition(".")
    return any(name in _weights_read_in(cls) for cls in type(model.get_submodule(parent)).__mro__)


@cache
def _weights_read_in(cls: type) -> set[str]:
    with suppress(OSError, TypeError):
        return set(re.findall(r"self\.(\w+)\.weight\b(?!\.(?:dtype|device|shape|size))", inspect.getsource(cls)))
    return set()


def _last_name(path: str) -> str:
    return path.rpartition(".")[2]


def _is_refused(model: nn.Module, config: Any, path: str) -> bool:
    try:
        _check_lora_target_modules_mamba(config, model, _last_name(path))
    except ValueError:
        return True
    return False


def _changes_shape(layer: nn.Module) -> bool:
    """Whether a subclass of Linear, such as a router, returns something that an adapter's output can't be added to."""
    if not isinstance(layer, nn.Linear) or type(layer).forward in (nn.Linear.forward, QuantizedLinear.forward):
        return False
    names = [name for name, _ in (*layer.named_parameters(), *layer.named_buffers())]
    # One that can't run on the meta device is left to peft.
    with suppress(Exception), swapped_tensors(layer, names, lambda tensor: torch.empty_like(tensor, device="meta")):
        outputs = type(layer).forward(layer, layer.weight.new_empty(layer.out_features, layer.in_features))
        return not isinstance(outputs, Tensor) or outputs.shape != (layer.out_features, layer.out_features)
    return False
