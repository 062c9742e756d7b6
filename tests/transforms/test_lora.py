"""Adding an adapter, new or pretrained."""

import pytest
from safetensors.torch import load_file, save_file

from colossal_lite import Booster
from tests.models import boosted, lora, tiny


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
