"""Booster by itself: with no plugin, and with bad input."""

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.fsdp import MixedPrecision, ShardingStrategy
from torch.utils.data import DataLoader

from colossal_lite import Booster
from colossal_lite.checkpoint_io import GeneralCheckpointIO
from colossal_lite.plugins import FSDPQLoRAPlugin, Plugin, TorchDDPPlugin, TorchFSDPPlugin
from colossal_lite.quantization import BnbQuantizationConfig
from tests.models import make_model
from tests.ranks import run_ranks, run_unlaunched


def train_without_a_plugin(folder):
    booster, x = Booster(), torch.randn(5, 4)
    assert (booster.plugin, type(booster.checkpoint_io)) == (None, GeneralCheckpointIO)
    (reference, plain), criterion, loader = make_model(), nn.MSELoss(), DataLoader([1])
    model, optimizer, *rest = booster.boost(*make_model(), criterion, loader)
    assert rest == [criterion, loader, None]
    for _ in range(2):
        with booster.no_sync(optimizer=optimizer):
            booster.backward(model(x).sum(), optimizer)
        booster.backward(model(x).square().sum(), optimizer)
        optimizer.clip_grad_by_value(0.5)
        (reference(x).sum() + reference(x).square().sum()).backward()
        nn.utils.clip_grad_value_(reference.parameters(), 0.5)
        for stepping in (optimizer, plain):
            stepping.step()
            stepping.zero_grad()
    booster.save_model(model, folder / "model.pt")
    torch.testing.assert_close(torch.load(folder / "model.pt"), reference.state_dict())
    assert not dist.is_initialized()


def test_booster_needs_no_plugin_and_no_launch(tmp_path):
    run_unlaunched(1, train_without_a_plugin, tmp_path)


def plugin_answering(**answers):
    return type("Limited", (Plugin,), {name: lambda _, answer=answer: answer for name, answer in answers.items()})()


def give_bad_input():
    plugin = TorchDDPPlugin()
    booster, (plain, plain_optimizer) = Booster(plugin=plugin), make_model()
    model, optimizer, *_ = booster.boost(*make_model())
    bf16 = TorchFSDPPlugin(mixed_precision=MixedPrecision(param_dtype=torch.bfloat16))
    cases = [
        ("Plugin instance", lambda: Booster(plugin=TorchDDPPlugin)),
        ("computes on cpu. Leave device out", lambda: Booster("cuda")),
        ("Leave the index out", lambda: Booster("cpu:1")),
        ("must be 'auto', 'bf16'", lambda: Booster(mixed_precision="fp16_apex")),
        ("must be 'auto', 'bf16'", lambda: Booster(mixed_precision=torch.bfloat16)),
        ("runs on", lambda: Booster(plugin=plugin_answering(supported_devices=["cuda"]))),
        ("supports only", lambda: Booster(None, "fp16", plugin_answering(supported_precisions=["bf16"]))),
        ("sets the precision itself", lambda: Booster(None, "bf16", plugin_answering(control_precision=True))),
        ("support LoRA", lambda: Booster(plugin=plugin_answering(support_lora=False)).enable_lora(plain)),
        ("support no_sync", lambda: Booster(plugin=plugin_answering(support_no_sync=False)).no_sync(model)),
        ("model first", lambda: booster.boost(plain_optimizer, plain)),
        ("optimizer second", lambda: booster.boost(plain, nn.MSELoss())),
        ("boosted already", lambda: booster.boost(model)),
        ("boosted already", lambda: booster.boost(model.unwrap())),
        ("boosted already", lambda: booster.boost(plain, optimizer)),
        ("compile=True", lambda: booster.boost(torch.compile(plain, backend="eager"))),
        ("holds none of the model's", lambda: booster.boost(plain, make_model()[1])),
        ("found no blocks", lambda: Booster(plugin=plugin, activation_checkpointing=True).boost(nn.Linear(2, 2))),
        ("in one place", lambda: Booster(None, "fp16", bf16).boost(plain)),
        ("has no forward", lambda: Booster(plugin=bf16).boost(nn.ModuleList([nn.Linear(2, 2)]))),
        ("Call it before boost", lambda: booster.enable_lora(model)),
        ("needs lora_config", lambda: booster.enable_lora(plain)),
        ("must be a peft.LoraConfig", lambda: booster.enable_lora(plain, lora_config={"r": 8})),
        ("BnbQuantizationConfig, got dict", lambda: booster.enable_lora(plain, bnb_quantization_config={})),
        ("exactly one of", BnbQuantizationConfig),
        ("'nf4' or 'fp4'", lambda: BnbQuantizationConfig(load_in_4bit=True, bnb_4bit_quant_type="int4")),
        ("'fp32', 'fp16', 'bf16'", lambda: BnbQuantizationConfig(load_in_8bit=True, torch_dtype="half")),
        ("that boost.. returned", lambda: booster.no_sync(plain)),
        ("that boost.. returned", lambda: Booster(None, "fp16").backward(torch.ones(()), plain_optimizer)),
        ("norm_type must be positive", lambda: optimizer.clip_grad_by_norm(1.0, norm_type=0)),
        ("True, False or an FP8Config", lambda: TorchDDPPlugin(fp8_communication="e4m3")),
        ("must divide the 2 ranks", lambda: TorchFSDPPlugin(shard_size=3)),
        ("contradicts", lambda: TorchFSDPPlugin(sharding_strategy=ShardingStrategy.FULL_SHARD, shard_size=1)),
        ("takes torch's ShardingStrategy", lambda: TorchFSDPPlugin(sharding_strategy="FULL_SHARD")),
        ("a bool or a CPUOffload", lambda: TorchFSDPPlugin(cpu_offload="yes")),
        ("go to Booster", lambda: TorchFSDPPlugin(mixed_precision="bf16")),
        ("Leave out keep_low", lambda: TorchFSDPPlugin(mixed_precision=MixedPrecision(keep_low_precision_grads=True))),
        ("ModuleWrapPolicy", lambda: TorchFSDPPlugin(auto_wrap_policy={nn.Linear})),
        ("each sample once", lambda: plugin.prepare_dataloader([1], 1, drop_last=True, evaluation=True)),
        ("as distributed_sampler_cls", lambda: plugin.prepare_dataloader([1], 1, sampler=[0])),
        ("dataset with indices", lambda: plugin.prepare_dataloader(torch.utils.data.ChainDataset([]), 1)),
    ]
    for message, call in cases:
        with pytest.raises((ValueError, TypeError), match=message):
            call()

    with booster.no_sync(model):
        booster.backward(model(torch.ones(1, 4)).sum(), optimizer)
    with pytest.raises(RuntimeError, match="outside no_sync"):
        optimizer.step()
    with pytest.warns(UserWarning, match="a model of its own"):
        Booster().boost(make_model()[0])
    with pytest.warns(UserWarning, match="no quantized layer"):
        Booster(plugin=FSDPQLoRAPlugin()).boost(make_model()[0])


def test_bad_input_gets_an_error_that_names_the_fix():
    run_ranks(2, give_bad_input)
