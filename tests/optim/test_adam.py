import copy
import functools
import itertools

import bitsandbytes as bnb
import pytest
import torch
import torch.distributed as dist
from torch.distributed.fsdp import CPUOffloadPolicy
from torch.distributed.tensor import Shard

from colossal_lite.distributed.shards import local
from colossal_lite.optim import Adam, Adam8bit, Adam32bit, AdamW8bit
from tests.models import device
from tests.optim.common import (
    SHAPES,
    assert_identical,
    load_state,
    make_weights,
    saved_state,
    set_gradients,
    shard,
    train,
    values,
)
from tests.ranks import relative_error, run_ranks


def movement_error(actual, expected, name):
    start = make_weights()[name]
    return relative_error(actual[name] - start, expected[name] - start)


DTYPES, OPTIMIZERS = [torch.float32, torch.bfloat16, torch.float16], [Adam8bit, AdamW8bit, Adam32bit]


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("ours", OPTIMIZERS)
def test_equals_bitsandbytes_step_for_step(ours, dtype):
    shapes = SHAPES | {"several_pieces": (531, 1001), "scalar": ()}
    runs = []
    for optimizer_class in (ours, getattr(bnb.optim, ours.__name__)):
        weights = make_weights(shapes, dtype, device())
        optimizer = optimizer_class(weights.parameters(), lr=0.01, betas=(0.8, 0.95), eps=1e-3)
        runs.append([train(weights, optimizer, [step]) for step in range(3)])
        runs[-1].append([optimizer.state[parameter] for parameter in weights.parameters()])
    assert_identical(*runs)


def _each_equals_bitsandbytes():
    for ours, dtype in itertools.product(OPTIMIZERS, DTYPES):
        test_equals_bitsandbytes_step_for_step(ours, dtype)


@pytest.mark.gpu
def test_equals_bitsandbytes_on_a_gpu():
    run_ranks(1, _each_equals_bitsandbytes, gpu="nccl")


def test_groups_choose_their_own_bits_and_unused_parameters_stay_put():
    weights = make_weights()
    groups = [{"params": [weights["aligned"]], "optim_bits": 32}, {"params": [weights["uneven"], weights["one_row"]]}]
    optimizer = AdamW8bit(groups)
    set_gradients(weights, 0)
    weights["one_row"].grad = None
    assert optimizer.step(lambda: 3.0) == 3.0
    assert [state["state1"].dtype for state in optimizer.state.values()] == [torch.float32, torch.uint8]
    assert torch.equal(weights["one_row"], make_weights()["one_row"])


def test_channels_last_weights_keep_their_layout_and_get_the_same_update():
    plain, strided = (make_weights({"kernel": (32, 16, 3, 3)}) for _ in range(2))
    strided.to(memory_format=torch.channels_last)
    assert_identical(*(train(weights, Adam8bit(weights.parameters()), range(2)) for weights in (plain, strided)))
    assert strided["kernel"].is_contiguous(memory_format=torch.channels_last)


@pytest.mark.parametrize(
    "option",
    [
        {"amsgrad": True},
        {"block_wise": False},
        {"optim_bits": 4},
        {"percentile_clipping": 0},
        {"percentile_clipping": 101},
        {"lr": -1},
        {"betas": (0.9, 1.0)},
    ],
)
def test_bad_options_are_refused_by_name(option):
    parameters = list(make_weights().parameters())
    for optimizer_class in (Adam, Adam8bit, AdamW8bit, Adam32bit):
        with pytest.raises(ValueError, match=next(iter(option))):
            optimizer_class(parameters, **option)
    with pytest.raises(ValueError, match=next(iter(option))):
        Adam([{"params": parameters} | option])


def test_fp64_and_sparse_gradients_are_refused():
    weights = make_weights(dtype=torch.float64)
    with pytest.raises(TypeError, match="float64"):
        train(weights, Adam(weights.parameters()), [0])
    embedding = torch.nn.Embedding(4, 4, sparse=True)
    embedding(torch.tensor([1])).sum().backward()
    with pytest.raises(ValueError, match="sparse=False"):
        Adam(embedding.parameters()).step()


def _train(optimizer_class, mesh_shape=None, device="cpu", **options):
    weights = shard(make_weights(device=device), mesh_shape, **options)
    optimizer = optimizer_class(weights.parameters(), lr=0.01)
    return train(weights, optimizer, range(8)), saved_state(optimizer)["state"]


