"""What the pipeline's tests share."""

import peft
import torch

from tests.experts.common import round_like
from tests.models import boosted, lora, nf4, randomize_adapter
from tests.steps.common import decoder

# Ranks and stages.
LAYOUTS = [(2, 2), (3, 3), (4, 2)]


def deep(**options):
    return decoder(**{"num_hidden_layers": 5} | options)


def staged(model, stages=None, **options):
    return boosted("pipeline", model, plugin_options={"stages": stages}, **options)


def with_twin(kind, stages=None, build=deep, **options):
    """Booster, model and optimizer, and the same model in plain PyTorch and peft."""
    if kind == "full":
        return *staged(build(), stages, **options), build()
    options |= {"lora_config": lora(), "quantization": nf4() if kind == "qlora" else None}
    booster, model, optimizer = staged(build(), stages, **options)
    round_like(model, base := build())
    return booster, model, optimizer, randomize_adapter(peft.get_peft_model(base, lora()))


def clipped_step(booster, model, optimizer, items, loss_fn=None, **options):
    loss = booster.forward_backward(model, items, optimizer, loss_fn, **options)
    norm = optimizer.clip_grad_by_norm(0.5)
    optimizer.step()
    optimizer.zero_grad()
    return torch.stack([loss, norm]).cpu()
