"""A merged folder gives the trained logits."""

import pytest
import torch
import transformers
from peft import get_peft_model

from colossal_lite import Booster
from colossal_lite.quantization import BnbQuantizationConfig
from tests.models import (
    boosted,
    logits_of,
    lora,
    randomize_adapter,
    tiny,
    train,
)
from tests.ranks import relative_error, run_ranks


def merged(plugin, family, quantization, options, folder):
    model = tiny(family, tie_word_embeddings=True)
    booster, model, optimizer = boosted(plugin, model, lora_config=lora(family, **options), quantization=quantization)
    train(model, optimizer, family)
    before = logits_of(model)
    booster.save_merged_as_pretrained(model, folder)
    assert torch.equal(logits_of(model), before)
    return before


@pytest.mark.parametrize(
    ("plugin", "family", "quantization", "options"),
    [
        ("fsdp-qlora", "qwen2", None, {}),
        ("fsdp-qlora", "gpt2", None, {"use_dora": True}),
        ("ddp", "llama", BnbQuantizationConfig(load_in_8bit=True), {"target_modules": ["q_proj"], "use_rslora": True}),
        ("fsdp", "llama", None, {"target_modules": ["embed_tokens", "up_proj"], "modules_to_save": ["lm_head"]}),
    ],
)
def test_the_merged_model_gives_the_trained_logits(plugin, family, quantization, options, tmp_path):
    expected = run_ranks(2, merged, plugin, family, quantization, options, tmp_path)[0]
    model, report = transformers.AutoModelForCausalLM.from_pretrained(tmp_path, output_loading_info=True)
    assert not any(report.values())
    assert relative_error(logits_of(model), expected) < 1e-5


def test_merging_a_model_that_the_user_quantized_and_adapted(tmp_path):
    tiny("gpt2").save_pretrained(tmp_path / "base")
    config = transformers.BitsAndBytesConfig(load_in_4bit=True)
    model = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "base", quantization_config=config)
    model = Booster().boost(randomize_adapter(get_peft_model(model, lora())))[0]
    Booster().save_merged_as_pretrained(model, tmp_path / "merged")
    assert (
        relative_error(
            logits_of(transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "merged")), logits_of(model)
        )
        < 1e-5
    )
    model.transformer.ln_f.requires_grad_(True)
    with pytest.warns(UserWarning, match=r"ln_f.*NOT saved"):
        Booster().save_lora_as_pretrained(model, tmp_path / "adapter")
