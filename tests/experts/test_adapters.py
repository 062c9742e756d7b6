"""Which experts are quantized and adapted, and what stock peft and transformers make of the exports."""

import copy
import itertools
import subprocess
import sys
import warnings

import peft
import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

from colossal_lite import Booster
from colossal_lite.quantization import quantize_model
from colossal_lite.quantization.convert import quantized_layers
from colossal_lite.quantization.experts import quantized_stacks
from tests.experts.common import STACKS, config, mixture, of_experts, round_like, rounded, stock_twin
from tests.models import (
    PROMPT,
    assert_identical,
    boosted,
    global_batch,
    gradients,
    logits_of,
    loss_of,
    nf4,
    randomize_adapter,
    sgd,
    weights,
)
from tests.ranks import relative_error, run_ranks
from tests.zoo.configs import tiny_model
from tests.zoo.versions import needs_recent_models

# Twice the width is below, equal to and above the hidden size. At 64 the other stack is square.
EXPORTS = list(itertools.product(("qwen3_moe", "gpt_oss", "llama4_text"), (16, 32, 64)))
STOCK = """
import pathlib, sys, peft, torch, transformers
from safetensors.torch import load_file, save_file

for folder in pathlib.Path(sys.argv[1]).iterdir():
    load, ids = transformers.AutoModelForCausalLM.from_pretrained, load_file(folder / "ours")["ids"]
    adapted = peft.PeftModel.from_pretrained(load(folder / "rounded"), folder / "adapter")
    logits = {"adapter": adapted(ids).logits, "peft's merge": adapted.merge_and_unload()(ids).logits}
    save_file(logits | {"our merge": load(folder / "merged")(ids).logits}, folder / "theirs")
assert "colossal_lite" not in sys.modules
"""
UNPICKLED = """
import pathlib, sys, peft, torch
from safetensors.torch import load_file

folder = pathlib.Path(sys.argv[1])
model = peft.PeftModel.from_pretrained(torch.load(folder / "base", weights_only=False), folder / "adapter")
ours = load_file(folder / "ours")
torch.testing.assert_close(model(ours["ids"]).logits, ours["logits"])
"""


def load(folder):
    return transformers.AutoModelForCausalLM.from_pretrained(folder)


def export(root):
    for family, width in EXPORTS:
        folder = root / f"{family}-{width}"
        booster, model, _ = boosted("fsdp-qlora", load(folder / "base"), sgd, config())
        booster.save_lora_as_pretrained(model, folder / "adapter", use_safetensors=True)
        booster.save_merged_as_pretrained(model, folder / "merged")
        ours = {"ids": PROMPT, "logits": logits_of(model)}
        if torch.distributed.get_rank() == 0:
            round_like(model, base := load(folder / "base"))
            base.save_pretrained(folder / "rounded")
            save_file(ours, folder / "ours")


@pytest.fixture(scope="module")
def exported(tmp_path_factory):
    root = tmp_path_factory.mktemp("exports")
    for family, width in EXPORTS:
        mixture(family, 4, width, num_hidden_layers=1).save_pretrained(root / f"{family}-{width}" / "base")
    run_ranks(2, export, root)
    subprocess.run([sys.executable, "-c", STOCK, root], check=True, cwd=root)
    return lambda family, width: root / f"{family}-{width}"


@pytest.mark.parametrize("case", EXPORTS, ids=str)
def test_stock_peft_gives_our_logits_merged_and_not(case, exported):
    ours, theirs = load_file(exported(*case) / "ours")["logits"], load_file(exported(*case) / "theirs")
    assert len(theirs) == 3 and all(relative_error(logits, ours) < 1e-5 for logits in theirs.values())
    assert relative_error(logits_of(load(exported(*case) / "rounded")), ours) > 0.01


@pytest.mark.parametrize("case", EXPORTS, ids=str)
def test_the_merge_changes_every_expert_and_has_the_bases_names(case, exported):
    files = (load_file(*(exported(*case) / name).glob("*.safetensors")) for name in ("base", "merged"))
    shapes = [{name: tensor.shape for name, tensor in file.items()} for file in files]
    assert shapes[0] == shapes[1]
    before, after = (load(exported(*case) / name).state_dict() for name in ("rounded", "merged"))
    stacks = [name for name, tensor in before.items() if tensor.ndim == 3]
    assert len(stacks) == 2 and all(((after[n] - before[n]).flatten(1).abs().mean(1) > 1e-3).all() for n in stacks)


