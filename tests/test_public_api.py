"""The names that outside programs are written against, and the small classes and checks among them."""

import inspect
import ipaddress
import os
import pkgutil
import random
import sys
import warnings
from pathlib import Path

import numpy as np
import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.fsdp import MixedPrecision, ShardingStrategy
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DataLoader, DistributedSampler

import colossal_lite
from colossal_lite import Booster, testing
from colossal_lite.accelerator import get_accelerator
from colossal_lite.checkpoint_io import GeneralCheckpointIO
from colossal_lite.cluster import DistCoordinator
from colossal_lite.interface import ModelWrapper, OptimizerWrapper
from colossal_lite.plugins import DPPluginBase, FSDPQLoRAPlugin, Plugin, TorchDDPPlugin, TorchFSDPPlugin
from colossal_lite.plugins.base import synchronize_batch_norms
from colossal_lite.quantization import BnbQuantizationConfig
from tests.ranks import process_index, run_ranks, run_unlaunched

EXPORTS = {
    "": "Booster launch launch_from_openmpi launch_from_slurm launch_from_torch",
    "accelerator": "get_accelerator",
    "booster": "Booster",
    "checkpoint_io": "CheckpointIO GeneralCheckpointIO",
    "cluster": "DistCoordinator",
    "interface": "ModelWrapper OptimizerWrapper",
    "optim": "Adam Adam8bit Adam32bit AdamW8bit AnalysisAdam",
    "plugins": "DPPluginBase FSDPQLoRAPlugin Plugin TorchDDPPlugin TorchFSDPPlugin",
    "quantization": "BnbQuantizationConfig FP8Config IntCodes Linear4bit Linear8bit fp8 quantize_model utils",
    "quantization.fp8": "all_gather_fp8 all_reduce_fp8 cast_from_fp8 cast_to_fp8 reduce_scatter_fp8 "
    "fp8_compress_ddp_grad_comm_hook_async fp8_compress_ddp_grad_comm_hook_sync fp8_compress_fsdp_grad_comm_hook "
    "fp8_compress_fsdp_params_comm_hook",
    "quantization.utils": "patch_fsdp_params_comm_hook",
    "testing": "free_port parameterize rerun_if_address_is_in_use spawn",
}

