import random
import warnings

import pytest
import torch

from colossal_lite.comm import codec as codec_module
from colossal_lite.comm.codec import Codec, Scratch, decode_blocks, encode_blocks
from colossal_lite.quantization import FP8Config
from colossal_lite.quantization.fp8 import cast_from_fp8, cast_to_fp8
from tests.ranks import relative_error, run_ranks

DTYPES = {"e4m3": torch.float8_e4m3fn, "e5m2": torch.float8_e5m2}
# Half the gap between neighbours: as a share of a normal value, and for subnormals as a share of the block's largest.
HALF_GAP = {"e4m3": (2**-4, 2**-10 / 448), "e5m2": (2**-3, 2**-17 / 57344)}
each_format = pytest.mark.parametrize("fp8_format", DTYPES)


def encode(codec, values):
    message = torch.zeros(codec.message_size(values.numel()), dtype=torch.uint8, device=values.device)
    codec.encode(values, message, Scratch())
    return message


def round_trip(codec, values):
    out = torch.full_like(values, 7)
    codec.decode(encode(codec, values), out, Scratch())
    return out


@each_format
def test_random_blocks_err_by_at_most_half_a_gap(fp8_format):
    for seed in range(200):
        choose, generator = random.Random(seed), torch.Generator().manual_seed(seed)
        shape = (choose.randint(1, 9), choose.choice([1, 3, 32, 256, 1000]))
        values = torch.randn(shape, generator=generator).double() ** choose.choice([1, 3, 7])
        values *= 10.0 ** torch.randint(-20, 25, (shape[0], 1), generator=generator).double()
        values = (values * (torch.rand(shape, generator=generator) > choose.choice([0, 0.9]))).float()
        codec = Codec(fp8_format, shape[1])
        decoded = round_trip(codec, values.view(-1)).view(shape)

        normal, subnormal = HALF_GAP[fp8_format]
        largest = values.abs().amax(1, keepdim=True).clamp_min(1e-33)
        # The way through fp16 may move a value by another 1/128 of a gap.
        assert ((decoded - values).abs() <= 1.01 * torch.maximum(normal * values.abs(), subnormal * largest)).all()
        assert torch.equal(round_trip(codec, -values.view(-1)), -decoded.view(-1))
        assert (decoded[values == 0] == 0).all()


@each_format
def test_every_code_means_what_it_does_in_torch(fp8_format):
    codes = torch.arange(256, dtype=torch.uint8)
    codes = codes[codes.view(DTYPES[fp8_format]).float().isfinite()]
    values, codec = codes.view(DTYPES[fp8_format]).float(), Codec(fp8_format, len(codes))
    assert torch.equal(encode(codec, values)[4 : 4 + len(codes)], codes)
    assert torch.equal(round_trip(codec, values), values)


@pytest.mark.parametrize(("fp8_format", "error"), [("e4m3", 0.027), ("e5m2", 0.054)])
@pytest.mark.parametrize("size", [1e-36, 1, 1e37])
def test_rounding_is_small_and_keeps_the_norm(fp8_format, error, size):
    values = torch.randn(1 << 16, generator=torch.Generator().manual_seed(0)) * size
    decoded = round_trip(Codec(fp8_format), values)
    assert relative_error(decoded, values) < error
    assert decoded.double().norm() / values.double().norm() == pytest.approx(1, abs=2e-3)


@each_format
@pytest.mark.parametrize("bad", [float("inf"), -float("inf"), float("nan"), -float("nan")])
def test_a_non_finite_value_spoils_its_block_alone(fp8_format, bad):
    values = torch.ones(3, 256)
    values[1, 5] = bad
    decoded = round_trip(Codec(fp8_format), values.view(-1)).view(3, 256)
    assert not decoded[1].isfinite().any()
    torch.testing.assert_close(decoded[::2], values[::2])


@each_format
def test_the_compiled_codec_traces_whole_and_gives_the_eager_bytes(fp8_format, monkeypatch):
    codec, values = Codec(fp8_format), torch.randn(5 * 256, generator=torch.Generator().manual_seed(0)) ** 5
    message, expected, traced = encode(codec, values), round_trip(codec, values), []

    def compiled(function):
        traced.append(function)
        return torch.compile(function, backend="aot_eager", fullgraph=True, dynamic=True)

    monkeypatch.setattr(codec_module, "_is_fused", lambda _: True)
    monkeypatch.setattr(codec_module, "_compiled", compiled)
    with warnings.catch_warnings():
        warnings.filterwarnings("error", "FP8 communication")
        assert torch.equal(encode(codec, values), message)
        assert torch.equal(round_trip(codec, values), expected)
        codec.decode(message, added := torch.ones_like(values), Scratch(), add=True)
    torch.testing.assert_close(added, expected + 1)
    assert set(traced) == {encode_blocks, decode_blocks}