def _reference(optimizer_class, steps=8, device="cpu"):
    weights = make_weights(device=device)
    return train(weights, optimizer_class(weights.parameters(), lr=0.01), range(steps))


@pytest.mark.parametrize("mesh_shape", [(1,), (2,), (3,), (2, 2)])
def test_shards_track_bitsandbytes(mesh_shape):
    expected = _reference(bnb.optim.AdamW8bit)
    for actual, state in run_ranks(torch.Size(mesh_shape).numel(), _train, AdamW8bit, mesh_shape):
        for name in ("aligned", "one_row"):
            assert torch.equal(actual[name], expected[name])
        assert movement_error(actual, expected, "small") < 1e-5
        assert movement_error(actual, expected, "uneven") < 0.02
        # "aligned" has 6,144 elements: above the threshold as a whole, below it on each of 2 ranks.
        assert [entry["state1"].dtype for entry in state.values()] == [torch.uint8] * 3 + [torch.float32]


def _train_on_gpu(offload):
    clipped = functools.partial(AdamW8bit, percentile_clipping=50)
    options = {"offload_policy": CPUOffloadPolicy()} if offload else {}
    return _train(clipped, device=device().type, **options)[0], _reference(
        clipped, device="cpu" if offload else device()
    )


@pytest.mark.parametrize("offload", [False, True])
def test_shards_on_a_gpu(offload, on_gpus):
    for actual, expected in on_gpus(_train_on_gpu, offload):
        assert max(movement_error(actual, expected, name) for name in SHAPES) < 0.02


def _state_bytes():
    weights = shard(make_weights({"even": (512, 256), "uneven": (511, 301)}))
    optimizer = Adam8bit(weights.parameters())
    train(weights, optimizer, [0])
    tensors = [local(value) for state in optimizer.state.values() for value in state.values() if torch.is_tensor(value)]
    return sum(tensor.untyped_storage().nbytes() for tensor in tensors)


@pytest.mark.parametrize("ranks", [1, 3])
def test_state_is_a_quarter_of_fp32_divided_by_the_ranks(ranks):
    fp32_bytes = 8 * (512 * 256 + 511 * 301)
    assert all(0.25 < size * ranks / fp32_bytes <= 0.27 for size in run_ranks(ranks, _state_bytes))


def _step_columns():
    weights = shard(make_weights({"aligned": (24, 256)}), shard_placement_fn=lambda _: Shard(1))
    weights["aligned"].grad = torch.ones_like(weights["aligned"])
    with pytest.raises(ValueError, match="split by rows"):
        Adam8bit(weights.parameters()).step()


def test_column_shards_are_refused():
    run_ranks(2, _step_columns)


# The first 20 norms are high, so that a history longer than 100 shows.
SCALES = [30.0] * 20 + [50.0 if step % 9 == 0 else 1 + step % 7 / 10 for step in range(115)]
CLIPPED_SHAPES = {"uneven": (5, 3), "one_row": (1, 9)}


def _clipped(mesh_shape):
    weights = torch.nn.ModuleList([shard(make_weights(CLIPPED_SHAPES), mesh_shape), make_weights({"plain": (11,)})])
    optimizer = Adam(weights.parameters(), lr=0.01, percentile_clipping=80)
    train(weights, optimizer, range(70), SCALES)
    resumed = Adam(weights.parameters())
    load_state(resumed, saved_state(optimizer))
    return train(weights, resumed, range(70, len(SCALES)), SCALES), resumed.param_groups[0]["gradient_norms"]


