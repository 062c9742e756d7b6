import torch
import torch.distributed as dist
from torch import nn

from colossal_lite.distributed.shards import whole
from tests.ranks import relative_error

WIDTH = 96


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm, self.up, self.down = nn.LayerNorm(WIDTH), nn.Linear(WIDTH, 301), nn.Linear(301, WIDTH)
        nn.init.normal_(self.norm.weight, 1, 0.1)

    def forward(self, x):
        return x + self.down(self.up(self.norm(x)).tanh())


class Net(nn.Module):
    _no_split_modules = ("Block",)

    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.blocks, self.head = nn.Sequential(Block(), Block()), nn.Linear(WIDTH, 200)

    def forward(self, x):
        return self.head(self.blocks(x)).float().square().mean()


def batch(step=0, rank=None):
    rank = dist.get_rank() if rank is None else rank
    return torch.randn(8, WIDTH, generator=torch.Generator().manual_seed(100 * step + rank))


def gradients(model):
    return [whole(parameter.grad).clone() for parameter in model.parameters() if parameter.requires_grad]


def reference_gradients(steps=(0,)):
    model = Net()
    for step in steps:
        model(torch.cat([batch(step, rank) for rank in range(dist.get_world_size())])).backward()
    return gradients(model)


def joined(tensors):
    return torch.cat([tensor.detach().flatten() for tensor in tensors])


def check_rounded_mean(actual, expected, bound=0.045):
    """Close to the mean in each parameter, and far enough from it to have been rounded."""
    for ours, theirs in zip(actual, expected, strict=True):
        assert relative_error(ours, theirs) < bound
    assert relative_error(joined(actual), joined(expected)) > 0.005
    assert abs(joined(actual).float().norm() / joined(expected).norm() - 1) < 0.01


def check_same_on_all_ranks(tensor):
    first = tensor.clone()
    dist.broadcast(first, 0)
    assert torch.equal(tensor, first)


def record_weights_in_forward(model):
    """Returns a dict that each forward fills with the values that it computed with."""
    seen = {}
    for prefix, module in model.named_modules():
        names = [name for name, _ in module.named_parameters(recurse=False)]

        def record(module, inputs, prefix=prefix, names=names):
            seen.update({f"{prefix}.{name}": getattr(module, name).detach().clone() for name in names})

        if names:
            module.register_forward_pre_hook(record)
    return seen


def check_only_matrices_rounded(seen, originals):
    assert seen.keys() == originals.keys()
    for name, value in seen.items():
        check_same_on_all_ranks(value)
        if value.ndim == 2:
            assert 0.01 < relative_error(value, originals[name]) < 0.03, name
        else:
            assert torch.equal(value, originals[name].to(value.dtype)), name
