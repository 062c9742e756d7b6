"""A LoRA checkpoint knows its base."""

import pytest

from colossal_lite.distributed import shards
from colossal_lite.quantization import BnbQuantizationConfig
from tests.checkpoint_io.common import rounding_another_way
from tests.models import (
    assert_identical,
    boosted,
    lora,
    nf4,
    tiny,
    train,
    trainable,
    weights,
)
from tests.ranks import run_ranks


def other_bases(root):
    booster, model, _ = boosted("fsdp-qlora", tiny(vocab_size=3000))
    booster.save_checkpoint(root, 1, model)
    assert sum(file.stat().st_size for file in root.rglob("*.data")) < 40_000 + sum(
        p.numel() * 4 for p in trainable(model)
    )
    nudged, scaled = tiny(vocab_size=3000), tiny(vocab_size=3000)
    nudged.model.embed_tokens.weight.data[-1, -1] += 1e-6
    scaled.model.layers[1].mlp.up_proj.weight.data *= 2
    for base, name in ((nudged, "embed_tokens"), (scaled, "up_proj")):
        booster, model, _ = boosted("fsdp-qlora", base)
        with pytest.raises(RuntimeError, match=f"step-00000001 was trained on another base.*{name}"):
            booster.load_checkpoint(root, model)
    booster, model, optimizer = boosted("ddp", tiny(vocab_size=3000), quantization=nf4())
    assert booster.load_checkpoint(root, model).step == 1
    with pytest.raises(ValueError, match="saved without the optimizer"):
        booster.load_checkpoint(root, model, optimizer)
    booster, model, _ = boosted("fsdp-qlora", tiny(vocab_size=3000), lora_config=lora(None, r=4))
    with pytest.raises(RuntimeError, match=r"Wrong shape.*\(3, 64\) there and \(4, 64\) here"):
        booster.load_checkpoint(root, model)


def test_a_lora_checkpoint_holds_no_base_and_refuses_another(tmp_path):
    run_ranks(2, other_bases, tmp_path)


def saved_where_codes_differ(root, quantization):
    with rounding_another_way():
        booster, model, optimizer = boosted("fsdp", tiny(), quantization=quantization)
    booster.save_checkpoint(root, 1, train(model, optimizer, "llama"), optimizer)
    return weights(model)


def resumed_where_codes_differ(root, quantization, expected):
    for plugin in ("ddp", "fsdp", None):
        booster, model, optimizer = boosted(plugin, tiny(), quantization=quantization)
        booster.load_checkpoint(root, model, optimizer)
        assert_identical(weights(model), expected)
    # The weight that the codes came from no longer vouches for codes that were overwritten.
    shards.local(model.model.model.layers[0].mlp.up_proj.base_layer.stored.values)[9] ^= 1
    with pytest.raises(RuntimeError, match=r"another base model.*layers.0.mlp.up_proj"):
        booster.load_checkpoint(root, model)
    other = tiny()
    other.model.layers[1].mlp.down_proj.weight.data[-1, -1] += 1e-6
    booster, model, _ = boosted("fsdp", other, quantization=quantization)
    with pytest.raises(RuntimeError, match=r"another base model: 1 frozen.*layers.1.mlp.down_proj"):
        booster.load_checkpoint(root, model)


@pytest.mark.parametrize("quantization", [nf4(), BnbQuantizationConfig(load_in_8bit=True)], ids=["nf4", "int8"])
def test_a_base_is_known_by_its_weights_from_before_quantizing(quantization, tmp_path):
    expected = run_ranks(2, saved_where_codes_differ, tmp_path, quantization)[0]
    run_ranks(3, resumed_where_codes_differ, tmp_path, quantization, expected)
