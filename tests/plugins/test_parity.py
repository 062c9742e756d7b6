"""The plugin and the rank count don't change the result."""

import itertools
from unittest import mock

import pytest
import torch
import torch.distributed as dist
import transformers
from peft import get_peft_model
from torch import nn
from torch.distributed.fsdp import CPUOffload, FSDPModule, MixedPrecision, ShardingStrategy
from torch.distributed.fsdp.wrap import CustomPolicy, ModuleWrapPolicy, size_based_auto_wrap_policy

from colossal_lite.comm import rings
from colossal_lite.distributed import shards
from colossal_lite.quantization import BnbQuantizationConfig
from tests.models import (
    PLUGINS,
    Net,
    adamw,
    assert_close,
    boosted,
    build,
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
from tests.ranks import run_ranks


def trained(plugin, family, make_optimizer=sgd, quantization=None, lora_options=None, **options):
    config = None if lora_options is None else lora(family, **lora_options)
    _, model, optimizer = boosted(plugin, build(family), make_optimizer, config, quantization, **options)
    return weights(train(model, optimizer, family))


def reference(model, family, make_optimizer=sgd):
    start = weights(model)
    return weights(train(model, make_optimizer(model), family)), start


def stock_qlora(family, folder, quant_type="nf4", nested=True, **lora_options):
    model = tiny(family)
    model.save_pretrained(folder)
    config = transformers.BitsAndBytesConfig(
        load_in_4bit=True,
        bnb_4bit_quant_type=quant_type,
        bnb_4bit_use_double_quant=nested,
        bnb_4bit_compute_dtype=torch.float32,
        llm_int8_skip_modules=["classifier"] if family == "bert" else None,
    )
    model = type(model).from_pretrained(folder, quantization_config=config)
    return randomize_adapter(get_peft_model(model, lora(family, **lora_options))).train()


def with_both_collectives(function, *args, **kwargs):
    """FSDP's are our rings on CPU ranks, and torch's own on GPUs."""
    results = [function(*args, **kwargs)]
    with mock.patch.object(rings, "suits", return_value=False) as left_out:
        results.append(function(*args, **kwargs))
    assert left_out.called
    return results


def each_plugin(plugins, *args, **kwargs):
    results = [trained("ddp", *args, **kwargs)] if "ddp" in plugins else []
    for plugin in (plugin for plugin in plugins if plugin != "ddp"):
        results += with_both_collectives(trained, plugin, *args, **kwargs)
    return results


@pytest.mark.parametrize("ranks", [1, 2, 3])
@pytest.mark.parametrize(("family", "make_optimizer"), [("net", sgd), ("llama", adamw), ("gpt2", sgd)])
def test_full_training_matches_one_process(ranks, family, make_optimizer):
    expected, start = reference(build(family), family, make_optimizer)
    for results in run_ranks(ranks, each_plugin, ("ddp", "fsdp"), family, make_optimizer):
        for actual in results:
            assert_close(actual, expected, 1e-4, start)


@pytest.mark.parametrize(
    ("family", "ranks"), [("llama", 1), ("llama", 2), ("llama", 3), ("qwen2", 2), ("gpt2", 3), ("t5", 2), ("bert", 2)]
)
def test_qlora_matches_the_stock_stack(family, ranks, tmp_path):
    expected, start = reference(stock_qlora(family, tmp_path), family)
    for actual in run_ranks(ranks, each_plugin, ("ddp", "fsdp-qlora"), family, sgd, nf4(), {})[-1]:
        assert_close(actual, expected, 1e-4, start)


@pytest.mark.parametrize(
    ("quant_type", "nested", "lora_options"),
    [
        ("fp4", False, {"use_rslora": True}),
        ("fp4", True, {"modules_to_save": ["norm", "lm_head"]}),
        ("nf4", False, {"use_dora": True}),
    ],
)
def test_variants_match_the_stock_stack(quant_type, nested, lora_options, tmp_path):
    expected, start = reference(stock_qlora("llama", tmp_path, quant_type, nested, **lora_options), "llama")
    config = nf4(bnb_4bit_quant_type=quant_type, bnb_4bit_use_double_quant=nested)
    for actual in run_ranks(2, each_plugin, ("ddp", "fsdp"), "llama", sgd, config, lora_options)[0]:
        assert_close(actual, expected, 1e-3, start)


def test_lora_on_a_dense_base_matches_peft():
    expected, start = reference(randomize_adapter(get_peft_model(tiny(), lora())), "llama")
    for actual in run_ranks(2, each_plugin, ("ddp", "fsdp"), "llama", lora_options={})[0]:
        assert_close(actual, expected, 1e-4, start)


def test_int8_base_matches_its_dequantized_weights():
    dense = tiny()
    for name, layer in dense.named_modules():
        if name.endswith("_proj"):
            weight = layer.weight.data.half()
            scales = weight.abs().amax(1, keepdim=True).float()
            layer.weight.data = (weight * (127 / scales)).round() * (scales / 127)
    expected, start = reference(randomize_adapter(get_peft_model(dense, lora())), "llama")
    for actual in run_ranks(3, each_plugin, PLUGINS, "llama", sgd, BnbQuantizationConfig(load_in_8bit=True), {})[0]:
        assert_close(actual, expected, 1e-4, start)


def every_fsdp_option():
    rank = dist.get_rank()
    groups = [dist.new_group(ranks) for ranks in ([0, 1], [2, 3], [0, 2], [1, 3])]
    results = []
    for options in (
        {"shard_size": 2},
        {
            "process_group": (groups[rank // 2], groups[2 + rank % 2]),
            "sharding_strategy": ShardingStrategy.HYBRID_SHARD,
        },
        {"sharding_strategy": ShardingStrategy.NO_SHARD},
        {"sharding_strategy": ShardingStrategy.SHARD_GRAD_OP, "cpu_offload": CPUOffload(offload_params=True)},
        {"cpu_offload": True, "reshard_after_forward": False, "sync_module_states": True},
        {"auto_wrap_policy": ModuleWrapPolicy({nn.Sequential, nn.LayerNorm})},
        {"auto_wrap_policy": CustomPolicy(lambda module: isinstance(module, nn.Linear))},
        {"auto_wrap_policy": lambda **kwargs: size_based_auto_wrap_policy(**kwargs, min_num_params=70)},
        {"ignored_modules": "head"},
    ):
        model = Net()
        options = {"ignored_modules": [model.head]} if "ignored_modules" in options else options
        _, model, optimizer = boosted("fsdp", model, plugin_options=options)
        for step in range(3):
            loss_of(model, own_part(global_batch("net", step, size=4))).backward()
            optimizer.clip_grad_by_norm(0.5)
            optimizer.step()
            optimizer.zero_grad()
        units = [name for name, module in model.unwrap().named_modules() if isinstance(module, FSDPModule)]
        results.append((weights(model), units, shards.local(model.layers[0].weight).shape[0]))
    return results


def test_fsdp_options_change_only_the_layout():
    model = Net()
    start, optimizer = weights(model), sgd(model)
    for step in range(3):
        loss_of(model, global_batch("net", step, size=4)).backward()
        nn.utils.clip_grad_norm_(model.parameters(), 0.5)
        optimizer.step()
        optimizer.zero_grad()
    by_rank = run_ranks(4, with_both_collectives, every_fsdp_option)
    for actual, _, _ in itertools.chain(*by_rank[0], *by_rank[3]):
        assert_close(actual, weights(model), 1e-4, start)
    _, units, rows = zip(*by_rank[0][0], strict=True)
    assert rows[:4] == (6, 6, 11, 3)
    assert units[0] == ["", "layers.0", "layers.3", "layers.4"]
    assert units[5:8] == (["", "layers", "layers.4"], ["", "layers.0", "layers.3", "head"], ["", "layers", "layers.0"])


@pytest.mark.parametrize("precision", ["bf16", "fp16", "auto"])
def test_mixed_precision_is_the_same_under_every_plugin(precision):
    full, start = reference(tiny(), "llama")
    ddp, *sharded = run_ranks(2, each_plugin, ("ddp", "fsdp"), "llama", mixed_precision=precision)[0]
    for actual in sharded:
        assert_close(actual, ddp, 1e-4, start)
    assert_close(ddp, full, 0.03, start)


def test_fsdp_can_cast_its_parameters():
    full, start = reference(tiny(), "llama")
    policy = MixedPrecision(param_dtype=torch.bfloat16, reduce_dtype=torch.float32)
    for actual in run_ranks(2, each_plugin, ["fsdp"], "llama", plugin_options={"mixed_precision": policy})[0]:
        assert_close(actual, full, 0.03, start)
        assert {values.dtype for values in actual.values()} == {torch.float32}


def test_fsdps_cast_leaves_codes_and_scales_alone(tmp_path):
    expected, start = reference(stock_qlora("llama", tmp_path), "llama")
    options = {"mixed_precision": MixedPrecision(param_dtype=torch.bfloat16, reduce_dtype=torch.float32)}
    for actual in run_ranks(2, each_plugin, ["fsdp-qlora"], "llama", sgd, nf4(), {}, plugin_options=options)[0]:
        assert_close(actual, expected, 0.03, start)


def bf16_base(family, precision):
    results = []
    for plugin in ("ddp", "fsdp"):
        model = tiny(family)
        for parameter in model.parameters():
            parameter.data = parameter.data.bfloat16()
        _, model, optimizer = boosted(plugin, model, lora_config=lora(family), mixed_precision=precision)
        results.append(weights(train(model, optimizer, family)))
        assert {p.dtype for p in model.parameters() if not p.requires_grad} == {torch.bfloat16}
    return results


@pytest.mark.parametrize(
    ("family", "precision", "bound"), [("llama", "fp32", 1e-4), ("bert", "fp32", 1e-4), ("gpt2", "fp16", 0.01)]
)
def test_a_bf16_base_computes_in_another_dtype_without_being_upcast(family, precision, bound):
    model = tiny(family)
    for parameter in model.parameters():
        parameter.data = parameter.data.bfloat16().float()
    expected, start = reference(randomize_adapter(get_peft_model(model, lora(family))), family)
    for actual in itertools.chain(*run_ranks(2, with_both_collectives, bf16_base, family, precision)[0]):
        assert_close(actual, expected, bound, start)


def each_on_a_gpu(options):
    lean = {"fused_loss": True, "activation_checkpointing": True}
    return (
        [trained("ddp", "llama"), trained("fsdp", "llama", plugin_options=options)],
        trained("ddp", "llama", sgd, nf4(), {}),
        trained("fsdp-qlora", "llama", sgd, nf4(), {}, plugin_options=options, **lean),
    )


@pytest.mark.parametrize("plugin_options", [{}, {"cpu_offload": True}])
def test_on_gpus(plugin_options, on_gpus):
    expected, start = reference(tiny(), "llama")
    dense, ddp, sharded = on_gpus(each_on_a_gpu, plugin_options)[0]
    for actual in dense:
        assert_close(actual, expected, 1e-3, start)
    assert_close(sharded, ddp, 1e-3, weights(randomize_adapter(get_peft_model(tiny(), lora()))))
