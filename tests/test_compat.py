"""Version differences and torch's private names stay in `_compat.py`, and each floor is a version that is tested."""

import ast
import re
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, save_file

from colossal_lite import Booster
from tests.models import assert_close, boosted, global_batch, lora, loss_of, own_part, tiny, train, weights
from tests.ranks import run_ranks

ROOT = Path(__file__).parent.parent
SOURCES = [path for path in sorted(ROOT.glob("colossal_lite/**/*.py")) if path.name != "_compat.py"]
# They are transformers', and the standard library's.
NOT_TORCHS = {
    *("_supports_attention_backend", "_init_weights", "_no_split_modules"),
    *("_keep_in_fp32_modules", "_keys_to_ignore_on_load_unexpected"),
    *("_exit", "_replace"),
}


def private_names(path):
    """Those that the file uses on `self`, those that it uses on anything else, its variables and its functions."""
    own, foreign, variables, functions = set(), set(), {"_compat", "_wrappers"}, set()
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.Attribute):
            (own if getattr(node.value, "id", "") == "self" else foreign).add(node.attr)
        if isinstance(node, ast.Attribute | ast.Name) and isinstance(node.ctx, ast.Store):
            variables.add(getattr(node, "attr", None) or node.id)
        elif isinstance(node, ast.FunctionDef):
            functions.add(node.name)
        elif isinstance(node, ast.Import | ast.ImportFrom):
            foreign.update(".".join([getattr(node, "module", None) or "", *(a.name for a in node.names)]).split("."))
        elif isinstance(node, ast.Call) and getattr(node.func, "id", "") in ("getattr", "hasattr"):
            foreign.add(str(getattr(node.args[:2][-1], "value", "")))
    return [{name for name in names if re.match("_[^_]", name)} for names in (own, foreign, variables, functions)]


def test_no_other_module_uses_a_private_name_of_torch():
    own, foreign, variables, functions = (set().union(*n) for n in zip(*map(private_names, SOURCES), strict=True))
    assert (own | foreign) - variables - functions - NOT_TORCHS == set()
    assert (foreign | functions) & {*dir(torch.nn.Linear(1, 1)), *dir(torch.Tensor)} == set()


def test_the_oldest_environment_has_every_floor():
    floors = re.findall(r"^([\w-]+)>=([\d.]+)", (ROOT / "requirements.txt").read_text(), re.MULTILINE)
    pins = re.findall(r"^([\w-]+)==([\d.]+)", (ROOT / ".ci/oldest.txt").read_text(), re.MULTILINE)
    assert len(floors) > 5 and set(floors) <= set(pins)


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


def after_failed_passes(plugin):
    _, model, optimizer = boosted(plugin, tiny(num_hidden_layers=3))
    start, middle = weights(model), model.model.layers[1]

    def fail(*_):
        raise RuntimeError("planted")

    for step in range(2):
        batch = own_part(global_batch("llama", step))
        with middle.mlp.register_forward_hook(fail), pytest.raises(RuntimeError, match="planted"):
            loss_of(model, batch)
        with torch.no_grad():
            loss_of(model, batch)
        train(model, optimizer, "llama", [step])
    return weights(model), start


def test_fsdp_forgets_a_pass_that_failed_or_had_no_backward():
    expected, start = run_ranks(1, after_failed_passes, None)[0]
    assert_close(run_ranks(2, after_failed_passes, "fsdp")[0][0], expected, 1e-4, start)
