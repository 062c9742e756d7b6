import pytest
import torch
import torch.distributed as dist
from peft import LoraConfig
from torch import nn
from torch.distributed.fsdp import MixedPrecision

from colossal_lite import Booster
from colossal_lite.distributed.shards import whole
from colossal_lite.plugins import FSDPQLoRAPlugin, TorchDDPPlugin, TorchFSDPPlugin
from colossal_lite.quantization import FP8Config, IntCodes
from tests.comm.models import (
    Net,
    batch,
    check_only_matrices_rounded,
    check_rounded_mean,
    check_same_on_all_ranks,
    gradients,
    joined,
    record_weights_in_forward,
    reference_gradients,
)
from tests.models import device
from tests.ranks import run_ranks

PLUGINS = {
    "ddp": lambda fp8: TorchDDPPlugin(bucket_cap_mb=0.05, fp8_communication=fp8),
    "fsdp": lambda fp8: TorchFSDPPlugin(fp8_communication=fp8),
    "hybrid": lambda fp8: TorchFSDPPlugin(fp8_communication=fp8, shard_size=max(dist.get_world_size() // 2, 1)),
    "qlora": lambda fp8: FSDPQLoRAPlugin(fp8_communication=fp8),
}


def boost(plugin, fp8, precision=None, model=None):
    booster, model = Booster(plugin=PLUGINS[plugin](fp8), mixed_precision=precision), model or Net()
    if plugin == "qlora":
        lora = LoraConfig(r=16, target_modules=["up", "down"], init_lora_weights=False)
        model = booster.enable_lora(model, lora_config=lora)
    optimizer = torch.optim.AdamW([parameter for parameter in model.parameters() if parameter.requires_grad], 1e-3)
    return booster, *booster.boost(model, optimizer)[:2]


def weights(model):
    return joined(whole(parameter) for parameter in model.parameters() if parameter.requires_grad)


def train(booster, model, optimizer, steps):
    for step in steps:
        booster.backward(model(batch(step)), optimizer)
        optimizer.step()
        optimizer.zero_grad()
    return weights(model)


def accumulated_gradients(plugin):
    def accumulate(fp8, precision):
        booster, model, optimizer = boost(plugin, fp8, precision)
        with booster.no_sync(model, optimizer):
            booster.backward(model(batch(0)), optimizer)
        booster.backward(model(batch(1)), optimizer)
        assert (model.fp8_state.bytes_saved > 0) if fp8 else (model.fp8_state is None)
        return gradients(model)

    for precision in (None, "bf16"):
        expected = accumulate(False, precision) if plugin == "qlora" else reference_gradients(steps=(0, 1))
        actual = accumulate(FP8Config(parameters=False), precision)
        check_rounded_mean(actual, expected)
        check_same_on_all_ranks(joined(actual))
    check_rounded_mean(accumulate(True, "bf16"), expected, bound=0.09)


@pytest.mark.parametrize("plugin", PLUGINS)
def test_accumulated_gradients_are_the_mean(plugin):
    run_ranks(4 if plugin == "hybrid" else 2, accumulated_gradients, plugin)


def overflow(plugin):
    booster, model, optimizer = boost(plugin, FP8Config(error_feedback=True), "fp16")
    before, owed = train(booster, model, optimizer, [0]), model.fp8_state.state_dict()
    assert joined(owed.values()).any()
    for share, bad in ((0.5, float("inf")), (0.25, float("nan"))):
        booster.backward(model(batch(1)) * (bad if dist.get_rank() == 1 else 1), optimizer)
        optimizer.step()
        optimizer.zero_grad()
        assert torch.equal(weights(model), before)
        assert torch.equal(joined(model.fp8_state.state_dict().values()), joined(owed.values()) * share)
    after = train(booster, model, optimizer, [2])
    assert after.isfinite().all() and not torch.equal(after, before)


@pytest.mark.parametrize("plugin", PLUGINS)
def test_all_ranks_skip_a_step_that_overflows_on_one(plugin):
    run_ranks(2, overflow, plugin)


def resume(plugin, folder):
    config = FP8Config(error_feedback=True)
    booster, model, optimizer = unbroken = boost(plugin, config)
    train(*unbroken, range(3))
    booster.save_checkpoint(folder, 3, model, optimizer)
    expected = train(*unbroken, range(3, 6))
    for keep_residuals in (True, False):
        booster, model, optimizer = resumed = boost(plugin, config)
        assert booster.load_checkpoint(folder, model, optimizer).step == 3
        if not keep_residuals:
            model.fp8_state.load_state_dict({})
        assert torch.equal(train(*resumed, range(3, 6)), expected) == keep_residuals


@pytest.mark.parametrize("plugin", PLUGINS)
def test_error_feedback_resumes_exactly(plugin, tmp_path):
    run_ranks(3 if plugin == "ddp" else 2, resume, plugin, tmp_path)


def save(path):
    net = Net()
    seen = record_weights_in_forward(net)
    booster, model, _ = boost("fsdp", True, "bf16", net)
    model(batch())  # With no backward, the root stays gathered.
    check_only_matrices_rounded(seen, Net().state_dict())
    booster.save_model(model, path)


def test_saved_weights_are_exact(tmp_path):
    run_ranks(2, save, tmp_path / "model.pt")
    torch.testing.assert_close(torch.load(tmp_path / "model.pt"), Net().state_dict(), rtol=0, atol=0)


def packed_nans():
    class Packed(nn.Module):
        def __init__(self):
            super().__init__()
            self.net, self.hidden = Net(), IntCodes(nans, torch.float32)
            self.codes = nn.Parameter(nans.view(torch.uint8).clone(), requires_grad=False)

        def forward(self, x):
            seen.extend([self.hidden(), self.codes.clone().view(torch.int32)])
            return self.net(x)

    nans, seen = -torch.arange(1, 1601, dtype=torch.int32).view(40, 40), []
    assert nans.view(torch.float32).isnan().all()
    for casts in (None, MixedPrecision(torch.bfloat16)):
        booster = Booster(plugin=TorchFSDPPlugin(mixed_precision=casts, fp8_communication=True), mixed_precision="bf16")
        model = booster.boost(Packed())[0]
        assert model(batch()).isfinite() and model.fp8_state.bytes_saved > 0
    assert len(seen) == 4 and all(torch.equal(codes, nans) for codes in seen)

    # With fresh adapters, whose B is zero, the loss depends on the quantized base and the exact head alone.
    losses = []
    for fp8 in (False, True):
        booster, net = Booster(plugin=FSDPQLoRAPlugin(fp8_communication=fp8), mixed_precision="bf16"), Net()
        net.head.travels_exactly = True
        model = booster.boost(booster.enable_lora(net, lora_config=LoraConfig(target_modules=["up", "down"])))[0]
        losses.append(model(batch()))
    assert torch.equal(*losses) and model.fp8_state.bytes_saved > 0


def test_packed_bytes_that_spell_nan_are_gathered_exactly():
    run_ranks(2, packed_nans)


def gradients_on_a_gpu(plugin):
    results = []
    for fp8 in (False, FP8Config(parameters=False, error_feedback=True)):
        booster, model, optimizer = boost(plugin, fp8)
        booster.backward(model(batch().to(device())), optimizer)
        results.append(gradients(model))
    if dist.get_world_size() == 1:
        # One rank sends nothing, so it rounds nothing.
        torch.testing.assert_close(results[1], results[0])
    else:
        check_rounded_mean(results[1], results[0])


@pytest.mark.parametrize("plugin", PLUGINS)
def test_gradients_on_gpus(plugin, on_gpus):
    on_gpus(gradients_on_a_gpu, plugin)
