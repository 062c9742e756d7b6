"""Frozen weights that are torchao's NF4Tensors, under TorchFSDPPlugin."""

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn

from colossal_lite import Booster
from colossal_lite.distributed.shards import local, whole
from colossal_lite.plugins import TorchFSDPPlugin
from tests.ranks import relative_error, run_ranks

nf4 = pytest.importorskip("torchao.quantization.quantize_.workflows.nf4.nf4_tensor")


class Layer(nn.Module):
    def __init__(self):
        super().__init__()
        self.weight = nn.Parameter(nf4.to_nf4(torch.randn(128, 128) / 11, 64, 16), requires_grad=False)
        self.down, self.up = nn.Linear(128, 3, bias=False), nn.Linear(3, 128, bias=False)

    def forward(self, x):
        return (F.linear(x, self.weight) + self.up(self.down(x))).tanh()


def make(seed=0):
    torch.manual_seed(seed)
    model = nn.Sequential(Layer(), Layer())
    return model, torch.optim.AdamW([p for p in model.parameters() if p.requires_grad], lr=0.01)


def boosted(seed=0, precision=None, **options):
    booster = Booster(plugin=TorchFSDPPlugin(**options), mixed_precision=precision)
    return booster, *booster.boost(*make(seed))[:2]


def train(model, optimizer, steps, split=True):
    for step in steps:
        x = torch.randn(8, 128, generator=torch.Generator().manual_seed(step))
        x = x[dist.get_rank() :: dist.get_world_size()] if split else x
        (model(x) - x).square().mean().backward()
        optimizer.step()
        optimizer.zero_grad()
    return torch.cat([whole(p).flatten() for p in model.parameters() if p.requires_grad])


def _train_and_save(folder, **options):
    booster, model, optimizer = boosted(**options)
    weight = local(model.unwrap()[0].weight)
    assert isinstance(weight, nf4.NF4Tensor)
    assert weight.quantized_data.nbytes == 128 * 128 // 2 // dist.get_world_size()
    train(model, optimizer, range(2))
    booster.save_checkpoint(folder / "run", 2, model, optimizer)
    booster.save_model(model, folder / "model.pt")
    booster.save_optimizer(optimizer, folder / "optimizer.pt")
    return train(model, optimizer, range(2, 4))


def _resume(folder, **options):
    booster, model, optimizer = boosted(seed=1, **options)
    train(model, optimizer, [99])
    booster.load_checkpoint(folder / "run", model, optimizer)
    return train(model, optimizer, range(2, 4))


def _resume_from_files(folder, seed):
    booster, model, optimizer = boosted(seed)
    train(model, optimizer, [99])
    booster.load_model(model, folder / "model.pt")
    booster.load_optimizer(optimizer, folder / "optimizer.pt")
    return train(model, optimizer, range(2, 4))


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    folder = tmp_path_factory.mktemp("nf4")
    return folder, run_ranks(2, _train_and_save, folder)[0]


def test_trains_as_one_plain_process_does(saved):
    assert relative_error(saved[1], train(*make(), range(4), split=False)) < 1e-5


def test_resumes_from_a_checkpoint(saved):
    folder, expected = saved
    assert torch.equal(run_ranks(2, _resume, folder)[0], expected)
    assert relative_error(run_ranks(1, _resume, folder)[0], expected) < 1e-5


def test_resumes_from_model_and_optimizer_files(saved):
    folder, expected = saved
    assert torch.equal(run_ranks(2, _resume_from_files, folder, seed=0)[0], expected)
    # The file has dense weights. Where the model's differ, they are quantized again, which rounds the scales.
    assert relative_error(run_ranks(2, _resume_from_files, folder, seed=1)[0], expected) < 1e-3


def test_trains_and_resumes_with_mixed_precision_and_fp8(saved, tmp_path):
    options = {"precision": "bf16", "fp8_communication": True}
    trained = run_ranks(2, _train_and_save, tmp_path, **options)[0]
    assert relative_error(trained, saved[1]) < 0.05
    assert torch.equal(run_ranks(2, _resume, tmp_path, **options)[0], trained)
