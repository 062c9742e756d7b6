"""Adam with 8-bit or 32-bit moments, on plain and on sharded parameters."""

from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor
from torch.optim import Optimizer
from torch.optim.optimizer import ParamsT

from ..distributed.shards import local
from ..distributed.stages import homes
from ..interface.gradients import global_norm
from . import loading, moments
from .clipping import record_norm, scale_to_percentile


class Adam(Optimizer):
    """Adam on bitsandbytes' kernels. As there, weight decay is decoupled from the gradient, as in AdamW.

    With `optim_bits=8`, parameters of at least `min_8bit_size` elements keep each moment in one byte an element.
    `percentile_clipping` below 100 scales the gradients down to that percentile of the last 100 global norms.
    A parameter group can set any of the three for itself.
    """

    def __init__(
        self,
        params: ParamsT,
        lr: float = 1e-3,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 0.0,
        optim_bits: int = 32,
        min_8bit_size: int = 4096,
        percentile_clipping: float = 100,
        *,
        amsgrad: bool = False,
        block_wise: bool = True,
    ) -> None:
        defaults = {
            "lr": lr,
            "betas": betas,
            "eps": eps,
            "weight_decay": weight_decay,
            "optim_bits": optim_bits,
            "min_8bit_size": min_8bit_size,
            "percentile_clipping": percentile_clipping,
        }
        self._check_options(defaults | {"amsgrad": amsgrad, "block_wise": block_wise})
        super().__init__(params, defaults)
        # Kept in a group, where state_dict() finds it. A checkpoint from before the first step has it too.
        self.param_groups[0]["gradient_norms"] = None

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        self._check_options(self.defaults | param_group)
        super().add_param_group(param_group)

    @torch.no_grad()
    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        loss = None
        if closure is not None:
            with torch.enable_grad():
                loss = closure()
        # A stage of a pipeline takes part in the norm even if it has no gradient.
        parameters = [p for group in self.param_groups for p in group["params"] if p.grad is not None or p in homes]
        if not parameters:
            return loss
        if any(parameter.grad is not None and parameter.grad.is_sparse for parameter in parameters):
            raise ValueError(f"{type(self).__name__} takes dense gradients. Build the embedding with sparse=False.")
        if any(group["percentile_clipping"] < 100 for group in self.param_groups):
            first = self.param_groups[0]
            first["gradient_norms"] = record_norm(first.get("gradient_norms"), global_norm(parameters, 2.0))

        for group in self.param_groups:
            scales: dict[torch.device, Tensor] = {}
            if group["percentile_clipping"] < 100:
                scale = scale_to_percentile(self.param_groups[0]["gradient_norms"], group["percentile_clipping"])
                # Once for all offloaded shards, as each copy to the host waits for the device.
                scales = {device: scale.to(device) for device in {local(p).device for p in group["params"]}}
            for parameter in group["params"]:
                if parameter.grad is None:
                    continue
                if not self.state[parameter]:
                    self.state[parameter] = moments.new_state(parameter, group)
                gradient = local(parameter.grad) if isinstance(parameter, DTensor) else parameter.grad
                if scales:
                    # The kernels take a scale too, but as a Python number, for which the host would have to wait.
                    gradient = gradient * scales[gradient.device]
                self._update(parameter, gradient, group)
        self._after_step()
        return loss

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Takes state from any number of ranks, or from bitsandbytes. With sharded parameters, all ranks call it."""
        loading.load_state_dict(self, state_dict, self._restore)

    def _update(self, parameter: Tensor, gradient: Tensor, group: dict[str, Any]) -> None:
        moments.take_step(parameter, gradient, self.state[parameter], group)

    def _after_step(self) -> None:
        pass

    def _restore(self, group_index: int, index: int, saved: moments.State, _: Mapping[str, Any], /) -> moments.State:
        group = self.param_groups[group_index]
        return loading.restored_state(group["params"][index], saved, group)

    def _check_options(self, options: Mapping[str, Any]) -> None:
        if options.get("amsgrad"):
            raise ValueError("amsgrad=True is not supported: the kernels keep two moments. Use torch.optim.AdamW.")
        if not options.get("block_wise", True):
            raise ValueError("block_wise=False is not supported: the kernels are all block-wise. Remove it.")
        if options.get("maximize"):
            raise ValueError("maximize=True is not supported. Negate the loss.")
        for name in ("lr", "eps", "weight_decay", "min_8bit_size"):
            if not options[name] >= 0:
                raise ValueError(f"{name} must be at least 0, not {options[name]!r}.")
        if len(options["betas"]) != 2 or not all(0 <= beta < 1 for beta in options["betas"]):
            raise ValueError(f"betas must be two numbers from 0 to below 1, not {options['betas']!r}.")
        if options["optim_bits"] not in (8, 32):
            raise ValueError(f"optim_bits must be 8 or 32, not {options['optim_bits']!r}.")
        if not 0 < options["percentile_clipping"] <= 100:
            raise ValueError(
                f"percentile_clipping must be above 0 and at most 100 (off), not {options['percentile_clipping']!r}."
            )


class _AdamOfFixedBits(Adam):
    _bits: int

    def __init__(
        self,
        params: ParamsT,
        lr: float = 1e-3,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 0.0,
        **options: Any,
    ) -> None:
        if options.setdefault("optim_bits", self._bits) != self._bits:
            raise ValueError(f"This optimizer keeps {self._bits}-bit state. To choose, use Adam(optim_bits=...).")
        super().__init__(params, lr, betas, eps, weight_decay, **options)


class Adam32bit(_AdamOfFixedBits):
    """`Adam` with `optim_bits=32`: fp32 moments, also beside bf16 or fp16 parameters."""

    _bits = 32


class Adam8bit(_AdamOfFixedBits):
    """`Adam` with `optim_bits=8`. Its other options are passed by keyword."""

    _bits = 8


class AdamW8bit(Adam8bit):
    """`Adam8bit` with AdamW's default weight decay."""

    def __init__(
        self,
        params: ParamsT,
        lr: float = 1e-3,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 1e-2,
        **options: Any,
    ) -> None:
        super().__init__(params, lr, betas, eps, weight_decay, **options)
