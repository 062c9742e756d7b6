"""Parameters with given gradients, so that optimizers can be compared without a model's rounding in between."""

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor

from colossal_lite.distributed.shards import laid_out_like, local_region, whole

# On 2 and 3 ranks, the shards of "aligned" end on a block's edge, and "one_row" leaves ranks with nothing.
SHAPES = {"aligned": (24, 256), "uneven": (67, 101), "one_row": (1, 5000), "small": (7,)}


def make_weights(shapes=SHAPES, dtype=torch.float32, device="cpu"):
    generator = torch.Generator().manual_seed(0)
    return nn.ParameterDict(
        [(name, torch.randn(shape, generator=generator).to(device, dtype)) for name, shape in shapes.items()]
    )


def shard(weights, mesh_shape=None, **options):
    mesh_shape = mesh_shape or (dist.get_world_size(),)
    device = next(weights.parameters()).device.type
    mesh = init_device_mesh(device, mesh_shape, mesh_dim_names=("replicate", "shard")[-len(mesh_shape) :])
    holder = nn.Module()
    holder.weights = weights
    fully_shard(holder, mesh=mesh, **options)
    return weights


def like(parameter, tensor):
    if isinstance(parameter, DTensor):
        return laid_out_like(parameter, tensor[local_region(parameter)].clone())
    return tensor


def set_gradients(weights, step, scale=1.0):
    generator = torch.Generator().manual_seed(100 + step)
    for parameter in weights.parameters():
        gradient = torch.randn(parameter.shape, generator=generator) + 0.3
        # Sizes vary along the tensor, so that taking another block's scale shows.
        gradient *= torch.logspace(-1, 1, parameter.numel()).view(parameter.shape) * scale
        parameter.grad = like(parameter, gradient.to(parameter.device, parameter.dtype))


def train(weights, optimizer, steps, scales=None):
    for step in steps:
        set_gradients(weights, step, 1.0 if scales is None else scales[step])
        optimizer.step()
    return values(weights)


def values(weights):
    return {name: whole(parameter).cpu().clone() for name, parameter in weights.named_parameters()}


def saved_state(optimizer):
    """What a checkpoint holds: whole tensors on the CPU."""
    saved = optimizer.state_dict()
    state = {
        key: {name: whole(value).cpu().clone() if torch.is_tensor(value) else value for name, value in entry.items()}
        for key, entry in saved["state"].items()
    }
    return {"state": state, "param_groups": saved["param_groups"]}


def load_state(optimizer, saved):
    """As a checkpoint does: each tensor of its parameter's shape arrives laid out like that parameter."""
    parameters = [parameter for group in optimizer.param_groups for parameter in group["params"]]
    state = {
        key: {
            name: like(parameters[key], value) if getattr(value, "shape", None) == parameters[key].shape else value
            for name, value in entry.items()
        }
        for key, entry in saved["state"].items()
    }
    optimizer.load_state_dict(saved | {"state": state})


def assert_identical(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=0, atol=0, equal_nan=True)
