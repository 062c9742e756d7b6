"""Checks that train the tiny model."""

import functools
import shutil
import tempfile
from typing import Any

import torch
import torch.distributed as dist

from .. import Booster
from ..accelerator import get_accelerator, native_dtypes
from ..distributed.mesh import host_group
from ..distributed.peers import Peers
from ..optim import AdamW8bit
from ..plugins import FSDPQLoRAPlugin, PipelinePlugin, TorchDDPPlugin, TorchFSDPPlugin
from ..quantization import FP8Config, quantize_model
from ..quantization.config import default_quantization
from ..quantization.convert import quantized_layers
from .outcomes import Mismatch, Skipped, relative_error, within
from .tiny import STEPS, Run, Trained, WholeStepRun, flat_weights, llama, train_plainly, with_lora

_PLAIN = "one plain process"
# Relative errors. A sound machine stays under half of each; a sum in place of a mean is off by 1 or more.
_FP32, _16_BITS, _FP8, _8_BIT_MOMENTS = 1e-3, 0.05, 0.08, 0.05
# With the usual eps, Adam's first steps turn the rounding of a near-zero gradient into a whole step.
_ADAM: dict[str, Any] = {"lr": 1e-3, "eps": 1e-5}


@functools.cache
def _plainly() -> Trained:
    return train_plainly(llama())


def _error(plugin: Any, **options: Any) -> float:
    return Run(Booster(plugin=plugin, **options), llama()).train().error_against(_plainly())


def ddp() -> str:
    return within(_PLAIN, {"fp32": (_error(TorchDDPPlugin()), _FP32)})


def fsdp() -> str:
    layouts: dict[str, dict[str, Any]] = {"sharded": {}, "offloaded": {"cpu_offload": True}}
    if (ranks := dist.get_world_size()) % 2 == 0:
        layouts["hybrid"] = {"shard_size": ranks // 2}
    return within(_PLAIN, {name: (_error(TorchFSDPPlugin(**options)), _FP32) for name, options in layouts.items()})


def fsdp_qlora() -> str:
    dense = llama()
    for name, layer in quantized_layers(quantize_model(llama(), default_quantization())).items():
        dense.get_submodule(name).weight.data = layer.dequantize().cpu()
    booster = Booster(plugin=FSDPQLoRAPlugin())
    error = Run(booster, with_lora(llama(), booster)).train().error_against(train_plainly(with_lora(dense)))
    return within("peft on the dequantized base", {"fp32": (error, _FP32)})


def pipeline() -> str:
    layers = dist.get_world_size() + 1
    trained = WholeStepRun(Booster(plugin=PipelinePlugin()), llama(layers=layers)).train(packed=True)
    return within(_PLAIN, {"fp32": (trained.error_against(train_plainly(llama(layers=layers), packed=True)), _FP32)})


def precision() -> str:
    name = Booster(mixed_precision="auto").precision or ""
    error = _error(TorchFSDPPlugin(), mixed_precision="auto")
    why = {"bf16": "", "fp16": " with loss scaling, as the GPU has no bf16", "fp32": ", as the CPU has no bf16"}[name]
    return f"auto picks {name}{why}. " + within("fp32", {name: (error, _FP32 if name == "fp32" else _16_BITS)})


def fused_paths() -> str:
    """Packed rows, the fused LoRA layer and loss, and recomputation; in 16 bits also the norms and tiled attention."""
    expected, errors = train_plainly(with_lora(llama()), packed=True), {}
    for dtype in dict.fromkeys([torch.float32, native_dtypes()[0]]):
        name, bound = ("fp32", _FP32) if dtype == torch.float32 else ("auto", _16_BITS)
        booster = Booster(None, name, TorchFSDPPlugin(), activation_checkpointing=True, fused_loss=True)
        model = llama()
        for parameter in model.parameters():
            parameter.data = parameter.data.to(dtype)
        trained = Run(booster, with_lora(model, booster)).train(packed=True)
        errors[booster.precision or name] = (trained.error_against(expected), bound)
    return within("peft on one sample at a time", errors)


def long_rows() -> str:
    """Each row over all the ranks, in tiles, with the blocks' inputs in host memory."""
    expected, errors = train_plainly(llama(), packed=True), {}
    lean: dict[str, Any] = {"activation_checkpointing": True, "activation_offload": True, "tile_tokens": 16}
    for name, bound in [("fp32", _FP32), *[("auto", _16_BITS)] * (native_dtypes()[0] != torch.float32)]:
        booster = Booster(None, name, TorchFSDPPlugin(context_size=dist.get_world_size()), **lean)
        trained = WholeStepRun(booster, llama()).train(packed=True)
        errors[booster.precision or name] = (trained.error_against(expected), bound)
    return within(_PLAIN, errors)


def fp8_communication() -> str:
    if dist.get_world_size() == 1:
        raise Skipped("One rank sends nothing")
    errors = {
        "DDP": (_error(TorchDDPPlugin(fp8_communication=True)), _FP8),
        "FSDP's gradients": (_error(TorchFSDPPlugin(fp8_communication=FP8Config(parameters=False))), _FP8),
        "and its weights": (_error(TorchFSDPPlugin(fp8_communication=True)), 2 * _FP8),
    }
    return within(_PLAIN, errors)


def adam_8bit() -> str:
    expected = train_plainly(llama(), functools.partial(torch.optim.AdamW, **_ADAM))
    errors = {}
    for name, plugin in (("whole", TorchDDPPlugin()), ("sharded", TorchFSDPPlugin())):
        trained = Run(Booster(plugin=plugin), llama(), functools.partial(AdamW8bit, **_ADAM)).train()
        errors[name] = (trained.error_against(expected), _8_BIT_MOMENTS)
    return within("torch's AdamW", errors)


def save_and_resume() -> str:
    """Each host by itself, as the hosts' temporary folders aren't shared."""
    peers = Peers(group := host_group())
    folder = peers.gather(tempfile.mkdtemp(prefix="colossal-lite-doctor-") if peers.rank == 0 else None)[0]

    def new_run() -> Run:
        booster = Booster(plugin=FSDPQLoRAPlugin(group))
        return Run(booster, with_lora(llama(), booster), functools.partial(torch.optim.AdamW, **_ADAM))

    try:
        unbroken, resumed = new_run(), new_run()
        unbroken.train(STEPS[:1])
        saved = flat_weights(unbroken.model)
        unbroken.booster.save_checkpoint(folder, 1, unbroken.model, unbroken.optimizer, use_async=True)
        expected = unbroken.train(STEPS[1:])
        resumed.booster.load_checkpoint(folder, resumed.model, resumed.optimizer)
        loaded, actual = flat_weights(resumed.model), resumed.train(STEPS[1:])
    finally:
        if peers.rank == 0:
            shutil.rmtree(folder)
    if not torch.equal(loaded, saved):
        raise Mismatch(f"The loaded weights are {relative_error(loaded, saved):.2g} from the saved ones")
    # A GPU's kernels aren't all deterministic.
    bound = 1e-9 if get_accelerator().name == "cpu" else _FP32
    return within("the unbroken run", {"two more steps": (actual.error_against(expected), bound)})
