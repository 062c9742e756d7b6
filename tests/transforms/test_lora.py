"""Adding an adapter, new or pretrained."""

import pytest
import torch
from peft import PeftModel, get_peft_model
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM

from colossal_lite import Booster
from tests.models import PROMPT, assert_identical, boosted, logits_of, lora, randomize_adapter, tiny, trainable, weights
from tests.ranks import relative_error
from tests.zoo.configs import tiny_model


def test_an_adapter_with_a_missing_or_a_spare_key_is_refused(tmp_path):
    booster, model, _ = boosted(None, tiny(), lora_config=lora())
    booster.save_lora_as_pretrained(model, tmp_path, use_safetensors=True)
    tensors = load_file(file := tmp_path / "adapter_model.safetensors")
    name = next(iter(tensors))
    for kind, content in (
        ("missing", {key: value for key, value in tensors.items() if key != name}),
        ("unexpected", tensors | {name.replace("layers.0", "layers.7"): tensors[name].clone()}),
    ):
        save_file({key: value.clone() for key, value in content.items()}, file.with_suffix(".new"))
        file.with_suffix(".new").replace(file)
        with pytest.raises(RuntimeError, match=f"{kind} adapter keys: \\['"):
            Booster().enable_lora(tiny(), pretrained_dir=tmp_path)


def adapted_layers(model):
    return {name.removeprefix("base_model.model.") for name, _ in model.named_modules() if name.endswith(".lora_A")}


@pytest.mark.parametrize("family", ["llama4_text", "phimoe", "mamba", "falcon_mamba", "mamba2", "falcon_h1"])
def test_all_linear_trains_every_adapter_where_pefts_own_choice_fails(family, tmp_path):
    with pytest.raises((ValueError, AttributeError)):
        logits_of(get_peft_model(tiny_model(family), lora()))
    model = randomize_adapter(Booster().enable_lora(tiny_model(family), lora_config=lora()))
    model(input_ids=PROMPT, labels=PROMPT, use_cache=False).loss.backward()
    assert all(parameter.grad.any() for parameter in trainable(model))
    assert {name.split(".")[-2] for name in adapted_layers(model)} & {"in_proj", "q_proj"}
    Booster().save_lora_as_pretrained(model, tmp_path)
    # Trainable like ours, as torch may multiply by a frozen weight another way, which rounds differently.
    stock = PeftModel.from_pretrained(tiny_model(family), tmp_path, is_trainable=True)
    assert torch.equal(logits_of(stock), logits_of(model))


@pytest.mark.parametrize(
    ("family", "options"),
    [
        ("falcon", {}),
        ("mixtral", {}),
        ("jamba", {"target_parameters": []}),
        ("mamba", {"exclude_modules": ["out_proj"]}),
    ],
)
def test_all_linear_is_pefts_own_choice_and_start_where_that_works(family, options):
    def adapter(add):
        model = tiny_model(family)
        torch.manual_seed(3)
        return weights(add(model, lora(**options)))

    assert_identical(adapter(lambda model, config: Booster().enable_lora(model, None, config)), adapter(get_peft_model))


@pytest.mark.parametrize("family", ["llama", "mixtral"])
def test_all_linear_may_stand_beside_other_names(family, tmp_path):
    def base():
        return tiny(family, tie_word_embeddings=True)

    alone = Booster().enable_lora(base(), lora_config=lora())
    model = randomize_adapter(Booster().enable_lora(base(), None, lora(target_modules=["all-linear", "lm_head"])))
    shapes = [{name: p.shape for name, p in weights(each).items() if "lm_head" not in name} for each in (model, alone)]
    assert shapes[0] == shapes[1] and adapted_layers(model) - adapted_layers(alone) == {"lm_head.lora_A"}
    Booster().save_lora_as_pretrained(model, tmp_path / "adapter")
    Booster().save_merged_as_pretrained(model, tmp_path / "merged")
    assert torch.equal(logits_of(PeftModel.from_pretrained(base(), tmp_path / "adapter")), logits_of(model))
    assert relative_error(logits_of(AutoModelForCausalLM.from_pretrained(tmp_path / "merged")), logits_of(model)) < 1e-5
    with pytest.raises(ValueError, match="'lm_haed'"):
        Booster().enable_lora(base(), lora_config=lora(target_modules=["all-linear", "lm_haed"]))
