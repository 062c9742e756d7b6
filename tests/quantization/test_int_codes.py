import copy

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import FullyShardedDataParallel, MixedPrecision, fully_shard
from torch.distributed.fsdp.wrap import ModuleWrapPolicy

from colossal_lite import Booster
from colossal_lite.distributed.shards import local
from colossal_lite.plugins import FSDPQLoRAPlugin, TorchDDPPlugin, TorchFSDPPlugin
from colossal_lite.quantization import IntCodes
from examples import int8_codes
from tests.ranks import run_ranks

STORAGE_DTYPES = [torch.float64, torch.float32, torch.float16, torch.bfloat16]


def awkward_bytes():
    """Random bytes, after signalling and quiet NaNs of every float format. Their number is prime."""
    nans = [torch.tensor([0x7FF0_0000_0000_0001, -1]), torch.tensor([0x7F80_0001] * 2, dtype=torch.int32)]
    nans.append(torch.tensor([0x7C01, 0x7F81], dtype=torch.int16))
    noise = torch.randint(256, (981,), dtype=torch.uint8, generator=torch.Generator().manual_seed(0))
    return torch.cat([*(nan.view(torch.uint8) for nan in nans), noise])


class Network(nn.Module):
    def __init__(self, storage_dtype=torch.float64):
        super().__init__()
        self.codes = IntCodes(awkward_bytes(), storage_dtype)
        self.tiny = IntCodes(torch.tensor(-3, dtype=torch.int8), storage_dtype)  # Leaves rank 1 with nothing.
        self.linear = nn.Linear(5, 5)

    def forward(self, x):
        self.seen = self.codes(), self.tiny()
        return (self.linear(x) * self.seen[0][-5:] * self.seen[1]).square().mean()


def assert_intact(network):
    assert torch.equal(network.seen[0], awkward_bytes())
    assert network.seen[1] == -3


@pytest.mark.parametrize("storage_dtype", STORAGE_DTYPES)
def test_returns_any_integer_tensor_unchanged(storage_dtype):
    dtypes = [torch.int8, torch.uint8, torch.int16, torch.uint16, torch.int32, torch.int64, torch.bool]
    for dtype in dtypes:
        numbers = torch.randint(-(2**62), 2**62, (7, 3)).to(dtype)
        for codes in (numbers, numbers.T, numbers[0, 0], numbers[:0], numbers[:1].expand(5, 3)):
            module = IntCodes(codes, storage_dtype)
            module().zero_()
            torch.testing.assert_close(module(), codes, rtol=0, atol=0)
            (parameter,) = module.parameters()
            assert parameter.dtype == storage_dtype and not parameter.requires_grad
            assert parameter.nbytes <= codes.nbytes + storage_dtype.itemsize


@pytest.mark.parametrize("storage_dtype", STORAGE_DTYPES)
def test_casting_and_copying_the_model_keep_the_bits(storage_dtype):
    network = Network(storage_dtype)
    assert network.codes.packed.isnan().any()
    network = copy.deepcopy(network.half().float().type(torch.float16).double().to("cpu", torch.bfloat16))
    assert network.linear.weight.dtype == torch.bfloat16
    assert torch.equal(network.codes(), awkward_bytes())

    saved = network.state_dict()
    assert network.to("meta", torch.float32).codes.packed.is_meta
    network.to_empty(device="cpu").load_state_dict(saved)
    assert torch.equal(network.codes(), awkward_bytes())


def test_bad_input_and_casts_from_outside_are_refused():
    with pytest.raises(TypeError, match="integer tensor"):
        IntCodes(torch.ones(3))
    with pytest.raises(ValueError, match="storage_dtype"):
        IntCodes(torch.arange(3), torch.int32)
    module = IntCodes(torch.arange(3))
    with pytest.raises(RuntimeError, match="without casting"):
        module.load_state_dict({"packed": module.packed.float()})
    module.packed.data = module.packed.float()
    with pytest.raises(RuntimeError, match="destroys the codes"):
        module()