@pytest.mark.parametrize("family", ["mixtral", "gpt_oss", "llama4_text"])
@pytest.mark.parametrize("quantization", [None, nf4()], ids=["dense", "nf4"])
def test_all_linear_gives_each_experts_matrices_a_gradient(family, quantization):
    model = boosted(None, mixture(family), sgd, config(), quantization)[1]
    loss_of(model, global_batch("llama", 0)).backward()
    found = of_experts(gradients(model))
    assert len(found) == 2 * 2 * 2
    for name, gradient in found.items():
        by_expert = gradient.view(4, -1) if "lora_A" in name else gradient.reshape(-1, 4).T
        assert by_expert.any(1).all()


@pytest.mark.parametrize("options", [{"target_modules": ["q_proj"]}, {"target_modules": "all-linear"}, {}], ids=str)
def test_a_target_that_matches_nothing_is_an_error(options):
    lora = peft.LoraConfig(target_parameters=["experts.down_proj", "experts.up_proj"], **options)
    with pytest.raises(ValueError, match=r"names 'experts.up_proj'.*experts.gate_up_proj"):
        Booster().enable_lora(mixture(), lora_config=lora, quantize=True)


def test_experts_are_left_out_by_naming_no_parameter_or_by_excluding_them():
    def adapted(**options):
        return list(of_experts(weights(Booster().enable_lora(mixture("gpt_oss"), lora_config=config(**options)))))

    assert adapted(target_parameters=[]) == adapted(exclude_modules=["experts"]) == []
    assert ["layers.1." in name for name in adapted(exclude_modules=r".*\.0\..*")] == [True] * 4


def test_an_option_that_peft_lacks_for_experts_is_named():
    with pytest.warns(UserWarning, match="experts get no adapter.*lora_dropout"):
        model = Booster().enable_lora(mixture("gpt_oss"), lora_config=config(lora_dropout=0.1), quantize=True)
    assert quantized_stacks(model) and not of_experts(weights(model))
    with pytest.raises(ValueError, match=r"stacked experts with use_dora\. Leave"):
        Booster().enable_lora(mixture(), lora_config=config(use_dora=True))


def test_a_saved_adapter_without_experts_loads_under_all_linear(tmp_path):
    stock = randomize_adapter(peft.get_peft_model(mixture("gpt_oss"), config()))
    stock.save_pretrained(tmp_path)
    assert_identical(weights(Booster().enable_lora(mixture("gpt_oss"), tmp_path, config())), weights(stock))


def test_routers_biases_and_shared_expert_gates_stay_exact():
    for family in ("qwen2_moe", "gpt_oss"):
        before = mixture(family).state_dict()
        with warnings.catch_warnings(action="error"):
            after = quantize_model(mixture(family), nf4()).state_dict()
        exact = [name for name in before if name.endswith(("gate.weight", "router.weight", "bias"))]
        assert len(exact) >= 4 and all(torch.equal(after[name], before[name]) for name in exact)
        assert not any(tensor.ndim == 3 for tensor in after.values())


@pytest.mark.parametrize(("skipped", "left"), [("experts", 0), ("experts.down_proj", 2), ("layers.0", 2)])
def test_skip_modules_takes_experts_and_their_stacks(skipped, left):
    model, plain = quantize_model(mixture(), nf4(skip_modules=[skipped])), mixture()
    round_like(model, plain)
    assert len(quantized_stacks(model)) == left and relative_error(logits_of(model), logits_of(plain)) < 1e-5


@needs_recent_models
def test_a_layout_that_is_not_handled_is_named_with_its_share():
    with pytest.warns(UserWarning, match=r"\d\d% of the model's weights were not quantized.*experts\.mlp\.w1"):
        quantize_model(tiny_model("dbrx"), nf4())


