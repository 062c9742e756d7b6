"""Tiny random models, their batches, and a training loop that the tests share."""

from collections import Counter

import pytest
import torch
import torch.distributed as dist
import transformers
from peft import LoraConfig
from torch import nn

from colossal_lite import Booster
from colossal_lite.accelerator import get_accelerator
from colossal_lite.distributed import shards
from colossal_lite.distributed.stages import Absent, stage_peers
from colossal_lite.plugins import FSDPQLoRAPlugin, PipelinePlugin, TorchDDPPlugin, TorchFSDPPlugin
from colossal_lite.quantization import BnbQuantizationConfig
from tests.ranks import relative_error, run_ranks

VOCABULARY = 97
PLUGINS = {"ddp": TorchDDPPlugin, "fsdp": TorchFSDPPlugin, "fsdp-qlora": FSDPQLoRAPlugin}
TASKS = {"llama": "CAUSAL_LM", "qwen2": "CAUSAL_LM", "gpt2": "CAUSAL_LM", "t5": "SEQ_2_SEQ_LM", "bert": "SEQ_CLS"}
DECODER = {
    "vocab_size": VOCABULARY,
    "hidden_size": 64,
    "intermediate_size": 128,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "bos_token_id": 1,
    "eos_token_id": 2,
    "pad_token_id": 0,
}


def tiny(family="llama", seed=0, **options):
    torch.manual_seed(seed)
    if family == "gpt2":
        dropouts = dict.fromkeys(("resid_pdrop", "embd_pdrop", "attn_pdrop"), 0.0)
        config = transformers.GPT2Config(
            vocab_size=VOCABULARY,
            n_embd=64,
            n_layer=2,
            n_head=4,
            n_positions=64,
            bos_token_id=1,
            eos_token_id=2,
            **dropouts,
        )
        return transformers.GPT2LMHeadModel(config)
    if family == "t5":
        config = transformers.T5Config(
            vocab_size=VOCABULARY,
            d_model=64,
            d_kv=16,
            d_ff=128,
            num_layers=1,
            num_heads=4,
            dropout_rate=0.0,
            decoder_start_token_id=0,
        )
        return transformers.T5ForConditionalGeneration(config)
    if family == "bert":
        config = transformers.BertConfig(
            **DECODER, hidden_dropout_prob=0.0, attention_probs_dropout_prob=0.0, num_labels=3
        )
        return transformers.BertForSequenceClassification(config)
    return transformers.AutoModelForCausalLM.from_config(transformers.AutoConfig.for_model(family, **DECODER | options))


class Net(nn.Module):
    """No Hugging Face in it: odd sizes, a one-row weight, and a scalar."""

    def __init__(self, seed=0, dropout=0.0):
        super().__init__()
        torch.manual_seed(seed)
        self.layers = nn.Sequential(
            nn.Linear(7, 11), nn.ReLU(inplace=True), nn.Dropout(dropout), nn.Linear(11, 5), nn.LayerNorm(5)
        )
        self.temperature = nn.Parameter(torch.tensor(1.5))
        self.head = nn.Linear(5, 1)

    def forward(self, x, y):
        return (self.head(self.layers(x) * self.temperature) - y).square().mean()


def build(family, seed=0):
    return Net(seed) if family == "net" else tiny(family, seed)


def lora(family="llama", **options):
    return LoraConfig(
        **{"r": 3, "lora_alpha": 6, "target_modules": "all-linear", "task_type": TASKS.get(family), **options}
    )


def nf4(**options):
    return BnbQuantizationConfig(
        **{"load_in_4bit": True, "bnb_4bit_quant_type": "nf4", "bnb_4bit_use_double_quant": True, **options}
    )


def randomize_adapter(model):
    """A new adapter changes nothing, which would let many faults pass."""
    generator = torch.Generator().manual_seed(5)
    for name, parameter in sorted(model.named_parameters()):
        if "lora_A" in name or "lora_B" in name:
            parameter.data = torch.randn(parameter.shape, generator=generator) * 0.05
    return model


def global_batch(family, step, size=6):
    generator = torch.Generator().manual_seed(100 + step)
    if family == "net":
        return {"x": torch.randn(size, 3, 7, generator=generator), "y": torch.randn(size, 3, 1, generator=generator)}
    ids = torch.randint(3, VOCABULARY, (size, 9), generator=generator)
    return {"input_ids": ids, "labels": ids[:, 0] % 3 if family == "bert" else ids.clone()}


def own_part(batch):
    if not dist.is_initialized():
        return batch
    return {name: values[dist.get_rank() :: dist.get_world_size()].contiguous() for name, values in batch.items()}