def _check_torch_wrappers():
    x, cpu = torch.full((2, 5), dist.get_rank() + 1.0), torch.device("cpu")
    own_units = {"auto_wrap_policy": ModuleWrapPolicy([IntCodes]), "device_id": cpu}
    spared = MixedPrecision(param_dtype=torch.bfloat16, _module_classes_to_ignore=[IntCodes])
    cases = [(dtype, own_units) for dtype in STORAGE_DTYPES]
    cases += [(torch.float64, own_units | {"mixed_precision": spared})]
    cases += [(torch.float32, {"use_orig_params": True, "device_id": cpu})]
    for storage_dtype, options in cases:
        network = Network(storage_dtype)
        wrapped = FullyShardedDataParallel(network, **options)
        assert sum(parameter.nbytes for parameter in wrapped.parameters()) < 0.6 * (1009 + 120)
        for _ in range(2):
            wrapped(x).backward()
            assert_intact(network)

    with pytest.raises(RuntimeError, match="_module_classes_to_ignore"):
        FullyShardedDataParallel(Network(), mixed_precision=MixedPrecision(torch.bfloat16), **own_units)(x)

    mesh = init_device_mesh("cpu", (2,))
    for storage_dtype in STORAGE_DTYPES:
        network = Network(storage_dtype)
        fully_shard(network.codes, mesh=mesh)
        fully_shard(network, mesh=mesh).bfloat16()(x.bfloat16()).backward()
        assert_intact(network)


def test_bits_survive_both_of_torchs_fsdps():
    run_ranks(2, _check_torch_wrappers)


def _check_booster(folder, storage_dtype):
    casting = {"mixed_precision": MixedPrecision(param_dtype=torch.bfloat16)}
    cases = [(TorchDDPPlugin, {}, "bf16"), (TorchFSDPPlugin, {}, "bf16"), (TorchFSDPPlugin, {}, None)]
    cases += [(FSDPQLoRAPlugin, {}, "fp16"), (TorchFSDPPlugin, casting, None)]
    x = torch.full((2, 5), dist.get_rank() + 1.0) / 100
    for index, (plugin, options, precision) in enumerate(cases):
        booster = Booster(plugin=plugin(fp8_communication=True, **options), mixed_precision=precision)
        network = Network(storage_dtype)
        model, optimizer, *_ = booster.boost(network, torch.optim.AdamW(network.parameters()))
        for _ in range(2):
            booster.backward(model(x), optimizer)
            optimizer.step()
            optimizer.zero_grad()
            assert_intact(network)
        assert (local(network.codes.packed).nbytes < 600) == (plugin is not TorchDDPPlugin)

        booster.save_checkpoint(folder / "run", index, model)
        booster.save_model(model, folder / "model.safetensors", use_safetensors=True)
        local(network.codes.packed).zero_()
        booster.load_checkpoint(folder / "run", model)
        booster.backward(model(x), optimizer)
        assert_intact(network)
        local(network.codes.packed).zero_()
        booster.load_model(model, folder / "model.safetensors")
        model(x)
        assert_intact(network)


@pytest.mark.parametrize("storage_dtype", [torch.float64, torch.float32, torch.bfloat16])
def test_bits_survive_the_plugins_with_mixed_precision_fp8_and_checkpoints(tmp_path, storage_dtype):
    run_ranks(2, _check_booster, tmp_path, storage_dtype)


def test_the_example_learns_as_one_plain_process_does():
    model, teacher = int8_codes.make_task()
    model, teacher = model.cpu(), teacher.cpu()
    optimizer, generator, expected = int8_codes.make_optimizer(model), torch.Generator().manual_seed(1), []
    for _ in range(20):
        x = torch.randn(int8_codes.SAMPLES_PER_STEP, int8_codes.WIDTH, generator=generator)
        loss = (model(x) - teacher(x)).square().mean()
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        expected.append(loss.item())
    assert expected[-1] < expected[0] / 2
    losses = run_ranks(2, int8_codes.main, ["--steps", "20"])[0]
    assert losses["FullyShardedDataParallel"] == pytest.approx(expected, rel=1e-4)
    assert losses["Booster"] == pytest.approx(expected, rel=1e-4)
