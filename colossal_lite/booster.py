"""The one object that a training loop talks to."""

import os
import warnings
from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.utils.data import DataLoader

from ._compat import inside_compiled
from .accelerator import get_accelerator, require_usable_gpus
from .checkpoint_io import GeneralCheckpointIO
from .checkpoint_io.training_state import Resumed
from .interface import ModelWrapper, OptimizerWrapper
from .interface.precision import Precision
from .peers import Peers
from .plugins import Plugin
from .plugins.base import Configured
from .plugins.fsdp_qlora import default_quantization
from .plugins.optimizer_swap import optimizer_following, require_trainable_parameters
from .plugins.placement import Placement
from .quantization import BnbQuantizationConfig
from .quantization.convert import adopt_bitsandbytes_layers, require_config, warn_if_quantized_otherwise
from .transforms.compilation import apply_compile
from .transforms.fused_lora import apply_fused_lora
from .transforms.fused_loss import apply_fused_loss
from .transforms.lean_norms import apply_lean_norms
from .transforms.packed_attention import apply_packed_attention
from .transforms.precision import apply_precision
from .transforms.recompute import apply_activation_checkpointing
from .transforms.structure import is_peft_model

__all__ = ["Booster"]

PathLike = str | os.PathLike[str]


class Booster:
    """Prepares a model and its optimizer for training under `plugin`, and saves and loads them.

    Args:
        device: "cuda" or "cpu". By default, the GPU if there is one.
        mixed_precision: "bf16", "fp16" (with loss scaling), "fp32", or "auto": bf16 where the hardware has it, else
            fp16 on a GPU and fp32 on a CPU. Trainable weights are then kept in fp32. None leaves every dtype alone.
        plugin: How the model is spread over the ranks. With none, it trains in this process alone.
        activation_checkpointing: Recompute each block during backward instead of keeping its activations.
        fused_loss: A causal language model that is given `labels` returns its loss and no logits.
        compile: Run each block through torch.compile.
    """

    def __init__(
        self,
        device: str | torch.device | None = None,
        mixed_precision: str | None = None,
        plugin: Plugin | None = None,
        *,
        activation_checkpointing: bool = False,
        fused_loss: bool = False,
        compile: bool = False,
    ) -> None:
        if not isinstance(plugin, Plugin | None):
            raise TypeError(f"plugin must be a Plugin instance, such as TorchDDPPlugin(), got {plugin!r}.")
        self.plugin = plugin
        self._plugin = plugin or Plugin()
        accelerator = get_accelerator().name
        if device is None or torch.device(device).type != "cpu":
            require_usable_gpus()
        if device is not None and torch.device(device).type != accelerator:
            fix = "Leave device out." if accelerator == "cpu" else "To use the CPU, set CUDA_VISIBLE_DEVICES to ''."
            raise ValueError(f"device={device!r}, but this process computes on {accelerator}. {fix}")
        if device is not None and torch.device(device).index not in (None, _current_device_index()):
            raise ValueError(
                f"device={device!r}, but this process computes on {get_accelerator().get_current_device()}. Leave the "
                "index out, and choose the GPU with CUDA_VISIBLE_DEVICES or torch.cuda.set_device()."
            )
        if accelerator not in self._plugin.supported_devices():
            raise ValueError(f"{type(plugin).__name__} runs on {self._plugin.supported_devices()}, not {accelerator}.")
        supported = self._plugin.supported_precisions()
        self._precision = None if mixed_precision is None else Precision(mixed_precision, supported)
        if self._precision is not None and self._plugin.control_precision():
            raise ValueError(f"{type(plugin).__name__} sets the precision itself. Leave out mixed_precision.")
        if mixed_precision not in (None, "auto", *supported):
            raise ValueError(f"{type(plugin).__name__} supports only {supported}.")
        self._transforms = [
            transform
            for transform, wanted in (
                (apply_fused_loss, fused_loss),
                (apply_compile, compile),
                (apply_activation_checkpointing, activation_checkpointing),
            )
            if wanted
        ]
        owns_checkpoints = self._plugin.control_checkpoint_io()
        self.checkpoint_io = self._plugin.get_checkpoint_io() if owns_checkpoints else GeneralCheckpointIO()

    @property
    def precision(self) -> str | None:
        """What `mixed_precision` has come to: "bf16", "fp16", "fp32" or None."""
        return None if self._precision is None else self._precision.name

    def enable_lora(
        self,
        model: nn.Module,
        pretrained_dir: PathLike | None = None,
        lora_config: Any = None,
        bnb_quantization_config: BnbQuantizationConfig | None = None,
        quantize: bool = False,
    ) -> nn.Module:
        """Adds a new adapter, or the one in `pretrained_dir`, and returns the peft model. Call it before `boost`.

        `quantize=True` alone means NF4 with double quantization. A model that is quantized already is taken as it is.
        """
        if _is_boosted(model):
            raise ValueError("enable_lora() got a boosted model. Call it before boost().")
        if is_peft_model(model):
            raise ValueError("enable_lora() got a model that has an adapter already. Pass the base model.")
        if not self._plugin.support_lora():
            raise ValueError(f"{type(self.plugin).__name__} doesn't support LoRA. Use another plugin.")
        if bnb_quantization_config is not None:
            require_config(bnb_quantization_config)
            warn_if_quantized_otherwise(model, bnb_quantization_config)
        elif quantize:
            bnb_quantization_config = default_quantization()
        return self._plugin.enable_lora(model, pretrained_dir, lora_config, bnb_quantization_config)

    def boost(
        self,
        model: nn.Module,
        optimizer: Optimizer | None = None,
        criterion: Callable[..., Any] | None = None,
        dataloader: DataLoader | None = None,
        lr_scheduler: Any = None,
    ) -> Configured:
        """Returns the five, ready for training. The model and the optimizer are changed in place and wrapped."""
        _check_boost_arguments(model, optimizer)
        if self.plugin is None and dist.is_initialized() and dist.get_world_size() > 1:
            warnings.warn("Booster has no plugin, so each rank trains a model of its own. Pass one.", stacklevel=2)
        device = get_accelerator().get_current_device()

        # Each transform wraps what the ones before it made, and the plugin's hooks go around them all.
        adopt_bitsandbytes_layers(model)
        model = self._plugin._before_transforms(model, self._precision.dtype if self._precision else None)
        apply_fused_lora(model)
        apply_packed_attention(model)
        apply_lean_norms(model)
        if self._precision is not None:
            apply_precision(model, self._precision, device)
        for transform in self._transforms:
            transform(model)
        model._is_boosted = True  # type: ignore[assignment]
        if not self._plugin.control_device():
            with optimizer_following(model, optimizer):
                Placement(model, Peers()).place_whole()
        model, optimizer, criterion, dataloader, lr_scheduler = self._plugin.configure(
            model, optimizer, criterion, dataloader, lr_scheduler
        )

        wrapped = model if isinstance(model, ModelWrapper) else ModelWrapper(model)
        wrapped._precision = self._precision
        if optimizer is not None:
            optimizer = optimizer if isinstance(optimizer, OptimizerWrapper) else OptimizerWrapper(optimizer)
            optimizer._model, optimizer._precision = wrapped, self._precision
        if isinstance(criterion, nn.Module):
            criterion.to(device)
        return wrapped, optimizer, criterion, dataloader, lr_scheduler

    def backward(self, loss: Tensor, optimizer: Optimizer) -> None:
        if isinstance(optimizer, OptimizerWrapper):
            optimizer.backward(loss)
        elif self.precision != "fp16":
            loss.backward()
        else:
            raise TypeError("Loss scaling needs the optimizer that boost() returned. Pass the optimizer to boost().")

    def no_sync(
        self, model: nn.Module | None = None, optimizer: OptimizerWrapper | None = None
    ) -> AbstractContextManager[Any]:
        """Inside, gradients add up on each rank without being sent. Run a step's last micro-batch outside."""
        model = model if model is not None else getattr(optimizer, "_model", None)
        if not isinstance(model, ModelWrapper):
            raise TypeError("no_sync() needs the model, or the optimizer, that boost() returned.")
        if not self._plugin.support_no_sync():
            raise ValueError(f"{type(self.plugin).__name__} doesn't support no_sync(). Accumulate without it.")
        return self._plugin.no_sync(model, optimizer)

    # The rest is `checkpoint_io`'s, where each method is described. Every rank calls them.

    def save_model(
        self,
        model: nn.Module,
        checkpoint: PathLike,
        shard: bool = False,
        gather_dtensor: bool = True,
        prefix: str | None = None,
        size_per_shard: float = 1024,
        use_safetensors: bool = False,
        use_async: bool = False,
    ) -> None:
        self.checkpoint_io.save_model(
            model, checkpoint, shard, gather_dtensor, prefix, size_per_shard, use_safetensors, use_async
        )

    def load_model(
        self,
        model: nn.Module,
        checkpoint: PathLike,
        strict: bool = True,
        low_cpu_mem_mode: bool = True,
        num_threads: int = 1,
    ) -> None:
        self.checkpoint_io.load_model(model, checkpoint, strict, low_cpu_mem_mode, num_threads)

    def save_optimizer(
        self,
        optimizer: Optimizer,
        checkpoint: PathLike,
        shard: bool = False,
        gather_dtensor: bool = True,
        prefix: str | None = None,
        size_per_shard: float = 1024,
        use_async: bool = False,
    ) -> None:
        self.checkpoint_io.save_optimizer(
            optimizer, checkpoint, shard, gather_dtensor, prefix, size_per_shard, use_async
        )

    def load_optimizer(
        self, optimizer: Optimizer, checkpoint: PathLike, low_cpu_mem_mode: bool = True, num_threads: int = 1
    ) -> None:
        self.checkpoint_io.load_optimizer(optimizer, checkpoint, low_cpu_mem_mode, num_threads)

    def save_lr_scheduler(self, lr_scheduler: Any, checkpoint: PathLike) -> None:
        self.checkpoint_io.save_lr_scheduler(lr_scheduler, checkpoint)

    def load_lr_scheduler(self, lr_scheduler: Any, checkpoint: PathLike) -> None:
        self.checkpoint_io.load_lr_scheduler(lr_scheduler, checkpoint)

    def save_lora_as_pretrained(self, model: nn.Module, checkpoint: PathLike, use_safetensors: bool = False) -> None:
        self.checkpoint_io.save_lora_as_pretrained(model, checkpoint, use_safetensors)

    def save_merged_as_pretrained(
        self, model: nn.Module, directory: PathLike, *, dtype: torch.dtype | None = None
    ) -> None:
        self.checkpoint_io.save_merged_as_pretrained(model, directory, dtype=dtype)

    def save_checkpoint(
        self,
        root: PathLike,
        step: int,
        model: nn.Module,
        optimizer: Optimizer | None = None,
        lr_scheduler: Any = None,
        dataloader: Any = None,
        *,
        extra: Any = None,
        keep_last: int | None = None,
        use_async: bool = False,
    ) -> None:
        self.checkpoint_io.save_checkpoint(
            root,
            step,
            model,
            optimizer,
            lr_scheduler,
            dataloader,
            extra=extra,
            keep_last=keep_last,
            use_async=use_async,
        )

    def load_checkpoint(
        self,
        root: PathLike,
        model: nn.Module,
        optimizer: Optimizer | None = None,
        lr_scheduler: Any = None,
        dataloader: Any = None,
        *,
        step: int | None = None,
    ) -> Resumed | None:
        return self.checkpoint_io.load_checkpoint(root, model, optimizer, lr_scheduler, dataloader, step=step)

    def wait_for_saves(self) -> None:
        self.checkpoint_io.wait_for_saves()


def _current_device_index() -> int:
    return get_accelerator().get_current_device().index or 0


def _is_boosted(model: nn.Module) -> bool:
    return isinstance(model, ModelWrapper) or "_is_boosted" in vars(model)


def _check_boost_arguments(model: nn.Module, optimizer: Optimizer | None) -> None:
    if not isinstance(model, nn.Module):
        raise TypeError(f"boost() takes the model first, got {type(model).__name__}.")
    if _is_boosted(model) or isinstance(optimizer, OptimizerWrapper):
        raise ValueError("This model or optimizer is boosted already. Call boost() once, with both.")
    if inside_compiled(model) is not None:
        raise ValueError("boost() got a compiled model. Pass the plain one to Booster(compile=True).")
    if optimizer is not None:
        if not isinstance(optimizer, Optimizer):
            raise TypeError(f"boost() takes the optimizer second, got {type(optimizer).__name__}.")
        require_trainable_parameters(model, optimizer)