def device():
    return get_accelerator().get_current_device()


def loss_of(model, batch):
    outputs = model(**{name: values.to(device()) for name, values in batch.items()})
    return getattr(outputs, "loss", outputs)


def trainable(model):
    return [parameter for parameter in model.parameters() if parameter.requires_grad]


def sgd(model):
    """Unlike Adam, it shows a gradient that is off by a factor."""
    return torch.optim.SGD(trainable(model), lr=0.05, momentum=0.9)


def adamw(model):
    return torch.optim.AdamW(trainable(model), lr=1e-2, eps=1e-5)


def train(model, optimizer, family, steps=range(3), scheduler=None):
    """On ranks each takes its part of the batch; in the test's own process it is the plain reference."""
    for step in steps:
        loss = loss_of(model, own_part(global_batch(family, step)))
        optimizer.backward(loss) if hasattr(optimizer, "backward") else loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        if scheduler is not None:
            scheduler.step()
    return model


def boosted(plugin, model, make_optimizer=sgd, lora_config=None, quantization=None, plugin_options=None, **options):
    """Under fsdp-qlora the model always gets an adapter."""
    booster = Booster(
        plugin=plugin and (PLUGINS | {"pipeline": PipelinePlugin})[plugin](**plugin_options or {}), **options
    )
    if lora_config is not None or quantization is not None or plugin == "fsdp-qlora":
        model = randomize_adapter(booster.enable_lora(model, None, lora_config or lora(None), quantization))
    model, optimizer, *_ = booster.boost(model, make_optimizer(model))
    return booster, model, optimizer


def weights(model, only_trainable=True):
    return _whole(model, lambda parameter: parameter if parameter.requires_grad or not only_trainable else None)


def gradients(model):
    return _whole(model, lambda parameter: parameter.grad)


def _whole(model, pick):
    """From all shards and stages."""
    picked = {name: pick(parameter) for name, parameter in model.named_parameters()}
    own = {name: shards.whole(v).cpu().clone() for name, v in picked.items() if not isinstance(v, Absent | None)}
    if (peers := stage_peers(model.parameters())).size == 1:
        return own
    found = {name: value for stage in peers.gather(own) for name, value in stage.items()}
    return {name: own.get(name, found[name]) for name in picked if name in found}


def fill_with_junk(model, only_trainable=False):
    for parameter in trainable(model) if only_trainable else model.parameters():
        shards.local(parameter).fill_(3)


def assert_close(actual, expected, bound, start=None):
    """With `start`, compares how far the weights have moved, which is far stricter than comparing them."""
    assert list(actual) == list(expected)
    flat = [
        torch.cat([(v - (start[n] if start else 0)).flatten().double() for n, v in d.items()])
        for d in (actual, expected)
    ]
    assert flat[1].norm() > 0
    assert relative_error(*flat) < bound


def assert_identical(actual, expected):
    assert list(actual) == list(expected)
    assert all(torch.equal(actual[name], expected[name]) for name in expected)


def make_model():
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(4, 6), nn.Tanh(), nn.Linear(6, 2))
    model.note = "mine"
    return model, torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9)


every_plugin = pytest.mark.parametrize("plugin", PLUGINS)


dense_plugins = pytest.mark.parametrize("plugin", ["ddp", "fsdp"])


def one_process(plugin, function, *args):
    """The same code on a single rank, which the parity tests tie to plain PyTorch."""
    return run_ranks(1, function, plugin, *args)[0]


class Branching(nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.branches = nn.ModuleList(nn.Linear(7, 7) for _ in range(3))

    def forward(self, x, branch):
        return self.branches[branch](x).square().mean()


def one_unit(**_):
    return False


def masked_batch():
    batch = global_batch("llama", 0)
    batch["labels"][:, :3] = batch["labels"][2] = -100
    return batch


PROMPT = global_batch("llama", 50)["input_ids"]


@torch.no_grad()
def logits_of(model):
    return model.eval()(input_ids=PROMPT).logits


def backward_nodes(tensor):
    """How often each function is in the graph behind `tensor`."""
    seen, pending = set(), [tensor.grad_fn]
    while pending:
        if (node := pending.pop()) is not None and node not in seen:
            seen.add(node)
            pending += [following for following, _ in node.next_functions]
    return Counter(node.name() for node in seen)


def saved_tensors(function):
    """What `function()` keeps for backward."""
    saved = []
    with torch.autograd.graph.saved_tensors_hooks(lambda tensor: saved.append(tensor) or tensor, lambda tensor: tensor):
        function()
    return saved