LAUNCH = "backend='nccl', seed=1024, verbose=True, *, timeout=1800"
SHARDING = "shard=False, gather_dtensor=True, prefix=None, size_per_shard=1024"
STATE = "model, optimizer=None, lr_scheduler=None, dataloader=None"
FIVE = "model, optimizer=None, criterion=None, dataloader=None, lr_scheduler=None"
LORA = "model, pretrained_dir=None, lora_config=None, bnb_quantization_config=None"
ADAM = "params, lr=1e-3, betas=(0.9, 0.999), eps=1e-8"
FP8 = "group=None, fp8_format='e4m3'"
FSDP = (
    "process_group=None, sharding_strategy=None, cpu_offload=None, auto_wrap_policy=None, backward_prefetch=None, "
    "mixed_precision=None, ignored_modules=None, param_init_fn=None, sync_module_states=False, "
    "fp8_communication=False, *, shard_size=None, reshard_after_forward=True"
)
SAVING = {
    "save_model": f"model, checkpoint, {SHARDING}, use_safetensors=False, use_async=False",
    "load_model": "model, checkpoint, strict=True, low_cpu_mem_mode=True, num_threads=1",
    "save_optimizer": f"optimizer, checkpoint, {SHARDING}, use_async=False",
    "load_optimizer": "optimizer, checkpoint, low_cpu_mem_mode=True, num_threads=1",
    "save_lr_scheduler": "lr_scheduler, checkpoint",
    "load_lr_scheduler": "lr_scheduler, checkpoint",
    "save_lora_as_pretrained": "model, checkpoint, use_safetensors=False",
    "save_merged_as_pretrained": "model, directory, *, dtype=None",
    "save_checkpoint": f"root, step, {STATE}, *, extra=None, keep_last=None, use_async=False",
    "load_checkpoint": f"root, {STATE}, *, step=None",
    "wait_for_saves": "",
}
PLUGIN = {
    "configure": FIVE,
    "get_checkpoint_io": "",
    "no_sync": "model, optimizer=None",
    "enable_lora": LORA,
    **dict.fromkeys(("support_no_sync", "support_lora", "supported_precisions", "supported_devices"), ""),
    **dict.fromkeys(("control_precision", "control_device", "control_checkpoint_io"), ""),
}
DP_PLUGIN = PLUGIN | {
    "prepare_dataloader": "dataset, batch_size, shuffle=False, seed=1024, drop_last=False, pin_memory=False, "
    "num_workers=0, distributed_sampler_cls=None, *, evaluation=False, **kwargs"
}
CALLS = {
    "launch": "rank, world_size, host, port, backend='nccl', local_rank=None, seed=1024, verbose=True, *, timeout=1800",
    "launch_from_torch": LAUNCH,
    "launch_from_slurm": f"host, port, {LAUNCH}",
    "launch_from_openmpi": f"host, port, {LAUNCH}",
    "booster.Booster": "device=None, mixed_precision=None, plugin=None, *, activation_checkpointing=False, "
    "fused_loss=False, compile=False",
    "plugins.TorchDDPPlugin": "broadcast_buffers=True, bucket_cap_mb=25, find_unused_parameters=False, "
    "check_reduction=False, gradient_as_bucket_view=False, static_graph=False, fp8_communication=False",
    "plugins.TorchFSDPPlugin": FSDP,
    "plugins.FSDPQLoRAPlugin": FSDP,
    "interface.ModelWrapper": "module",
    "interface.OptimizerWrapper": "optim",
    "cluster.DistCoordinator": "",
    "accelerator.get_accelerator": "",
    "checkpoint_io.CheckpointIO": "process_group=None",
    "checkpoint_io.GeneralCheckpointIO": "",
    "quantization.BnbQuantizationConfig": "load_in_8bit=False, llm_int8_threshold=6.0, load_in_4bit=False, "
    "bnb_4bit_quant_type='fp4', bnb_4bit_use_double_quant=False, bnb_4bit_compute_dtype='auto', torch_dtype=None, "
    "skip_modules=None, keep_in_fp32_modules=None",
    "quantization.quantize_model": "model, bnb_quantization_config",
    "quantization.FP8Config": "format='e4m3', block_size=256, gradients=True, parameters=True, error_feedback=False",
    "quantization.IntCodes": "codes, storage_dtype=torch.float64",
    "quantization.fp8.cast_to_fp8": "inp, fp8_format='e4m3', per_channel_scale=False",
    "quantization.fp8.cast_from_fp8": "inp, scale_inv, ret_type, per_channel_scale=False",
    "quantization.fp8.all_reduce_fp8": "tensor, fp8_format='e4m3', op=dist.ReduceOp.SUM, group=None, async_op=False",
    "quantization.fp8.reduce_scatter_fp8": f"output, input_list, {FP8}, async_op=False",
    "quantization.fp8.all_gather_fp8": f"output_list, input_, {FP8}, async_op=False",
    "quantization.fp8.fp8_compress_ddp_grad_comm_hook_async": "process_group, bucket, fp8_format='e4m3'",
    "quantization.fp8.fp8_compress_ddp_grad_comm_hook_sync": "process_group, bucket, fp8_format='e4m3'",
    "quantization.fp8.fp8_compress_fsdp_grad_comm_hook": f"state, unsharded_gradient, sharded_gradient=None, {FP8}",
    "quantization.fp8.fp8_compress_fsdp_params_comm_hook": "state, padded_unsharded_flat_param, sharded_flat_param, "
    + FP8,
    "quantization.utils.patch_fsdp_params_comm_hook": "",
    "optim.Adam": f"{ADAM}, weight_decay=0, optim_bits=32, min_8bit_size=4096, percentile_clipping=100",
    "optim.Adam8bit": f"{ADAM}, weight_decay=0",
    "optim.Adam32bit": f"{ADAM}, weight_decay=0",
    "optim.AdamW8bit": f"{ADAM}, weight_decay=1e-2",
    "optim.AnalysisAdam": f"{ADAM}, weight_decay=0, *, bnb_analysis='dynamic-blockwise', savedir=None",
    "testing.spawn": "func, nprocs=1, **kwargs",
    "testing.parameterize": "argument, values",
    "testing.rerun_if_address_is_in_use": "",
    "testing.free_port": "",
}
METHODS = {
    "booster.Booster": SAVING
    | {
        "boost": FIVE,
        "backward": "loss, optimizer",
        "no_sync": "model=None, optimizer=None",
        "enable_lora": f"{LORA}, quantize=False",
    },
    "checkpoint_io.CheckpointIO": SAVING,
    "checkpoint_io.GeneralCheckpointIO": SAVING,
    "plugins.Plugin": PLUGIN,
    "plugins.DPPluginBase": DP_PLUGIN,
    "plugins.TorchDDPPlugin": DP_PLUGIN,
    "plugins.TorchFSDPPlugin": DP_PLUGIN,
    "plugins.FSDPQLoRAPlugin": DP_PLUGIN,
    "interface.ModelWrapper": {"unwrap": ""},
    "interface.OptimizerWrapper": {
        **dict.fromkeys(("step", "state_dict", "unwrap"), ""),
        "zero_grad": "set_to_none=True",
        "add_param_group": "param_group",
        "load_state_dict": "state_dict",
        "backward": "loss",
        "clip_grad_by_value": "clip_value",
        "clip_grad_by_norm": "max_norm, norm_type=2.0, error_if_nonfinite=False",
    },
    "cluster.DistCoordinator": {
        **dict.fromkeys(("is_master", "block_all", "on_master_only", "destroy"), "process_group=None"),
        "is_node_master": "",
        "print_on_master": "msg, process_group=None",
        "priority_execution": "executor_rank=0, process_group=None",
    },
}
PROMISES = CALLS | {
    f"{owner}.{name}": f"self, {arguments}" for owner, methods in METHODS.items() for name, arguments in methods.items()
}


