"""Mixtures of experts, and their quantized weights as bitsandbytes alone rounds them."""

import weakref
from contextlib import contextmanager

import bitsandbytes.functional as bnb
import peft
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from colossal_lite.quantization.convert import quantized_layers
from tests.models import lora, tiny, weights


def rounded(weight, kind="nf4", nested=True):
    if kind == "int8":
        codes, scales, _ = bnb.int8_vectorwise_quant(weight.flatten(0, -2).half())
        return (codes * scales[:, None] / 127).reshape(weight.shape)
    blocks = weight.reshape(-1, 64) if weight.numel() % 64 == 0 else weight.flatten()
    codes = bnb.quantize_4bit(blocks.contiguous(), quant_type=kind, compress_statistics=nested)
    return bnb.dequantize_4bit(*codes).reshape(weight.shape)


@torch.no_grad()
def round_like(ours, base):
    """Rounds those weights of the plain `base` that are quantized in `ours`. Returns their names."""
    inner = ours.get_base_model() if hasattr(ours, "get_base_model") else ours
    layers = {
        layer.dense_name(path).replace(".base_layer", ""): layer for path, layer in quantized_layers(inner).items()
    }
    for name, layer in layers.items():
        weight = base.get_parameter(name).T if layer.replaces_transposed else base.get_parameter(name)
        weight.copy_(rounded(weight, layer.format.kind, layer.format.nested))
    return list(layers)


# For each family: the settings of the count of experts, and of their width.
_SETTINGS = {
    "qwen3_moe": ("num_experts", "moe_intermediate_size"),
    "qwen2_moe": ("num_experts", "moe_intermediate_size"),
    "mixtral": ("num_local_experts", "intermediate_size"),
    "gpt_oss": ("num_local_experts", "intermediate_size"),
    "llama4_text": ("num_local_experts", "intermediate_size"),
}
STACKS = ["experts.gate_up_proj", "experts.down_proj"]


def mixture(family="qwen3_moe", experts=4, width=24, **options):
    """The hidden size is 64. No bias is 0."""
    settings = dict(zip(_SETTINGS[family], (experts, width), strict=True))
    settings |= {"num_experts_per_tok": 2, "head_dim": 16, "initializer_range": 0.1}
    settings |= {"shared_expert_intermediate_size": 32} if family == "qwen2_moe" else {}
    settings |= {"intermediate_size_mlp": 32} if family == "llama4_text" else {}
    model = tiny(family, **settings | options)
    for name, weight in model.named_parameters():
        if name.endswith("bias"):
            torch.nn.init.normal_(weight, std=0.1)
    return model.eval()


def config(**options):
    return lora("llama", **options)


def stock_twin(ours, base):
    """Stock peft with our adapter, on `base` rounded as ours is, and with transformers' loop over the experts."""
    round_like(ours, base)
    base.config._experts_implementation = "eager"
    stock = peft.get_peft_model(base, peft.LoraConfig.from_peft_type(**ours.peft_config["default"].to_dict()))
    assert not stock.load_state_dict(weights(ours), strict=False).unexpected_keys
    return stock


def of_experts(tensors):
    return {name: tensor for name, tensor in tensors.items() if ".experts." in name}


class DenseWeights(TorchDispatchMode):
    """Watches all that bitsandbytes decodes, or that has a whole stack's size."""

    def __init__(self, stack_sizes=()):
        super().__init__()
        self.stack_sizes, self.decoded, self.most_alive, self.whole_stacks = stack_sizes, [], 0, 0

    @property
    def alive(self):
        return sum(size for reference, size in self.decoded if reference() is not None)

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        outputs = func(*args, **kwargs or {})
        if "dequantize_4bit" in func.name():
            self.decoded.append((weakref.ref(outputs.untyped_storage()), outputs.numel()))
            self.most_alive = max(self.most_alive, self.alive)
        if type(outputs) is torch.Tensor and outputs.is_floating_point() and not func.is_view:
            self.whole_stacks += outputs.ndim == 3 and outputs.numel() in self.stack_sizes
        return outputs


@contextmanager
def fresh_memory_is_nan():
    torch.use_deterministic_algorithms(True)
    try:
        assert torch.empty(3).isnan().all()
        yield
    finally:
        torch.use_deterministic_algorithms(False)
