"""Loss scaling, and the precision that "auto" comes to."""

import math

import pytest
import torch
import torch.distributed as dist
from torch import nn

from colossal_lite import Booster
from colossal_lite.interface import precision
from tests.models import (
    assert_identical,
    boosted,
    every_plugin,
    global_batch,
    loss_of,
    own_part,
    tiny,
    train,
    weights,
)
from tests.ranks import relative_error, run_ranks


def overflowing(plugin):
    booster, model, optimizer = boosted(plugin, tiny(), mixed_precision="fp16")
    start, loss = weights(model), loss_of(model, own_part(global_batch("llama", 0)))
    booster.backward(loss * (1e30 if dist.get_rank() == 1 else 1), optimizer)
    optimizer.step()
    optimizer.zero_grad()
    assert_identical(weights(model), start)
    assert optimizer._loss_scale.value == 2**15
    booster.backward(loss_of(model, own_part(global_batch("llama", 0))), optimizer)
    norm = optimizer.clip_grad_by_norm(math.inf)
    _, exact, optimizer = boosted(plugin, tiny())
    loss_of(exact, own_part(global_batch("llama", 0))).backward()
    assert relative_error(norm, optimizer.clip_grad_by_norm(math.inf)) < 0.01


@every_plugin
def test_an_overflow_on_one_rank_skips_the_step_on_all(plugin):
    run_ranks(2, overflowing, plugin)


def test_a_16_bit_weight_unfrozen_after_boost_is_refused():
    model = nn.Linear(2, 2).bfloat16()
    model.bias.requires_grad_(False)
    model, optimizer, *_ = Booster(mixed_precision="bf16").boost(model, torch.optim.SGD(model.parameters()))
    model.bias.requires_grad_(True)
    model(torch.ones(2)).sum().backward()
    with pytest.raises(RuntimeError, match="unfrozen after boost"):
        optimizer.step()


def test_auto_is_fp16_on_a_gpu_without_bf16(monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    for has_bf16, expected in ((False, "fp16"), (True, "bf16")):
        monkeypatch.setattr(torch.cuda, "is_bf16_supported", lambda including_emulation, has=has_bf16: has)
        assert Booster(mixed_precision="auto").precision == expected


NATIVE = {
    "T4": [torch.float16, torch.float32],
    "A100": [torch.bfloat16, torch.float16, torch.float32],
    "CPU": [torch.float32],
}


def run_on(machine, mixed_precision, dtype, root, save):
    precision.native_dtypes = lambda: NATIVE[machine]
    booster, model, optimizer = boosted("fsdp-qlora", tiny().to(dtype), mixed_precision=mixed_precision)
    if save:
        booster.save_checkpoint(root, 2, train(model, optimizer, "llama", range(2)), optimizer)
    else:
        booster.load_checkpoint(root, model, optimizer)
    return booster.precision, optimizer._loss_scale, weights(train(model, optimizer, "llama", range(2, 4)))


def moved_between_machines(folder):
    for dtype in (torch.float16, torch.bfloat16):
        for first, second, expected in (("T4", "A100", "fp16"), ("CPU", "T4", "fp32"), ("CPU", "A100", "fp32")):
            root = folder / f"{dtype} {first} {second}"
            unbroken = run_on(first, "auto", dtype, root, save=True)
            with pytest.warns(UserWarning, match=f"began in {expected} and stays"):
                resumed = run_on(second, "auto", dtype, root, save=False)
            explicit = run_on(second, expected, dtype, root, save=False)
            for run in (resumed, explicit):
                assert run[:2] == unbroken[:2] and run[0] == expected
                assert_identical(run[2], unbroken[2])
    run_on("A100", "auto", torch.bfloat16, folder / "bf16", save=True)
    with pytest.warns(UserWarning, match="can only emulate"):
        assert run_on("T4", "auto", torch.bfloat16, folder / "bf16", save=False)[:2] == ("fp32", None)
    assert run_on("T4", "fp16", torch.bfloat16, folder / "bf16", save=False)[0] == "fp16"


def test_under_auto_a_run_resumes_in_the_precision_that_it_began_in(tmp_path):
    run_ranks(2, moved_between_machines, tmp_path)