def resolve(path):
    return pkgutil.resolve_name(f"colossal_lite:{path}")


def broken_promises(function, promise):
    """The arguments that would break a caller. Optional ones may be added after the promised ones."""
    promised = inspect.signature(eval(f"lambda {promise}: None")).parameters
    actual = inspect.signature(function).parameters
    moved = [
        p.name
        for i, p in enumerate(promised.values())
        if p.kind is p.POSITIONAL_OR_KEYWORD and p.name not in list(actual)[i : i + 1]
    ]
    changed = [
        n for n, p in promised.items() if n not in actual or (actual[n].kind, actual[n].default) != (p.kind, p.default)
    ]
    starred = (inspect.Parameter.VAR_POSITIONAL, inspect.Parameter.VAR_KEYWORD)
    required = [n for n, p in actual.items() if n not in promised and p.default is p.empty and p.kind not in starred]
    return sorted({*moved, *changed, *required})


def test_signatures():
    assert {
        path: broken for path, promise in PROMISES.items() if (broken := broken_promises(resolve(path), promise))
    } == {}


def test_the_signature_check_allows_only_optional_additions():
    assert broken_promises(lambda a, b=1, c=2, *, d=3: None, "a, b=1") == []
    assert broken_promises(lambda a, c=2, b=1: None, "a, b=1") == ["b"]
    assert broken_promises(lambda a, b=2: None, "a, b=1") == ["b"]
    assert broken_promises(lambda a, *, b=1: None, "a, b=1") == ["b"]
    assert broken_promises(lambda a, b=1, *, c: None, "a, b=1") == ["c"]


@pytest.mark.parametrize("path", EXPORTS)
def test_exports_are_listed_here_and_in_the_reference(path):
    module = resolve(path)
    assert sorted(module.__all__) == sorted(EXPORTS[path].split())
    reference = (Path(__file__).parent.parent / "docs/api.md").read_text()
    assert [name for name in module.__all__ if not hasattr(module, name) or name not in reference] == []


# Launching


def listening_addresses():
    links = {os.path.realpath(descriptor).rpartition("/")[2] for descriptor in Path("/proc/self/fd").iterdir()}
    rows = [line.split() for table in Path("/proc/self/net").glob("tcp*") for line in table.read_text().splitlines()]
    found = [row[1].partition(":")[0] for row in rows if row[3] == "0A" and f"socket:[{row[9]}]" in links]
    words = [np.frombuffer(bytes.fromhex(address), ">u4").astype("=u4") for address in found]
    return [ipaddress.ip_address(address.tobytes()) for address in words]


