"""Adapters and the quantized weights under them."""

import subprocess
import sys

import bitsandbytes.functional as bnb
import pytest
import torch
import torch.distributed as dist
import transformers
from peft import get_peft_model
from safetensors.torch import load_file, save_file
from torch import nn

from colossal_lite import Booster, shards
from colossal_lite.plugins import FSDPQLoRAPlugin, TorchDDPPlugin
from colossal_lite.quantization import BnbQuantizationConfig, Linear4bit, Linear8bit, quantize_model
from tests.models import (
    PLUGINS,
    assert_identical,
    boosted,
    global_batch,
    lora,
    loss_of,
    nf4,
    own_part,
    randomize_adapter,
    sgd,
    tiny,
    train,
    weights,
)
from tests.ranks import relative_error, run_ranks

PROMPT = global_batch("llama", 50)["input_ids"]
SHAPES = [(64, 64), (5, 7), (1, 1), (33, 100), (576, 576)]


@torch.no_grad()
def logits_of(model):
    return model.eval()(input_ids=PROMPT).logits


def stack_of_layers():
    torch.manual_seed(0)
    return nn.Sequential(*(nn.Linear(columns, rows) for rows, columns in SHAPES))


def sharded_codes(config):
    _, model, _ = boosted("fsdp", stack_of_layers(), quantization=config)
    layers = [layer for layer in model.modules() if isinstance(layer, Linear4bit)]
    return [
        (shards.whole(layer.stored.values), layer.stored.scales.full_tensor(), layer.dequantize()) for layer in layers
    ]


@pytest.mark.parametrize("quant_type", ["nf4", "fp4"])
@pytest.mark.parametrize("nested", [False, True])
def test_codes_and_scales_are_bitsandbytes_own_for_any_shape(quant_type, nested):
    config = nf4(bnb_4bit_quant_type=quant_type, bnb_4bit_use_double_quant=nested, skip_modules=[])
    for layer, (codes, scales, dense) in zip(stack_of_layers(), run_ranks(3, sharded_codes, config)[2], strict=True):
        expected, state = bnb.quantize_4bit(layer.weight.data, quant_type=quant_type, compress_statistics=nested)
        assert torch.equal(codes, expected.flatten())
        pieces = (state.offset.reshape(1), state.state2.absmax, state.absmax) if nested else (state.absmax,)
        expected_scales = torch.cat([piece.view(torch.uint8) for piece in pieces])
        assert torch.equal(scales.view(torch.uint8)[: len(expected_scales)], expected_scales)
        assert relative_error(dense, layer.weight) < 0.15


def held_bytes():
    _, model, _ = boosted("fsdp-qlora", tiny(hidden_size=128, intermediate_size=384), lora_config=lora())
    train(model, sgd(model), "llama", range(1))
    tensors = [*model.parameters(), *model.buffers()]
    assert not any(getattr(module, "source", None) is not None for module in model.modules())
    return sum(shards.local(tensor).untyped_storage().nbytes() for tensor in tensors)


def test_a_rank_holds_its_share_of_the_quantized_bytes():
    (whole,) = run_ranks(1, held_bytes)
    assert whole < 0.25 * sum(p.nbytes for p in tiny(hidden_size=128, intermediate_size=384).parameters())
    for ranks in (2, 3):
        assert run_ranks(ranks, held_bytes) == pytest.approx([whole / ranks] * ranks, rel=0.05)


def test_backward_keeps_no_dense_weight():
    layer = quantize_model(nn.Sequential(nn.Linear(64, 128)), nf4(skip_modules=[]))[0]
    x, saved = torch.randn(3, 64, requires_grad=True), []
    with torch.autograd.graph.saved_tensors_hooks(lambda tensor: saved.append(tensor.dtype) or tensor, lambda t: t):
        layer(x)
    assert saved == [torch.uint8, torch.int32]
    layer(x).sum().backward()
    assert relative_error(x.grad[0], layer.weight.sum(0)) < 1e-6
    assert (layer.weight.shape, layer.weight.dtype) == ((128, 64), torch.float32)
    with pytest.raises(RuntimeError, match="read-only"):
        layer.weight.data += 1
    before = layer.dequantize(torch.float32)
    assert torch.equal(layer.half().dequantize(torch.float32), before) and layer.weight.dtype == torch.float16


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


def test_stacked_experts_are_named_in_a_warning():
    with pytest.warns(UserWarning, match=r"8\d% of the model's weights were not quantized.*experts"):
        quantize_model(tiny("mixtral", num_local_experts=4), nf4())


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


