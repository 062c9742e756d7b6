"""The stored checkpoint of format 1 opens."""

import shutil
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from safetensors.torch import load_file

from colossal_lite.interface import precision
from tests.checkpoint_io.common import rounding_another_way
from tests.models import (
    Net,
    adamw,
    assert_close,
    boosted,
    fill_with_junk,
    lora,
    nf4,
    train,
    weights,
)
from tests.ranks import run_ranks

FORMAT_1 = Path(__file__).parent.parent / "format_1"


def stored_base():
    base = Net()
    base.load_state_dict(load_file(FORMAT_1 / "base.safetensors"))
    return base


def continue_format_1(root, **options):
    """The stored run: QLoRA on two CPU ranks, saved after three steps."""
    base = stored_base()
    booster, model, optimizer = boosted("fsdp-qlora", base, adamw, lora(None, modules_to_save=["head"]), **options)
    scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 2, 0.5)
    loader = booster.plugin.prepare_dataloader(range(12), 2 // dist.get_world_size())
    fill_with_junk(model, only_trainable=True)
    resumed = booster.load_checkpoint(root, model, optimizer, scheduler, loader)
    assert (resumed.step, resumed.extra, next(iter(loader))[0]) == (3, {"note": "format 1"}, 6 + dist.get_rank())
    return weights(model), weights(train(model, optimizer, "net", range(3, 5), scheduler))


@pytest.mark.parametrize("ranks", [1, 2])
def test_a_stored_checkpoint_of_format_1_opens(ranks, tmp_path):
    shutil.copytree(FORMAT_1, tmp_path / "root")
    start, actual = run_ranks(ranks, continue_format_1, tmp_path / "root")[0]
    expected = load_file(FORMAT_1 / "two_steps_later.safetensors")
    assert_close(actual, {name: expected[name] for name in actual}, 1e-4, start)


def format_1_on_a_gpu_without_bf16(root):
    precision.native_dtypes = lambda: [torch.float16, torch.float32]
    with rounding_another_way(), pytest.warns(UserWarning, match="taken to be the same base"):
        continue_format_1(root)
    with pytest.warns(UserWarning, match="began in fp32 and stays in it"):
        return continue_format_1(root, mixed_precision="auto")


def test_a_stored_checkpoint_moves_to_a_gpu_and_keeps_its_precision():
    start, actual = run_ranks(1, format_1_on_a_gpu_without_bf16, FORMAT_1, gpu="fake")[0]
    expected = load_file(FORMAT_1 / "two_steps_later.safetensors")
    assert_close(actual, {name: expected[name] for name in actual}, 1e-4, start)
    with rounding_another_way(), pytest.raises(RuntimeError, match="another base"):
        booster, model, _ = boosted(None, stored_base(), adamw, lora(None, modules_to_save=["head"]), nf4())
        booster.load_checkpoint(FORMAT_1, model)