def join(launcher, port):
    rank = process_index()
    for name in ("GLOO_SOCKET_IFNAME", "LOCAL_RANK"):
        os.environ.pop(name, None)
    if launcher == "slurm":
        os.environ.update(SLURM_PROCID=str(rank), SLURM_NTASKS="2", SLURM_LOCALID=str(1 - rank))
        colossal_lite.launch_from_slurm("localhost", port, seed=7)
    elif launcher == "openmpi":
        names = ("OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE", "OMPI_COMM_WORLD_LOCAL_RANK")
        os.environ.update(zip(names, map(str, (rank, 2, 1 - rank)), strict=True))
        colossal_lite.launch_from_openmpi("127.0.0.1", port, seed=7)
    else:
        colossal_lite.launch(rank, 2, "localhost", port, "nccl", 1 - rank, 7)
    coordinator, total = DistCoordinator(), torch.tensor(rank + 1)
    dist.all_reduce(total)
    assert (coordinator.rank, coordinator.world_size, coordinator.local_rank) == (rank, 2, 1 - rank)
    assert (coordinator.is_master(), coordinator.is_node_master()) == (rank == 0, rank == 1)
    assert (total, dist.get_backend()) == (3, "gloo")
    assert (torch.initial_seed(), random.random()) == (7, random.Random(7).random())
    assert np.random.rand() == np.random.RandomState(7).rand()
    # Boosting makes a second group, which listens too.
    Booster(plugin=TorchFSDPPlugin()).boost(nn.Linear(2, 2))
    if sys.platform == "linux":
        assert {address.is_loopback for address in listening_addresses()} == {True}


@pytest.mark.parametrize("launcher", ["launch", "slurm", "openmpi"])
def test_launchers_join_seed_and_listen_on_loopback_only(launcher):
    run_unlaunched(2, join, launcher, testing.free_port())


def launch_under_plain_python():
    for needs_a_group in (DistCoordinator, TorchDDPPlugin, TorchFSDPPlugin, FSDPQLoRAPlugin):
        with pytest.raises(RuntimeError, match="launch_from_torch"):
            needs_a_group()
    with pytest.raises(RuntimeError, match=r"SLURM_PROCID.*srun"):
        colossal_lite.launch_from_slurm("localhost", 1)
    with pytest.raises(RuntimeError, match=r"OMPI_COMM_WORLD_RANK.*mpirun"):
        colossal_lite.launch_from_openmpi("localhost", 1)
    with pytest.raises(ValueError, match="rank 2 of 2"):
        colossal_lite.launch(2, 2, "localhost", 1)

    with warnings.catch_warnings(action="error"):
        colossal_lite.launch_from_torch()
    assert (dist.get_rank(), dist.get_world_size(), DistCoordinator().local_rank) == (0, 1, 0)
    assert all(address.is_loopback for address in (listening_addresses() if sys.platform == "linux" else ()))
    with pytest.raises(RuntimeError, match="Launch once"):
        colossal_lite.launch_from_torch()
    DistCoordinator().destroy()

    os.environ["SLURM_STEP_NUM_TASKS"] = "4"
    with pytest.warns(UserWarning, match="launch_from_slurm"):
        colossal_lite.launch_from_torch()


def test_plain_python_gives_a_group_of_one():
    run_unlaunched(1, launch_under_plain_python)


def coordinate(folder):
    coordinator, log = DistCoordinator(), folder / "log"
    with open(folder / f"printed{coordinator.rank}", "w") as sys.stdout:
        coordinator.print_on_master("hello")
    sys.stdout = sys.__stdout__
    with coordinator.priority_execution(executor_rank=1):
        assert log.exists() == (coordinator.rank != 1)
        log.touch()
    (folder / f"arrived{coordinator.rank}").touch()
    coordinator.block_all()
    assert len(list(folder.glob("arrived*"))) == 3
    return coordinator.on_master_only()(lambda number: number + 1)(4)


def test_coordinator(tmp_path):
    assert run_ranks(3, coordinate, tmp_path) == [5, None, None]
    assert [(tmp_path / f"printed{rank}").read_text() for rank in range(3)] == ["hello\n", "", ""]


def use_the_accelerator():
    accelerator = get_accelerator()
    assert (accelerator.name, accelerator.get_current_device()) == ("cpu", torch.device("cpu"))
    before = accelerator.max_memory_allocated()
    torch.ones(2**27, dtype=torch.uint8)
    accelerator.synchronize()
    accelerator.empty_cache()
    assert 2**26 < accelerator.max_memory_allocated() - before < 2**28


def test_the_accelerator_reports_peak_bytes():
    run_unlaunched(1, use_the_accelerator)


# colossal_lite.testing


def spawned(rank, world_size, port, folder):
    colossal_lite.launch(rank=rank, world_size=world_size, host="localhost", port=port, verbose=False)
    total = torch.tensor(rank + 1, device=get_accelerator().get_current_device())
    dist.all_reduce(total)
    (folder / str(rank)).write_text(str(total.item()))


def test_spawn(tmp_path):
    testing.spawn(spawned, 2, folder=tmp_path)
    assert [(tmp_path / rank).read_text() for rank in "01"] == ["3", "3"]


