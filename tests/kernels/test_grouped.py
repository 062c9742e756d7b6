"""The grouped product against a loop over the experts."""

import itertools

import pytest
import torch

from colossal_lite.kernels import grouped
from colossal_lite.kernels.linear import StoredWeight
from colossal_lite.quantization.formats import WeightFormat
from tests.experts.common import fresh_memory_is_nan
from tests.models import device
from tests.ranks import relative_error

COUNTS = [0, 5, 1, 0, 0, 0, 0, 0, 0, 0, 0, 7, 2, 0, 3, 0, 0, 0, 0, 4, 0]


def groups_of(counts, place="cpu"):
    return grouped.Groups(torch.tensor(counts).cumsum(0).int().to(place), len(counts), 0, "cpu")


def plain(rows, stack, counts, flip):
    return torch.cat([part @ (w.T if flip else w) for part, w in zip(rows.split(counts), stack, strict=True)])


def results(function, *inputs, create_graph=False):
    outputs = function(*inputs)
    grad = torch.arange(outputs.numel()).sin().view(outputs.shape).to(outputs)
    grads = torch.autograd.grad(outputs, inputs, grad, create_graph=create_graph)
    seconds = torch.autograd.grad(sum(g.square().sum() for g in grads), inputs) if create_graph else ()
    return [outputs, *grads, *seconds]


@pytest.mark.parametrize("has_kernel", [True, False])
@pytest.mark.parametrize("shape", [(16, 8), (3, 10), (1, 7), (7, 1)])
@pytest.mark.parametrize("flip", [False, True])
def test_any_size_has_the_loops_first_and_second_derivatives(shape, flip, has_kernel, monkeypatch):
    monkeypatch.setattr(grouped, "_has_grouped_mm", lambda *_: has_kernel)
    inputs = torch.randn(sum(COUNTS), shape[flip]).requires_grad_(), torch.randn(len(COUNTS), *shape).requires_grad_()
    with fresh_memory_is_nan():
        ours = results(
            lambda x, w: grouped.grouped_product(x, StoredWeight(w), groups_of(COUNTS), flip),
            *inputs,
            create_graph=True,
        )
    expected = results(lambda x, w: plain(x, w, COUNTS, flip), *inputs, create_graph=True)
    assert max(map(relative_error, ours, expected)) < 1e-6
    assert not ours[2][torch.tensor(COUNTS) == 0].any()


@pytest.mark.parametrize(("kind", "nested"), [("nf4", True), ("nf4", False), ("fp4", True), ("int8", False)])
def test_any_run_of_rows_decodes_as_in_the_whole(kind, nested):
    # No row starts at a block or at a byte, and there are several blocks of scales.
    stored_as = WeightFormat(kind, 401, 133, 133 if kind == "int8" else 64, nested)
    codes, scales, _ = stored_as.encode(torch.randn(401, 133), torch.device("cpu"))
    whole = stored_as.decode(codes, scales, torch.float32)
    for start, stop in itertools.combinations((0, 1, 123, 124, 250, 400, 401), 2):
        assert torch.equal(stored_as.decode(codes, scales, torch.float32, range(start, stop)), whole[start:stop])


def errors_on_the_device():
    errors, stored_as = {}, WeightFormat("nf4", len(COUNTS) * 40, 72, 64, nested=True)
    codes, scales, _ = stored_as.encode(torch.randn(stored_as.rows, 72, generator=torch.manual_seed(0)), device())
    stack = stored_as.decode(codes, scales, torch.float32).view(-1, 40, 72).cpu()
    for dtype in (torch.float32, torch.bfloat16, torch.float16):
        groups, inputs = groups_of(COUNTS, device()), (torch.randn(sum(COUNTS), 72), torch.randn(len(COUNTS), 40, 3))

        def ours(rows, thin, groups=groups, dtype=dtype):
            wide = grouped.grouped_product(rows.to(dtype), StoredWeight(codes, scales, stored_as), groups, True)
            return grouped.grouped_product(wide, StoredWeight(thin), groups)

        actual = results(ours, *(tensor.to(device(), copy=True).requires_grad_() for tensor in inputs))
        inputs = [tensor.requires_grad_() for tensor in inputs]
        expected = results(lambda x, w: plain(plain(x, stack, COUNTS, True), w, COUNTS, False), *inputs)
        errors[dtype] = max(map(relative_error, actual, expected))
    return errors


def test_codes_and_an_adapter_on_a_gpu(on_gpus):
    errors = on_gpus(errors_on_the_device)[0]
    assert errors[torch.float32] < 1e-5 and errors[torch.float16] < 2e-3 and errors[torch.bfloat16] < 1.5e-2