def test_a_quantized_stack_reads_as_a_tensor_and_is_read_only():
    dense, model = mixture().model.layers[0].mlp.experts.down_proj.detach(), quantize_model(mixture(), nf4())
    stack = copy.deepcopy(model).model.layers[0].mlp.experts.down_proj
    assert (stack.shape, stack.dtype, stack[1].transpose(0, 1).shape) == (dense.shape, dense.dtype, (24, 64))
    assert torch.equal(stack.detach(), rounded(dense)) and torch.equal(torch.clone(stack[-1]), rounded(dense)[3])
    with pytest.raises(RuntimeError, match="read-only"):
        stack.zero_()
    with pytest.raises(RuntimeError, match="read-only"):
        Booster().enable_lora(model, lora_config=config(target_modules=[], target_parameters=STACKS)).merge_adapter()


@pytest.mark.parametrize("family", ["qwen2_moe", "gpt_oss"])
@pytest.mark.parametrize("targets", ["all-linear", r".*\.(q|gate|up|down)_proj"])
def test_a_model_that_is_quantized_already_gets_the_same_adapter(family, targets):
    models = mixture(family), quantize_model(mixture(family), nf4())
    lora = config(target_modules=targets)
    first, second = (randomize_adapter(Booster().enable_lora(m, None, lora, nf4())) for m in models)
    assert_identical(weights(second), weights(first))
    assert torch.equal(logits_of(second), logits_of(first))


def test_a_second_adapter_reaches_quantized_experts(tmp_path):
    first = randomize_adapter(Booster().enable_lora(mixture(), lora_config=config(), quantize=True))
    first.save_pretrained(tmp_path)
    model = Booster().enable_lora(mixture(), lora_config=config(), quantize=True)
    model.load_adapter(str(tmp_path), "reference")
    model.set_adapter("reference")
    assert relative_error(logits_of(model), logits_of(first)) < 1e-6


@pytest.mark.parametrize("family", ["mixtral", "gpt_oss"])
def test_peft_alone_reaches_the_experts_of_a_quantized_model(family, tmp_path):
    def base():
        return quantize_model(mixture(family), nf4())

    ours = randomize_adapter(Booster().enable_lora(base(), lora_config=config()))
    ours.save_pretrained(tmp_path)
    made = randomize_adapter(peft.get_peft_model(base(), peft.LoraConfig.from_pretrained(tmp_path)))
    assert [sum("lora_" in name for name in of_experts(model.state_dict())) for model in (made, ours)] == [8, 8]
    (by_transformers := base()).load_adapter(str(tmp_path))
    loaded = peft.PeftModel.from_pretrained(base(), tmp_path)
    for model in (loaded, copy.deepcopy(loaded), by_transformers):
        assert relative_error(logits_of(model), logits_of(ours)) < 1e-6


def test_a_pickled_model_brings_its_experts_to_peft_in_another_process(tmp_path):
    torch.save(base := quantize_model(mixture(), nf4()), tmp_path / "base")
    ours = randomize_adapter(Booster().enable_lora(base, lora_config=config()))
    ours.save_pretrained(tmp_path / "adapter")
    save_file({"ids": PROMPT, "logits": logits_of(ours)}, tmp_path / "ours")
    subprocess.run([sys.executable, "-c", UNPICKLED, tmp_path], check=True)


def test_experts_in_modules_to_save_are_dense_and_train():
    lora = config(target_modules=["q_proj"], modules_to_save=["experts"])
    for base in (mixture(), quantize_model(mixture(), nf4())):
        model = boosted(None, base, sgd, lora, nf4())[1]
        loss_of(model, global_batch("llama", 0)).backward()
        assert [gradient.ndim for gradient in of_experts(gradients(model)).values()] == [3] * 4


def test_the_experts_that_bitsandbytes_leaves_are_quantized(tmp_path):
    mixture().save_pretrained(tmp_path)
    options = {"load_in_4bit": True, "bnb_4bit_quant_type": "nf4", "bnb_4bit_use_double_quant": True}
    loaded = transformers.AutoModelForCausalLM.from_pretrained(
        tmp_path, quantization_config=transformers.BitsAndBytesConfig(**options), device_map="cpu"
    )
    model = randomize_adapter(Booster().enable_lora(loaded, lora_config=config(), quantize=True))
    assert len(quantized_stacks(model)) == 4 and len(quantized_layers(model)) == 12
    assert relative_error(logits_of(model), logits_of(stock_twin(model, mixture()))) < 1e-4
