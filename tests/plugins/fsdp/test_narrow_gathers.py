"""Full fine-tuning gathers its matrices in 16 bits, and gets the numbers that it gets in fp32."""

from unittest import mock

import torch
import transformers
from transformers.models.llama.modeling_llama import LlamaMLP

from colossal_lite.comm import rings
from colossal_lite.plugins.fsdp import plugin
from colossal_lite.plugins.fsdp.narrow_gathers import layers_that_autocast_rounds
from tests.models import (
    DECODER,
    PROMPT,
    assert_identical,
    boosted,
    global_batch,
    gradients,
    loss_of,
    own_part,
    tiny,
    train,
    weights,
)
from tests.ranks import run_ranks


def with_and_without(scenario, **options):
    """Its results, which are the same, and the bytes that each way gathers."""
    results, sizes = [], []
    for choose in (layers_that_autocast_rounds, lambda _: set()):
        gather = mock.Mock(wraps=rings.all_gather)
        with (
            mock.patch.object(plugin, "layers_that_autocast_rounds", choose),
            mock.patch.object(rings, "all_gather", gather),
        ):
            results.append(scenario(*boosted("fsdp", tiny("qwen2"), **options)))
        sizes.append(sum(call.kwargs["input_tensor"].nbytes for call in gather.call_args_list))
    assert_identical(*results)
    assert {values.dtype for values in results[0].values()} == {torch.float32}
    return sizes


def accumulating(booster, model, optimizer):
    train(model, optimizer, "llama", range(2))
    with booster.no_sync(model):
        booster.backward(loss_of(model, own_part(global_batch("llama", 2))), optimizer)
    booster.backward(loss_of(model, own_part(global_batch("llama", 3))), optimizer)
    return gradients(model)


def skipping_a_layer(booster, model, optimizer):
    mlp = model.model.layers[0].mlp
    if torch.distributed.get_rank():
        mlp.forward = lambda x: x * 0
    return weights(train(model, optimizer, "llama"))


def changing_precision(booster, model, optimizer):
    for step, name in enumerate(("bf16", "fp32", "bf16")):
        booster._precision._choose(name)
        train(model, optimizer, "llama", [step])
    return weights(model)


def evaluating_and_generating(booster, model, optimizer):
    """In the first loop, one rank only helps the other."""
    for _ in range(2):
        with torch.inference_mode():
            for ids in booster.plugin.prepare_dataloader(PROMPT[:1], 1, evaluation=True):
                model(ids)
        booster.generate(model, PROMPT.tolist(), max_new_tokens=2)
        train(model, optimizer, "llama", [0])
    return weights(model)


def every_scenario():
    for scenario in (skipping_a_layer, changing_precision, evaluating_and_generating):
        with_and_without(scenario, mixed_precision="bf16")
    with_and_without(accumulating, mixed_precision="fp16", activation_checkpointing=True, fused_loss=True)
    with_and_without(accumulating, mixed_precision="bf16", plugin_options={"cpu_offload": True})
    return with_and_without(accumulating, mixed_precision="bf16")


def test_the_results_are_the_same_bit_for_bit_with_half_the_blocks_bytes():
    narrow, wide = run_ranks(2, every_scenario)[0]
    matrices = sum(p.numel() for p in tiny("qwen2").model.layers.parameters() if p.ndim == 2)
    # Four micro-batches gather each block twice, and a rank sends half of it, at two bytes less a weight.
    assert wide - narrow == 4 * 2 * (matrices // 2) * 2


class Reading(LlamaMLP):
    def forward(self, x):
        with torch.autocast(x.device.type, enabled=False):
            exact = self.up_proj(x.float())
        return self.down_proj(self.gate_proj(x) * exact) * (self.gate_proj.weight.norm() if self.training else 1)


class WithReading(transformers.LlamaForCausalLM):
    def __init__(self, config):
        super().__init__(config)
        self.model.layers[0].mlp = Reading(config)


def names_of_rounded(model):
    return {name for name, module in model.named_modules() if module in layers_that_autocast_rounds(model)}


def test_a_matrix_that_is_read_in_another_way_is_left_in_fp32():
    usual = names_of_rounded(tiny())
    assert len(usual) == 2 * 7 + 1
    left = usual - names_of_rounded(WithReading(transformers.LlamaConfig(**DECODER)))
    assert left == {"model.layers.0.mlp.gate_proj", "model.layers.0.mlp.up_proj"}

    swapped, hooked = tiny(), tiny()
    swapped.model.layers[0].mlp = Reading(swapped.config)
    hooked.model.layers[0].register_forward_hook(lambda *_: None)
    assert not names_of_rounded(swapped) and not names_of_rounded(hooked)
