from datetime import timedelta

import pytest
import torch
import torch.distributed as dist

from colossal_lite.comm.lane import Lane
from colossal_lite.quantization.fp8 import all_gather_fp8, all_reduce_fp8, reduce_scatter_fp8
from tests.models import device
from tests.ranks import relative_error, run_ranks

AVG = dist.ReduceOp.AVG
LONG = 40_077


def data(rank, size, part=0):
    # Positive, so that a few elements cannot cancel and hide the bound.
    return torch.randn(size, generator=torch.Generator().manual_seed(10 * rank + part)).abs()


def check_all_three(size, members, group, async_op=False, dtype=torch.float32, fp8_format="e4m3", device="cpu"):
    def finish(handle):
        assert (handle is not None) == async_op
        if async_op:
            assert handle.wait()

    def own(part=0):
        return data(dist.get_rank(), size, part).to(device, dtype)

    bound = (0.045 if size > 100 else 0.1) * (2 if fp8_format == "e5m2" else 1)
    options = {"group": group, "fp8_format": fp8_format, "async_op": async_op}
    # Guards on both sides show any write beyond the tensor.
    guarded = torch.full((size + 2,), 7, dtype=dtype, device=device)
    total = guarded[1:-1].copy_(own())
    finish(all_reduce_fp8(total, **options))
    assert relative_error(total, sum(data(rank, size) for rank in members)) < bound
    assert guarded[0] == guarded[-1] == 7

    shard, inputs = torch.full_like(total, 7), [own(part) for part in members]
    finish(reduce_scatter_fp8(shard, inputs, **options))
    assert relative_error(shard, sum(data(rank, size, dist.get_rank()) for rank in members)) < bound
    assert all(torch.equal(sent, own(part)) for sent, part in zip(inputs, members, strict=True))

    gathered = [torch.full_like(total, 7) for _ in members]
    finish(all_gather_fp8(gathered, own(), **options))
    for rank, part in zip(members, gathered, strict=True):
        assert relative_error(part, data(rank, size)) < bound
    return torch.cat([total, *gathered]).float().cpu()


def every_size(members):
    group = None if len(members) == dist.get_world_size() else dist.new_group(members)
    if dist.get_rank() not in members:
        outsider = torch.ones(3)
        assert all_reduce_fp8(outsider, group=group) is None
        return outsider
    results = [check_all_three(size, members, group, mode) for size in (0, 1, 3, 257, 5000) for mode in (False, True)]
    results += [check_all_three(5000, members, group, dtype=dtype) for dtype in (torch.bfloat16, torch.float16)]
    return torch.cat([*results, check_all_three(5000, members, group, dtype=torch.float64, fp8_format="e5m2")])


@pytest.mark.parametrize("members", [[0, 1, 2], [0, 2], [1]])
def test_any_length_on_any_group(members):
    results = run_ranks(3, every_size, members)
    for rank, result in enumerate(results):
        assert torch.equal(result, results[members[0]] if rank in members else torch.ones(3))


def long_tensor():
    means, lane = [], Lane.of(dist.group.WORLD, torch.device("cpu"))
    lane.piece_size, lane.depth = 1000, 4
    for way in ((True, True), (False, True), (False, False)):  # A GPU takes the last.
        lane.point_to_point, lane.row_by_row = way
        means.append(data(dist.get_rank(), LONG) - 0.8)
        all_reduce_fp8(means[-1], op=AVG)
        check_all_three(9001, [0, 1, 2], None)
    expected = sum(data(rank, LONG) - 0.8 for rank in range(3)) / 3
    # The last sums in another order, which moves a rare value to the next code.
    assert torch.equal(*means[:2]) and relative_error(means[2], means[0]) < 1e-3
    assert 0.01 < relative_error(means[0], expected) < 0.04
    assert means[0].norm() / expected.norm() == pytest.approx(1, abs=0.003)


def test_many_pieces_by_either_transport():
    run_ranks(3, long_tensor)


