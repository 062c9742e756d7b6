"""The wrappers stand in for the model and the optimizer."""

import warnings

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel

from colossal_lite import Booster
from colossal_lite.interface import ModelWrapper, OptimizerWrapper
from colossal_lite.plugins import TorchDDPPlugin, TorchFSDPPlugin
from tests.models import make_model
from tests.ranks import run_ranks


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
