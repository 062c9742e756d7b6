"""Models that are built on the meta device."""

import pytest
import torch
import torch.distributed as dist
from torch import nn

from colossal_lite import Booster
from colossal_lite.distributed import shards
from colossal_lite.plugins import FSDPQLoRAPlugin
from colossal_lite.quantization import quantize_model
from tests.models import (
    PLUGINS,
    assert_identical,
    boosted,
    logits_of,
    lora,
    nf4,
    sgd,
    tiny,
    train,
)
from tests.ranks import relative_error, run_ranks
from tests.steps.common import make_items


def built_on_meta(plugin, folder):
    with torch.device("meta"):
        model = tiny(tie_word_embeddings=True)
    booster = Booster(plugin=PLUGINS[plugin]())
    model = booster.enable_lora(model, lora_config=lora(modules_to_save=["lm_head"]))
    model, optimizer, *_ = booster.boost(model, sgd(model))
    with pytest.raises(RuntimeError, match="load_model"):
        logits_of(model)
    booster.load_model(model, folder)
    base = tiny(tie_word_embeddings=True)
    expected = logits_of(quantize_model(base, nf4()) if plugin == "fsdp-qlora" else base)
    assert relative_error(logits_of(model), expected) < 1e-6
    assert relative_error(logits_of(train(model, optimizer, "llama")), expected) > 1e-2


@pytest.mark.parametrize("plugin", PLUGINS)
def test_a_model_built_on_meta_is_boosted_and_then_loaded(plugin, tmp_path):
    tiny(tie_word_embeddings=True).save_pretrained(tmp_path, max_shard_size="100KB")
    run_ranks(3, built_on_meta, plugin, tmp_path)


def begun_with_a_whole_step(folder):
    items = make_items([5, 9, 7])
    for plugin in PLUGINS:
        with torch.device("meta"):
            model = tiny()
        booster, model, optimizer = boosted(plugin, model)
        with pytest.raises(RuntimeError, match="load_model"):
            booster.forward_backward(model, items, optimizer)
        booster.load_model(model, folder)
        loss = booster.forward_backward(model, items, optimizer)
        booster, model, optimizer = boosted(plugin, tiny())
        assert relative_error(loss, booster.forward_backward(model, items, optimizer)) < 1e-6


@pytest.mark.parametrize("ranks", [1, 3])
def test_its_first_pass_may_be_a_whole_step(ranks, tmp_path):
    tiny().save_pretrained(tmp_path)
    run_ranks(ranks, begun_with_a_whole_step, tmp_path)


def only_rank_zero_has_weights():
    with torch.device("meta" if dist.get_rank() else "cpu"):
        model = tiny()
    booster = Booster(plugin=FSDPQLoRAPlugin(sync_module_states=True))
    model = booster.boost(booster.enable_lora(model, lora_config=lora()))[0]
    assert relative_error(logits_of(model), logits_of(quantize_model(tiny(), nf4()))) < 1e-6

    def initialize(module):
        for parameter in module.to_empty(device="cpu", recurse=False).parameters(recurse=False):
            nn.init.constant_(parameter, 0.5)

    with torch.device("meta"):
        model = tiny(tie_word_embeddings=True)
    boosted("fsdp", model, plugin_options={"param_init_fn": initialize})
    assert model.lm_head.weight is model.model.embed_tokens.weight and (shards.whole(model.lm_head.weight) == 0.5).all()
    assert_identical(dict(model.named_buffers()), dict(tiny().named_buffers()))


def test_weights_can_come_from_rank_zero_or_from_a_function():
    run_ranks(2, only_rank_zero_has_weights)