def overlapping():
    rank = dist.get_rank()
    tensors = [data(rank, 40_000 * (part + 1), part) for part in range(4)]
    handles = []
    if rank == 1:
        dist.barrier()
    for tensor in tensors:
        handles.append(all_reduce_fp8(tensor, async_op=True))
    if rank == 0:
        # Rank 1 starts only after this barrier, so the calls above cannot have waited for it.
        assert not handles[0].is_completed()
        with pytest.raises(RuntimeError, match="timed out"):
            handles[0].wait(timedelta(milliseconds=10))
        dist.barrier()
    exact = torch.tensor(rank + 1.0)
    dist.all_reduce(exact)
    check_all_three(300, [0, 1], None)
    for handle in handles[:: 1 if rank else -1]:
        handle.wait()
        assert handle.is_completed()
    assert exact == 3
    for part, tensor in enumerate(tensors):
        assert relative_error(tensor, data(0, len(tensor), part) + data(1, len(tensor), part)) < 0.04


def test_async_calls_mix_with_other_collectives_and_are_waited_for_in_any_order():
    run_ranks(2, overlapping)


def hard_values():
    rank = dist.get_rank()

    def mean(tensor):
        all_reduce_fp8(tensor, op=AVG)
        return tensor

    assert torch.equal(mean(torch.zeros(600)), torch.zeros(600))
    assert relative_error(mean(data(0, 600) * rank), data(0, 600) / 2) < 0.04
    assert relative_error(mean(data(rank, 600) * 1e-36), (data(0, 600) + data(1, 600)) * 0.5e-36) < 0.04
    assert relative_error(mean(torch.full((600,), 60_000, dtype=torch.float16)), torch.full((600,), 6e4)) < 1e-3
    for bad in (float("inf"), float("nan")):
        for place in (0, 599):  # Owned by the sender, and by its peer.
            tensor = torch.ones(600)
            if rank == 0:
                tensor[place] = bad
            assert not mean(tensor)[place].isfinite()
    assert relative_error(mean(torch.ones(600)), torch.ones(600)) < 1e-6


def test_zeros_tiny_huge_and_non_finite_values():
    run_ranks(2, hard_values)


def odd_tensors():
    rank = dist.get_rank()
    for async_op in (False, True):
        strided = data(rank, 600).view(20, 30).t().requires_grad_()
        gathered = [torch.zeros(2 * size)[::2] for size in (300, 700)]
        shard = torch.zeros((300, 700)[rank])
        handles = [
            all_reduce_fp8(strided, async_op=async_op),
            all_gather_fp8(gathered, data(rank, len(shard)), async_op=async_op),
            reduce_scatter_fp8(shard, [data(rank, 300), data(rank, 700)], async_op=async_op),
        ]
        for handle in handles if async_op else ():
            handle.wait()
        assert relative_error(strided, (data(0, 600) + data(1, 600)).view(20, 30).t()) < 0.04
        assert relative_error(torch.cat(gathered), torch.cat([data(0, 300), data(1, 700)])) < 0.03
        assert relative_error(shard, data(0, len(shard)) + data(1, len(shard))) < 0.03

    one = torch.ones(4)
    for call, message in [
        (lambda: all_reduce_fp8(one, op=dist.ReduceOp.MAX), "SUM or ReduceOp.AVG"),
        (lambda: all_reduce_fp8(one.long()), "torch.int64"),
        (lambda: all_reduce_fp8(one, "fp8"), "'e4m3' or 'e5m2'"),
        (lambda: all_gather_fp8([one], one), "2 ranks"),
        (lambda: reduce_scatter_fp8(torch.ones(3), [one, one]), "output has 3 elements"),
    ]:
        with pytest.raises((TypeError, ValueError), match=message):
            call()


def test_strided_and_uneven_tensors_and_bad_input():
    run_ranks(2, odd_tensors)


def test_a_collective_without_a_group_says_to_launch():
    with pytest.raises(RuntimeError, match="launch_from_torch"):
        all_reduce_fp8(torch.ones(2))


def all_three_on_a_gpu():
    members = list(range(dist.get_world_size()))
    return torch.cat([check_all_three(70_001, members, None, mode, device=device()) for mode in (False, True)])


def test_collectives_on_gpus(on_gpus):
    results = on_gpus(all_three_on_a_gpu)
    assert torch.equal(results[0], results[-1])
