import pytest
import torch
import torch.distributed as dist
from torch.distributed.fsdp import FullyShardedDataParallel as FSDP
from torch.distributed.fsdp import MixedPrecision, ShardingStrategy
from torch.distributed.fsdp._flat_param import FlatParamHandle
from torch.distributed.fsdp.wrap import ModuleWrapPolicy

from colossal_lite.quantization.fp8 import fp8_compress_fsdp_grad_comm_hook, fp8_compress_fsdp_params_comm_hook
from colossal_lite.quantization.utils import patch_fsdp_params_comm_hook
from tests.comm.models import (
    Block,
    Net,
    batch,
    check_only_matrices_rounded,
    check_rounded_mean,
    gradients,
    record_weights_in_forward,
    reference_gradients,
)
from tests.ranks import relative_error, run_ranks


def wrap(model, **options):
    return FSDP(model, auto_wrap_policy=ModuleWrapPolicy({Block}), device_id=torch.device("cpu"), **options)


def gradient_hook():
    for strategy in (ShardingStrategy.FULL_SHARD, ShardingStrategy.SHARD_GRAD_OP, ShardingStrategy.NO_SHARD):
        model = wrap(Net(), sharding_strategy=strategy, use_orig_params=True)
        model.register_comm_hook(None, fp8_compress_fsdp_grad_comm_hook)
        model(batch()).backward()
        with FSDP.summon_full_params(model, with_grads=True):
            check_rounded_mean(gradients(model), reference_gradients())


def test_the_gradient_hook_averages():
    run_ranks(3, gradient_hook)


def parameter_hook():
    patch_fsdp_params_comm_hook()
    patch_fsdp_params_comm_hook()
    originals = Net().state_dict()
    for options in ({}, {"use_orig_params": True}, {"mixed_precision": MixedPrecision(torch.bfloat16)}):
        net = Net()
        seen = record_weights_in_forward(net)
        model = wrap(net, **options)
        model.register_params_comm_hook(None, fp8_compress_fsdp_params_comm_hook)
        for _ in range(2):
            model(batch()).backward()
            model(batch())  # With no backward, the root stays gathered.
            check_only_matrices_rounded(seen, originals)
            with FSDP.summon_full_params(model):
                assert torch.equal(net.head.weight, originals["head.weight"])
            model(batch())
            assert all(torch.equal(value, originals[name]) for name, value in model.state_dict().items())

    with pytest.raises(RuntimeError, match="already has"):
        model.register_params_comm_hook(None, fp8_compress_fsdp_params_comm_hook)
    with pytest.raises(TypeError, match=r"\(state, hook\)"):
        model.register_params_comm_hook(fp8_compress_fsdp_params_comm_hook, None)
    assert torch.equal(wrap(Net())(batch()), Net()(batch()))


def test_the_parameter_hook_reaches_nested_units_and_no_saved_weight():
    run_ranks(3, parameter_hook)


def on_a_subgroup():
    group = dist.new_group([0, 1])
    if dist.get_rank() == 2:
        return
    patch_fsdp_params_comm_hook()
    model = wrap(Net(), process_group=group)
    model.register_params_comm_hook(None, fp8_compress_fsdp_params_comm_hook)
    model.register_comm_hook(group, fp8_compress_fsdp_grad_comm_hook)
    stock = wrap(Net(), process_group=group)
    for each in (model, stock):
        each(batch()).backward()
    check_rounded_mean(gradients(model), gradients(stock), bound=0.09)
    with pytest.raises(ValueError, match="process group as its state"):
        fp8_compress_fsdp_grad_comm_hook(None, torch.ones(8), torch.ones(4))

    whole = torch.arange(1000.0)
    gathered = torch.empty(1000)
    fp8_compress_fsdp_params_comm_hook(None, gathered, whole.chunk(2)[dist.get_rank()], group=group)
    assert 0.01 < relative_error(gathered, whole) < 0.03


def test_hooks_on_a_subgroup():
    run_ranks(3, on_a_subgroup)


def test_the_patch_refuses_a_torch_that_it_does_not_know(monkeypatch):
    monkeypatch.setattr(FlatParamHandle, "_all_gather_flat_param", lambda self, other: None)
    with pytest.raises(RuntimeError, match=r"_all_gather_flat_param.*TorchFSDPPlugin"):
        patch_fsdp_params_comm_hook()