def with_adapter_disabled():
    config = lora(modules_to_save=["lm_head"])
    _, model, optimizer = boosted("fsdp-qlora", tiny(), lora_config=config)
    with model.disable_adapter():
        logits_of(model)
    expected = weights(train(model, optimizer, "llama"))
    _, model, optimizer = boosted("fsdp-qlora", tiny(), lora_config=config)
    for step in range(3):
        loss = loss_of(model, own_part(global_batch("llama", step)))
        with model.disable_adapter():
            assert relative_error(logits_of(model), logits_of(quantize_model(tiny(), nf4()))) < 1e-6
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
    assert_identical(weights(model), expected)


def test_disable_adapter_between_forward_and_backward():
    run_ranks(2, with_adapter_disabled)


def exported(folder):
    results = {}
    for plugin in PLUGINS:
        for rank in (1, 3):
            booster, model, optimizer = boosted(plugin, tiny(), lora_config=lora(r=rank), activation_checkpointing=True)
            train(model, optimizer, "llama", range(1))
            booster.save_lora_as_pretrained(
                torch.compile(model), folder / f"{plugin}-{rank}", use_safetensors=rank == 1
            )
            assert len(list((folder / f"{plugin}-{rank}").iterdir())) == 2
            results[f"{plugin}-{rank}"] = logits_of(model)
    return results


STOCK_PEFT = """
import sys, torch, transformers, peft
folder, results = sys.argv[1], {}
nf4 = transformers.BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type="nf4", bnb_4bit_use_double_quant=True)
for name in sys.argv[2:]:
    options = {"quantization_config": nf4} if "qlora" in name else {}
    base = transformers.AutoModelForCausalLM.from_pretrained(f"{folder}/base", **options)
    model = peft.PeftModel.from_pretrained(base, f"{folder}/{name}", strict_adapter_check="error")
    results[name] = model.train()(input_ids=torch.load(f"{folder}/prompt.pt")).logits
assert "colossal_lite" not in sys.modules
torch.save(results, f"{folder}/logits.pt")
"""


def test_stock_peft_opens_the_adapter_in_a_process_without_us(tmp_path):
    tiny().save_pretrained(tmp_path / "base")
    torch.save(PROMPT, tmp_path / "prompt.pt")
    expected = run_ranks(2, exported, tmp_path)[1]
    subprocess.run([sys.executable, "-c", STOCK_PEFT, tmp_path, *expected], check=True)
    for name, logits in torch.load(tmp_path / "logits.pt").items():
        assert relative_error(logits, expected[name]) < 1e-5
    get_peft_model(tiny(), lora(r=1)).save_pretrained(tmp_path / "plain")
    for plugin in PLUGINS:
        keys = [set(load_file(tmp_path / name / "adapter_model.safetensors")) for name in (f"{plugin}-1", "plain")]
        assert keys[0] == keys[1]


def resumed_adapter(folder):
    booster, model, optimizer = boosted(
        "fsdp-qlora", tiny("bert").bfloat16(), lora_config=lora("bert", use_dora=True), mixed_precision="bf16"
    )
    start = weights(model)
    trained = weights(train(model, optimizer, "bert"))
    head = "base_model.model.classifier.modules_to_save.default.weight"
    assert not torch.equal(trained[head], start[head])
    booster.save_lora_as_pretrained(model, folder, use_safetensors=True)
    assert torch.equal(
        load_file(folder / "adapter_model.safetensors")["base_model.model.classifier.weight"], trained[head]
    )
    booster = Booster(plugin=TorchDDPPlugin(), mixed_precision="bf16")
    again = booster.boost(booster.enable_lora(tiny("bert").bfloat16(), pretrained_dir=folder, quantize=True))[0]
    assert_identical(weights(again), trained)
    assert torch.equal(logits_of(again), logits_of(model))


def test_a_classifier_head_is_trained_saved_and_resumed_with_its_adapter(tmp_path):
    run_ranks(2, resumed_adapter, tmp_path)
    file = tmp_path / "adapter_model.safetensors"
    save_file({key.replace("query", "question"): value for key, value in load_file(file).items()}, file)
    with pytest.raises(RuntimeError, match="question"):
        Booster().enable_lora(tiny("bert"), pretrained_dir=tmp_path)


def bytes_written():
    with open("/proc/self/io") as counters:
        return int(counters.read().split("wchar: ")[1].split()[0])


def adapter_traffic(folder):
    sent = []
    for vocabulary in (100, 20000):
        booster, model, _ = boosted("fsdp-qlora", tiny(vocab_size=vocabulary), lora_config=lora(r=16))
        before = bytes_written()
        booster.save_lora_as_pretrained(model, folder)
        sent.append(bytes_written() - before)
    return sent


@pytest.mark.skipif(sys.platform != "linux", reason="reads the kernel's counters")
def test_saving_an_adapter_sends_nothing_of_the_base(tmp_path):
    small, large = run_ranks(2, adapter_traffic, tmp_path)[1]
    assert small > 50_000 and large < 1.1 * small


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
