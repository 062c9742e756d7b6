"""A pipeline writes and reads the files that every plugin does."""

import functools
import json
import warnings

import pytest
import torch
import torch.distributed as dist
import transformers
from safetensors.torch import load_file

from colossal_lite.optim import AdamW8bit
from tests.experts.common import mixture
from tests.models import assert_close, assert_identical, boosted, fill_with_junk, lora, nf4, trainable, weights
from tests.pipeline.common import clipped_step, deep, staged
from tests.ranks import run_ranks
from tests.steps.common import make_items


def two_groups(model, kind=torch.optim.AdamW):
    """The second is on the last stage alone."""
    last = trainable(model.base_model.model.model.layers[4] if hasattr(model, "peft_config") else model.model.layers[4])
    others = [parameter for parameter in trainable(model) if parameter not in set(last)]
    return kind([{"params": others}, {"params": last, "lr": 3e-2}], lr=1e-2, eps=1e-4)


KINDS = {
    "full": {"make_optimizer": two_groups},
    "8-bit": {"make_optimizer": functools.partial(two_groups, kind=AdamW8bit)},
    "qlora": {"make_optimizer": two_groups, "lora_config": lora(), "quantization": nf4()},
}


def build(kind, stages):
    model = deep(tie_word_embeddings=True)
    return boosted("fsdp", model, **KINDS[kind]) if stages == "fsdp" else staged(model, stages, **KINDS[kind])


def train(case, steps):
    for step in steps:
        clipped_step(*case, make_items((9, 14, 6, 11), step), micro_tokens=14)


def state_of(case, folder):
    """Weights and moments by name."""
    booster, model, optimizer = case
    booster.save_optimizer(optimizer, folder / "optimizer.pt")
    names = {parameter: name for name, parameter in model.named_parameters()}
    state = torch.load(folder / "optimizer.pt")["state"]
    dist.barrier()
    assert len(state) == len(optimizer.parameters)
    named = {
        f"{names[optimizer.parameters[at]]}/{key}": value for at, one in state.items() for key, value in one.items()
    }
    return weights(model), {key: torch.as_tensor(value) for key, value in sorted(named.items())}


def unbroken(folder, stages):
    results = {}
    for kind in KINDS:
        booster, model, optimizer = case = build(kind, stages)
        train(case, range(2))
        booster.save_checkpoint(folder / kind, 2, model, optimizer, use_async=True)
        booster.save_model(model, folder / f"{kind}-model", shard=True, use_async=True)
        booster.save_optimizer(optimizer, folder / f"{kind}-optimizer", shard=True, size_per_shard=0.1)
        train(case, range(2, 4))
        results[kind] = state_of(case, folder)
    return results


def resumed(folder, stages, portable=False):
    results = {}
    for kind in KINDS:
        booster, model, optimizer = case = build(kind, stages)
        fill_with_junk(model, only_trainable=not portable)
        if portable:
            booster.load_model(model, folder / f"{kind}-model")
            booster.load_optimizer(optimizer, folder / f"{kind}-optimizer")
        else:
            assert booster.load_checkpoint(folder / kind, model, optimizer).step == 2
        train(case, range(2, 4))
        results[kind] = state_of(case, folder)
    return results


def require_same(actual, expected, is_exact):
    for kind in KINDS if is_exact else ("full", "qlora"):
        for ours, theirs in zip(actual[kind], expected[kind], strict=True):
            assert_identical(ours, theirs) if is_exact else assert_close(ours, theirs, 1e-5)
    # A moment that is rounded the other way is a whole code off.
    assert_close(actual["8-bit"][0], expected["8-bit"][0], 1e-3)


def there_and_back(folder, stages):
    expected = unbroken(folder, stages)
    for portable in (False, True):
        require_same(resumed(folder, stages, portable), expected, is_exact=True)
    return expected


def from_fsdp(folder):
    expected = unbroken(folder, "fsdp")
    require_same(resumed(folder, 2), expected, is_exact=False)


def test_a_resume_is_exact_and_moves_to_other_stages_and_to_fsdp(tmp_path):
    expected = run_ranks(4, there_and_back, tmp_path, 2)[0]
    for ranks, stages in ((3, 3), (2, "fsdp")):
        require_same(run_ranks(ranks, resumed, tmp_path, stages)[0], expected, is_exact=False)
    (manifest,) = (json.loads(path.read_text())["checkpoint"] for path in tmp_path.glob("full/*/checkpoint.json"))
    assert manifest["format"] == 1 and "model/lm_head.weight" not in manifest["tensors"]
    assert len(manifest["tensors"]["model/model.embed_tokens.weight"]["slices"]) == 1


def test_a_run_moves_from_fsdp(tmp_path):
    run_ranks(2, from_fsdp, tmp_path)


def exports(folder, plugin):
    for name, make in (("llama", deep), ("experts", mixture)):
        config = lora(modules_to_save=["lm_head"])
        booster, model, optimizer = boosted(plugin, make(), lora_config=config, quantization=nf4())
        booster.save_lora_as_pretrained(model, folder / name / "adapter", use_safetensors=True)
        booster.save_merged_as_pretrained(model, folder / name / "merged")
    booster.save_checkpoint(folder / "run", 0, model, optimizer)
    other = make()
    other.model.layers[1].input_layernorm.weight.data += 1
    booster, model, optimizer = boosted(plugin, other, lora_config=config, quantization=nf4())
    with pytest.raises(RuntimeError, match="another base model"):
        booster.load_checkpoint(folder / "run", model, optimizer)


def test_exports_are_those_of_one_process(tmp_path):
    run_ranks(2, exports, tmp_path / "staged", "pipeline")
    exports(tmp_path / "whole", None)
    files = [path.relative_to(tmp_path / "whole") for path in (tmp_path / "whole").glob("[le]*/*/*")]
    assert len(files) == len(list((tmp_path / "staged").glob("[le]*/*/*"))) >= 12
    for file in files:
        ours, whole = tmp_path / "staged" / file, tmp_path / "whole" / file
        if file.suffix == ".safetensors":
            assert_identical(load_file(ours), load_file(whole))
        else:
            first, second = (json.loads(path.read_text(), object_hook=with_sorted_lists) for path in (ours, whole))
            assert first == second


def with_sorted_lists(entries):
    return {key: sorted(value) if isinstance(value, list) else value for key, value in entries.items()}


def built_on_meta(folder):
    items, options = make_items((9, 12)), {"lora_config": lora(), "quantization": nf4()}
    loaded = staged(transformers.AutoModelForCausalLM.from_pretrained(folder), **options)
    with torch.device("meta"), warnings.catch_warnings(action="ignore"):
        empty = transformers.AutoModelForCausalLM.from_config(loaded[1].config)
    booster, model, optimizer = staged(empty, **options)
    with pytest.raises(RuntimeError, match="no values yet"):
        booster.forward_backward(model, items, optimizer)
    booster.load_model(model, folder)
    assert_identical(weights(model, only_trainable=False), weights(loaded[1], only_trainable=False))


def test_a_model_that_was_built_on_meta_loads_its_own_blocks(tmp_path):
    deep().save_pretrained(tmp_path)
    run_ranks(2, built_on_meta, tmp_path)
