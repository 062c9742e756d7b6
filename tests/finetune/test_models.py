"""What `finetune` makes of a model that is unlike Llama."""

import json
from pathlib import Path

import pytest
import transformers
from safetensors.torch import load_file

from colossal_lite.data import load_samples
from tests.steps.common import plain_loss
from tests.tokenizer import tiny_tokenizer
from tests.zoo.configs import tiny_model


def save(model_type, **settings):
    tiny_model(model_type, vocab_size=264, **settings).save_pretrained(model_type)
    tiny_tokenizer(chat_template=False).save_pretrained(model_type)
    return model_type


def losses(folder):
    return [json.loads(line)["loss"] for line in Path(folder, "metrics.jsonl").read_text().splitlines()]


@pytest.mark.parametrize(("model_type", "packs"), [("mistral", True), ("bloom", False), ("lfm2", False)])
def test_packing_never_changes_the_losses(model_type, packs, finetune):
    options = {"model": save(model_type), "max_steps": 2, "batch_size": 3, "bits": 16}
    assert ("one at a time" in finetune(**options)) != packs
    finetune(**options, output="alone", micro_tokens=1)
    assert losses("run") == pytest.approx(losses("alone"), rel=1e-5)


def test_asking_for_router_logits_keeps_packing_on(finetune):
    printed = finetune(model=save("mixtral", output_router_logits=True), max_steps=1)
    assert "one at a time" not in printed and "balancing loss" in printed


def test_a_model_whose_own_loss_does_not_shift_the_labels_still_learns_the_next_token(finetune):
    finetune(model=save("bart"), max_steps=1, batch_size=6, bits=16)
    items = load_samples("data.jsonl", tiny_tokenizer(chat_template=False))
    model = transformers.AutoModelForCausalLM.from_pretrained("bart")
    assert losses("run") == pytest.approx([plain_loss(model, items).item()], rel=1e-5)


def test_experts_are_targeted_by_the_names_that_their_files_have(finetune):
    finetune(model=save("mixtral"), lora_targets="q_proj,w1,w2,w3", max_steps=1)
    assert any("experts" in name for name in load_file("run/adapter/adapter_model.safetensors"))
    assert "'w4'" in finetune(model="mixtral", lora_targets="q_proj,w4", output="other", status=2)
