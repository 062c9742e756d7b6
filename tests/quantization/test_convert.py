"""Which layers are quantized, and those that are already."""

import pytest
import torch
import transformers

from colossal_lite import Booster
from colossal_lite.plugins import FSDPQLoRAPlugin
from colossal_lite.quantization import BnbQuantizationConfig, Linear4bit, Linear8bit, quantize_model
from tests.models import (
    PROMPT,
    boosted,
    logits_of,
    lora,
    nf4,
    tiny,
    train,
)
from tests.ranks import relative_error, run_ranks
from tests.zoo.configs import tiny_model


def test_quantize_model_skips_the_head_ties_and_named_modules():
    model = quantize_model(
        tiny(),
        BnbQuantizationConfig(
            load_in_8bit=True, skip_modules=["mlp"], keep_in_fp32_modules=["o_proj"], torch_dtype="bf16"
        ),
    )
    assert {name.split(".")[-1] for name, m in model.named_modules() if isinstance(m, Linear8bit)} == {
        "q_proj",
        "k_proj",
        "v_proj",
    }
    assert model.lm_head.weight.dtype == torch.bfloat16
    assert model.model.layers[0].self_attn.o_proj.weight.dtype == torch.float32


def test_a_second_quantization_is_declined_with_a_warning():
    with pytest.warns(UserWarning, match="quantized already, to nf4"):
        model = Booster().enable_lora(
            quantize_model(tiny(), nf4()), None, lora(), BnbQuantizationConfig(load_in_8bit=True)
        )
    assert not any(isinstance(module, Linear8bit) for module in model.modules())


def already_quantized(folder, bits):
    config = transformers.BitsAndBytesConfig(**{f"load_in_{bits}bit": True}, bnb_4bit_use_double_quant=True)
    model = transformers.AutoModelForCausalLM.from_pretrained(folder, quantization_config=config)
    codes = model.model.layers[0].mlp.up_proj.weight.data.clone()
    expected = model.train()(input_ids=PROMPT).logits
    booster = Booster(plugin=FSDPQLoRAPlugin())
    model = booster.boost(booster.enable_lora(model, lora_config=lora()))[0]
    layer = model.get_base_model().model.layers[0].mlp.up_proj.base_layer
    assert torch.equal(layer.stored.values.full_tensor(), codes.flatten())
    # bitsandbytes' int8 layer rounds the activations as well.
    assert relative_error(logits_of(model), expected) < (1e-5 if bits == 4 else 0.02)


@pytest.mark.parametrize("bits", [4, 8])
def test_a_model_quantized_by_transformers_is_taken_as_it_is(bits, tmp_path):
    tiny().save_pretrained(tmp_path)
    run_ranks(2, already_quantized, tmp_path, bits)


def quantized_count(model):
    return sum(isinstance(module, Linear4bit) for module in model.modules())


def trained_and_merged(folder):
    results = {}
    cases = {"falcon": {}, "gemma3n_text": {}, "llama": {"layer_replication": [(0, 2), (1, 2)]}}
    for family, options in cases.items():
        booster, model, optimizer = boosted("fsdp-qlora", tiny_model(family), lora_config=lora(**options))
        assert quantized_count(model) == sum(name.endswith(".lora_A") for name, _ in model.named_modules())
        train(model.train(), optimizer, "llama", range(1))
        booster.save_merged_as_pretrained(model, folder / family)
        results[family] = logits_of(model)
    return results


def test_linear_subclasses_clipped_weights_and_replicated_layers_are_quantized(tmp_path):
    for family, expected in run_ranks(2, trained_and_merged, tmp_path)[0].items():
        merged = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / family)
        assert relative_error(logits_of(merged), expected) < 1e-5


class Clipping(torch.nn.Linear):
    def forward(self, x):
        return super().forward(x).clamp(-30, 30)


class Dropping(torch.nn.Linear):
    def forward(self, x):
        return torch.nn.functional.dropout(super().forward(x), training=self.training)


@pytest.mark.parametrize("other", [Clipping, Dropping])
def test_a_subclass_that_computes_something_else_stays_dense_and_is_named(other):
    model = torch.nn.Sequential(torch.nn.Linear(8, 8, bias=False), other(8, 24, bias=False))
    with pytest.warns(UserWarning, match=r"74% of the model's weights were not quantized.*1\.weight"):
        quantize_model(model.append(torch.nn.LayerNorm(1)).eval(), nf4())
    assert quantized_count(model) == 1