@pytest.mark.parametrize("mesh_shape", [(2,), (2, 2)])
def test_percentile_clipping_uses_the_last_100_global_norms_across_a_resume(mesh_shape):
    weights = torch.nn.ModuleList([make_weights(CLIPPED_SHAPES), make_weights({"plain": (11,)})])
    optimizer, norms = torch.optim.Adam(weights.parameters(), lr=0.01), []
    for step, scale in enumerate(SCALES):
        set_gradients(weights, step, scale)
        norms.append(torch.cat([parameter.grad.flatten() for parameter in weights.parameters()]).norm().item())
        recent = sorted(norms[-100:])
        torch.nn.utils.clip_grad_norm_(weights.parameters(), recent[(len(recent) - 1) * 80 // 100])
        optimizer.step()
    for actual, history in run_ranks(torch.Size(mesh_shape).numel(), _clipped, mesh_shape):
        torch.testing.assert_close(history, torch.tensor(norms[-100:]), rtol=1e-5, atol=0)
        torch.testing.assert_close(actual, values(weights), rtol=0, atol=1e-5)


def test_zero_and_infinite_norms_do_not_become_the_limit():
    weights = make_weights()
    optimizer = Adam(weights.parameters(), percentile_clipping=50)
    before = train(weights, optimizer, range(2), [0.0, 0.0])
    assert (train(weights, optimizer, [2])["small"] - before["small"]).abs().min() > 1e-4
    train(weights, optimizer, [0], [torch.inf])
    assert (~optimizer.param_groups[0]["gradient_norms"].isnan()).sum() == 1


def _save(dtype=torch.float32, shapes=SHAPES, **options):
    weights = shard(make_weights(shapes, dtype))
    optimizer = AdamW8bit(weights.parameters(), lr=0.01, **options)
    return train(weights, optimizer, range(4)), saved_state(optimizer), train(weights, optimizer, range(4, 8))


def _resume(start, saved, dtype=torch.float32, shapes=SHAPES, **options):
    weights = make_weights(shapes, dtype)
    weights.load_state_dict(start)
    weights = shard(weights) if dist.is_initialized() else weights
    optimizer = AdamW8bit(weights.parameters(), lr=5.0, **options)
    load_state(optimizer, saved)
    return saved_state(optimizer)["state"], train(weights, optimizer, range(4, 8))


@pytest.mark.parametrize(
    "options",
    [
        {"dtype": torch.bfloat16},
        # The scales of the first, and the code tables of the second, happen to have their parameter's shape.
        {"shapes": {"like_scales": (3, 1), "like_table": (256,)}, "min_8bit_size": 0},
    ],
)
def test_resumes_bit_for_bit_on_the_same_ranks(options):
    start, saved, expected = run_ranks(3, _save, **options)[0]
    for state, actual in run_ranks(3, _resume, start, saved, **options):
        assert_identical(state, saved["state"])
        assert_identical(actual, expected)


@pytest.mark.parametrize(("before", "after"), [(2, 3), (3, 2), (1, 2), (3, 0)])
def test_resumes_within_quantization_error_on_other_ranks(before, after):
    start, saved, expected = run_ranks(before, _save)[0]
    state, actual = run_ranks(after, _resume, start, saved)[0] if after else _resume(start, saved)
    assert torch.equal(actual["aligned"], expected["aligned"])
    assert state[1]["state1"].dtype == torch.uint8
    for name in SHAPES:
        assert relative_error(actual[name] - start[name], expected[name] - start[name]) < 0.025


@pytest.mark.parametrize(("saver", "loader"), [(bnb.optim.AdamW8bit, AdamW8bit), (AdamW8bit, bnb.optim.AdamW8bit)])
def test_state_moves_to_and_from_bitsandbytes(saver, loader):
    weights = make_weights()
    first, second = saver(weights.parameters(), lr=0.01), loader(weights.parameters())
    train(weights, first, range(4))
    second.load_state_dict(first.state_dict())
    assert_identical(train(weights, second, range(4, 8)), _reference(saver))


@pytest.mark.parametrize(("before", "after", "dtype"), [(32, 8, torch.uint8), (8, 32, torch.float32)])
def test_loaded_state_takes_the_live_number_of_bits(before, after, dtype):
    weights = make_weights()
    first, second = (Adam(weights.parameters(), lr=0.01, optim_bits=bits) for bits in (before, after))
    train(weights, first, range(4))
    second.load_state_dict(first.state_dict())
    assert second.state[weights["uneven"]]["state1"].dtype == dtype
    assert movement_error(train(weights, second, range(4, 8)), _reference(Adam), "uneven") < 0.02


def test_wrong_state_is_refused_and_changes_nothing():
    weights = make_weights()
    optimizer, other = Adam8bit(weights.parameters()), torch.optim.Adam(weights.parameters())
    train(weights, optimizer, [0])
    train(weights, other, [0])
    good = saved_state(optimizer)
    swapped, short = copy.deepcopy(good), copy.deepcopy(good)
    swapped["state"][1] = good["state"][0]
    short["state"][1]["absmax2"] = torch.ones(4)
    fewer = Adam8bit([weights["small"]]).state_dict()
    for bad, cause in [(other.state_dict(), "lacks"), (swapped, "same order"), (short, "scales"), (fewer, "size")]:
        with pytest.raises(ValueError, match=cause):
            optimizer.load_state_dict(bad)
    assert_identical(saved_state(optimizer), good)
