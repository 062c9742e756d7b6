"""peft's adapters on stacked experts, as two thin products. peft itself adds a dense update to the stack."""

import functools
import sys
from dataclasses import replace
from typing import Any

from torch import Tensor, nn

from . import experts
from .stacks import LowRank, Stack


def adapts_experts(module: Any) -> bool:
    lora = sys.modules.get("peft.tuners.lora")
    if lora is None or not isinstance(module, lora.ParamWrapper):
        return False
    return experts.holds_experts(module.get_base_layer()) and module.get_param().ndim == 3


def use_thin_products(model: nn.Module, tuned_for: str | None = None) -> None:
    for wrapper in filter(adapts_experts, model.modules()):
        if "has_thin_products" not in vars(wrapper):
            forward = functools.partial(_call_thin, wrapper, tuned_for, wrapper.forward)
            vars(wrapper).update(forward=forward, has_thin_products=True)


def fit_to_quantized_stacks(model: nn.Module) -> None:
    """peft's own forward can't run on those. Also for the adapters that are added later."""
    if experts.quantized_stacks(model):
        use_thin_products(model)
        show_stacks_to_peft()


@functools.cache
def show_stacks_to_peft() -> None:
    """Or else `PeftModel.from_pretrained` would drop their adapters without a word. Other models are unaffected."""
    from peft import LoraModel

    inject_adapter = LoraModel.inject_adapter

    @functools.wraps(inject_adapter)
    def inject(tuner: Any, model: nn.Module, *args: Any, **kwargs: Any) -> None:
        with experts.as_parameters(model):
            inject_adapter(tuner, model, *args, **kwargs)
        fit_to_quantized_stacks(model)

    LoraModel.inject_adapter = inject


def _call_thin(wrapper: Any, tuned_for: Any, peft_forward: Any, x: Tensor, /, *args: Any, **kwargs: Any) -> Any:
    holder, weight = wrapper.get_base_layer(), wrapper.get_param()
    if wrapper.merged or weight.requires_grad or "adapter_names" in kwargs:
        return peft_forward(x, *args, **kwargs)
    stack = weight if isinstance(weight, Stack) else Stack(weight, x.dtype, tuned_for=tuned_for)
    active = [] if wrapper.disable_adapters else [name for name in wrapper.active_adapters if name in wrapper.lora_A]
    stack = replace(stack, adapters=tuple(_low_rank(wrapper, name) for name in active))
    changed = experts.standing_in(holder, wrapper.parameter_name, stack)
    before = {name: value for name, value in vars(holder).items() if name in changed}
    vars(holder).update(changed)
    try:
        return wrapper.base_layer(x, *args, **kwargs)
    finally:
        del vars(holder)[wrapper.parameter_name]
        vars(holder).update(before)


def _low_rank(wrapper: Any, adapter: str) -> LowRank:
    """In peft's files the expert's index runs slowest in A, and fastest in B."""
    down = wrapper.lora_A[adapter].weight.unflatten(0, (wrapper.num_experts, -1))
    up = wrapper.lora_B[adapter].weight.unflatten(1, (-1, wrapper.num_experts)).permute(2, 0, 1)
    # peft goes by this flag alone, also where the model uses the matrices the other way round, as Llama 4 does.
    is_transposed = getattr(wrapper.get_base_layer(), "is_transposed", False)
    return LowRank(*((down.mT, up.mT) if is_transposed else (up, down)), wrapper.scaling[adapter])