def test_parameterize_stacks_and_hides_its_argument():
    @testing.parameterize("a", iter([1, 2]))
    @testing.parameterize("b", "xy")
    def record(seen, a, b):
        seen.append(f"{a}{b}")

    record(seen := [])
    assert seen == ["1x", "1y", "2x", "2y"]
    assert list(inspect.signature(record).parameters) == ["seen"]


def test_only_a_taken_port_is_tried_again():
    @testing.rerun_if_address_is_in_use()
    def fail_with(messages):
        if messages:
            raise OSError(messages.pop())
        return "done"

    assert fail_with(["Address already in use"] * 2) == "done"
    with pytest.raises(OSError, match="Disk full"):
        fail_with(["Disk full"])
    with pytest.raises(OSError, match="in use"):
        fail_with(["Address already in use"] * 100)


# Booster and its wrappers


def make_model():
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(4, 6), nn.Tanh(), nn.Linear(6, 2))
    model.note = "mine"
    return model, torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9)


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


def use_the_wrappers(plugin):
    own, own_optimizer = make_model()
    names = list(own.state_dict())
    model, optimizer, *_ = Booster(plugin=plugin()).boost(own, own_optimizer)
    assert isinstance(model, ModelWrapper) and isinstance(model, nn.Sequential)
    assert model.unwrap() is own
    assert isinstance(model.module, DistributedDataParallel) if plugin is TorchDDPPlugin else model.module is own
    assert list(model.state_dict()) == list(dict(model.named_parameters())) == names
    model.note += " still"
    assert (own.note, model.eval().training, own.training) == ("mine still", False, False)

    assert isinstance(optimizer, OptimizerWrapper) and optimizer.optim is optimizer.unwrap() is own_optimizer
    assert optimizer.param_groups is own_optimizer.param_groups and optimizer.defaults["momentum"] == 0.9
    assert list(map(id, optimizer.parameters)) == list(map(id, model.parameters()))
    scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 1, gamma=0.5)
    saved = optimizer.state_dict()
    with warnings.catch_warnings(action="error"):
        optimizer.backward(model(torch.ones(1, 4)).sum())
        optimizer.step()
        scheduler.step()
    assert (own_optimizer.param_groups[0]["lr"], len(own_optimizer.state)) == (0.05, 4)
    optimizer.load_state_dict(saved)
    assert (own_optimizer.param_groups[0]["lr"], len(own_optimizer.state)) == (0.1, 0)
    optimizer.add_param_group({"params": [nn.Parameter(torch.ones(1))]})
    assert len(own_optimizer.param_groups) == 2

    optimizer.backward(model(torch.full((1, 4), torch.nan if dist.get_rank() else 1.0)).sum())
    with pytest.raises(RuntimeError, match="non-finite"):
        optimizer.clip_grad_by_norm(1.0, error_if_nonfinite=True)


@pytest.mark.parametrize("plugin", [TorchDDPPlugin, TorchFSDPPlugin])
def test_the_wrappers_stand_in_for_model_and_optimizer(plugin):
    run_ranks(2, use_the_wrappers, plugin)


class NormAndActivation(nn.BatchNorm1d):
    def forward(self, x):
        return super().forward(x).relu()


def test_synchronizing_batch_norms_keeps_the_models_function_and_parameters():
    shared = nn.BatchNorm1d(3)
    model, x = nn.Sequential(shared, NormAndActivation(3), shared).eval(), torch.randn(8, 3)
    expected, parameters = model(x), list(map(id, model.parameters()))
    model = synchronize_batch_norms(model, None)
    assert list(map(type, model)) == [nn.SyncBatchNorm, NormAndActivation, nn.SyncBatchNorm]
    assert list(map(id, model.parameters())) == parameters
    assert torch.equal(model(x), expected)
    assert type(synchronize_batch_norms(nn.BatchNorm3d(2), None)) is nn.SyncBatchNorm


class Backwards(DistributedSampler):
    def __iter__(self):
        return reversed(list(super().__iter__()))


def load_with_a_sampler_class():
    loader = DPPluginBase().prepare_dataloader(range(8), 2, distributed_sampler_cls=Backwards, collate_fn=list)
    assert isinstance(loader, DataLoader) and isinstance(loader.sampler, Backwards)
    return list(loader)


def test_prepare_dataloader_takes_a_sampler_class_and_loader_options():
    assert run_ranks(2, load_with_a_sampler_class) == [[[6, 4], [2, 0]], [[7, 5], [3, 1]]]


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