def test_a_compiler_that_fails_is_reported_once(monkeypatch):
    def no_compiler(function):
        raise RuntimeError("no Triton")

    codec, values = Codec(), torch.linspace(-1, 2, 256)
    expected = round_trip(codec, values)
    monkeypatch.setattr(codec_module, "_compiled", no_compiler)
    monkeypatch.setattr(codec_module, "_compiler_failed", False)
    monkeypatch.setattr(codec_module, "_is_fused", lambda _: not codec_module._compiler_failed)
    with pytest.warns(UserWarning, match="unfused.*no Triton") as caught:
        assert torch.equal(round_trip(codec, values), expected)
    assert len(caught) == 1


def compare_fused_codec(fp8_format):
    codec, values = Codec(fp8_format), torch.randn(1 << 16, generator=torch.Generator().manual_seed(0))
    on_gpu = values.cuda()
    round_trip(codec, on_gpu)
    torch.cuda.set_sync_debug_mode("error")
    try:
        decoded = round_trip(codec, on_gpu)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert not codec_module._compiler_failed
    assert relative_error(decoded, round_trip(codec, values)) < 5e-3


@pytest.mark.gpu
@each_format
def test_the_fused_codec_matches_the_eager_one_without_host_syncs(fp8_format):
    run_ranks(1, compare_fused_codec, fp8_format, gpu="nccl")


@pytest.mark.parametrize(("fp8_format", "error"), [("e4m3", 0.03), ("e5m2", 0.06)])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
@pytest.mark.parametrize("per_channel", [False, True])
def test_casts_round_trip(fp8_format, error, dtype, per_channel):
    values = torch.randn(3, 4, 500, generator=torch.Generator().manual_seed(0)).to(dtype)
    codes, scale_inv = cast_to_fp8(values, fp8_format, per_channel)
    restored = cast_from_fp8(codes, scale_inv, dtype, per_channel)
    assert (codes.dtype, restored.dtype, scale_inv.numel()) == (DTYPES[fp8_format], dtype, 12 if per_channel else 1)
    assert relative_error(restored, values) < error


def test_per_channel_casts_keep_small_rows():
    values = torch.randn(2, 999, generator=torch.Generator().manual_seed(0)) * torch.tensor([[1e2], [1e-6]])
    assert relative_error(cast_from_fp8(*cast_to_fp8(values, "e4m3", True), torch.float32, True)[1], values[1]) < 0.03


@pytest.mark.parametrize("per_channel", [False, True])
@pytest.mark.parametrize(
    "values", [torch.zeros(2, 3), torch.empty(0), torch.empty(2, 0), torch.tensor(3.0), torch.full((4,), 1e-36)]
)
def test_casts_of_odd_tensors(values, per_channel):
    restored = cast_from_fp8(*cast_to_fp8(values, per_channel_scale=per_channel), torch.float32, per_channel)
    torch.testing.assert_close(restored, values, rtol=0.063, atol=0)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: cast_to_fp8(torch.ones(2), "e3m4"), "'e4m3' or 'e5m2'"),
        (lambda: cast_to_fp8(torch.ones(2, dtype=torch.int32)), "torch.int32"),
        (lambda: cast_from_fp8(torch.ones(2), torch.ones(1), torch.float32), "float8"),
        (lambda: cast_from_fp8(*cast_to_fp8(torch.ones(2, 2), "e4m3", True), torch.float32), "per_channel_scale"),
        (lambda: FP8Config(format="fp8"), "'e4m3' or 'e5m2'"),
        (lambda: FP8Config(block_size=0), "block_size"),
        (lambda: FP8Config(block_size=2.5), "block_size"),
        (lambda: FP8Config(gradients="no"), "gradients must be True or False"),
        (lambda: FP8Config(gradients=False, error_feedback=True), "gradients=True"),
    ],
)
def test_bad_input_is_named(call, message):
    with pytest.raises((TypeError, ValueError), match=message):
        call()
