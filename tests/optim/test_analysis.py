import base64
import io
import json
from xml.etree import ElementTree

import bitsandbytes.functional as kernels
import pytest
import torch
import torch.distributed as dist
from matplotlib.image import imread
from safetensors.torch import load_file
from torch.utils._pytree import tree_map_only

from colossal_lite.optim import AnalysisAdam
from tests.models import device
from tests.optim.common import SHAPES, assert_identical, load_state, make_weights, saved_state, shard, train
from tests.ranks import relative_error, run_ranks

SVG = "{http://www.w3.org/2000/svg}"


def powers_of_two(moment, signed):
    exponents = moment.abs_().log2().round().clamp(-100, 100)
    return (exponents + 100).to(torch.uint8), exponents.exp2()


SCHEMES = ["dynamic-blockwise", "dynamic", "linear", "quantile", powers_of_two]


def quantize_directly(scheme, moment, signed):
    if callable(scheme):
        return scheme(moment.clone(), signed)
    if scheme == "dynamic-blockwise":
        codes, state = kernels.quantize_blockwise(moment, code=kernels.create_dynamic_map(signed), blocksize=256)
        return codes, kernels.dequantize_blockwise(codes, state)
    if scheme == "dynamic":
        levels = kernels.create_dynamic_map(signed) * moment.abs().max()
    elif scheme == "linear":
        levels = (torch.linspace(-1, 1, 255) if signed else torch.linspace(0, 1, 256)) * moment.abs().max()
        levels[127 if signed else 0] = 0
    else:
        levels = moment.sort().values[[int((level + 0.5) / 256 * len(moment)) for level in range(256)]]
    codes = (moment[:, None] - levels).abs().argmin(1)
    return codes, levels[codes]


@pytest.mark.parametrize("scheme", SCHEMES)
def test_weights_equal_adamw_and_tables_equal_a_direct_computation(scheme):
    weights, reference = make_weights(), make_weights()
    options = {"lr": 0.01, "betas": (0.8, 0.9), "eps": 1e-3, "weight_decay": 0.1}
    ours = AnalysisAdam(weights.named_parameters(), bnb_analysis=scheme, **options)
    adamw = torch.optim.AdamW(reference.parameters(), **options)
    counts, absolute, relative = torch.zeros(3, 256, 256, dtype=torch.float64)
    for step in (1, 2, 3):
        assert_identical(train(weights, ours, [step]), train(reference, adamw, [step]))
        m, v = (adamw.state[reference["uneven"]][key].flatten() for key in ("exp_avg", "exp_avg_sq"))
        (rows, m8), (columns, v8) = quantize_directly(scheme, m, True), quantize_directly(scheme, v, False)
        exact, rounded = (
            m.double() / (1 - 0.8**step) / ((v.double() / (1 - 0.9**step)).sqrt() + 1e-3) for m, v in ((m, v), (m8, v8))
        )
        cells, error = (rows.long(), columns.long()), (rounded - exact).abs()
        counts.index_put_(cells, torch.ones_like(error), accumulate=True)
        absolute.index_put_(cells, error, accumulate=True)
        relative.index_put_(cells, error / (exact.abs() + 1e-6), accumulate=True)

    tables, summary = ours.tables(), ours.summary()
    assert list(tables) == ["aligned", "uneven", "one_row"]
    assert torch.equal(tables["uneven"]["counts"], counts.long())
    assert relative_error(tables["uneven"]["absolute_error"], absolute) < 1e-4
    assert relative_error(tables["uneven"]["relative_error"], relative) < 1e-4
    count = 3 * 67 * 101
    means = {"absolute_error": absolute.sum().item() / count, "relative_error": relative.sum().item() / count}
    assert summary["uneven"] == pytest.approx({"count": count} | means, rel=1e-4)
    errors = [row["absolute_error"] for row in summary.values()]
    assert errors == sorted(errors, reverse=True)


def test_moments_are_fp32_beside_bf16_weights():
    weights, reference = make_weights(dtype=torch.bfloat16), make_weights()
    optimizer = AnalysisAdam(weights.parameters(), lr=0.5)
    expected = train(reference, torch.optim.Adam(reference.parameters(), lr=0.5), [0])
    assert relative_error(train(weights, optimizer, [0])["uneven"], expected["uneven"]) < 0.005
    assert optimizer.state[weights["uneven"]]["state2"].dtype == torch.float32


@pytest.mark.parametrize("scheme", SCHEMES[:4])
def test_zero_gradients_have_no_error(scheme):
    weights = make_weights()
    optimizer = AnalysisAdam(weights.named_parameters(), bnb_analysis=scheme)
    train(weights, optimizer, [0], [0.0])
    assert optimizer.summary()["aligned"] == {"count": 6144, "absolute_error": 0, "relative_error": 0}


def _tables(mesh_shape, device="cpu"):
    results = []
    for scheme in SCHEMES:
        # "sampled" is large enough for its quantiles to be estimated, and "square" has a table's shape.
        weights = make_weights(SHAPES | {"sampled": (301, 250), "square": (256, 256)}, device=device)
        weights = shard(weights, mesh_shape) if mesh_shape else weights
        optimizer = AnalysisAdam(weights.named_parameters(), bnb_analysis=scheme)
        train(weights, optimizer, [0])
        if mesh_shape:
            saved, optimizer = saved_state(optimizer), AnalysisAdam(weights.parameters(), bnb_analysis=scheme)
            load_state(optimizer, saved)
        results.append((train(weights, optimizer, [1]), optimizer.tables()))
    return results if not mesh_shape or dist.get_rank() == dist.get_world_size() - 1 else None


@pytest.mark.parametrize("mesh_shape", [(3,), (2, 2)])
def test_tables_depend_neither_on_the_ranks_nor_on_a_resume(mesh_shape):
    actual = run_ranks(torch.Size(mesh_shape).numel(), _tables, mesh_shape)[-1]
    torch.testing.assert_close(actual, _tables(None), rtol=1e-5, atol=1e-6)


def _tables_on_a_gpu():
    actual = _tables((dist.get_world_size(),), device().type)
    return tree_map_only(torch.Tensor, torch.Tensor.cpu, (actual, _tables(None, device().type)))


def test_tables_on_a_gpu(on_gpus):
    torch.testing.assert_close(*on_gpus(_tables_on_a_gpu)[-1], rtol=1e-5, atol=1e-6)


def test_another_schemes_tables_are_not_continued():
    weights = make_weights()
    linear, dynamic = (AnalysisAdam(weights.parameters(), bnb_analysis=scheme) for scheme in ("linear", "dynamic"))
    train(weights, linear, [0])
    dynamic.load_state_dict(linear.state_dict())
    train(weights, dynamic, [1])
    assert dynamic.summary()["parameter_0"]["count"] == 6144
    assert dynamic.state[weights["aligned"]]["step"] == 2


def test_saves_every_100_steps_and_on_request(tmp_path):
    weights = make_weights({"weight": (16, 256)})
    optimizer = AnalysisAdam(weights.parameters(), savedir=tmp_path)
    optimizer.parameter_names[weights["weight"]] = "../a<b>"
    file = tmp_path / "..%2Fa%3Cb%3E.safetensors"
    train(weights, optimizer, range(99))
    assert not list(tmp_path.iterdir())
    train(weights, optimizer, range(99, 101))
    assert load_file(file)["counts"].sum() == 100 * 4096
    optimizer.save()
    assert_identical(load_file(file), optimizer.tables()["../a<b>"])
    assert json.loads((tmp_path / "summary.json").read_text()) == optimizer.summary()
    assert {path.name for path in tmp_path.iterdir()} == {file.name, "summary.json", "heat_map.svg"}


def test_a_failed_periodic_save_warns_and_training_goes_on(tmp_path):
    weights = make_weights({"small": (3,)})
    optimizer = AnalysisAdam(weights.parameters(), savedir=tmp_path)
    (tmp_path / "summary.json").mkdir()
    with pytest.warns(UserWarning, match="could not save"):
        train(weights, optimizer, range(101))
    with pytest.raises(OSError, match=r"summary\.json"):
        optimizer.save()


def test_heat_map_colours_the_cells_that_were_used(tmp_path):
    weights = make_weights()
    optimizer = AnalysisAdam(weights.parameters())
    optimizer.parameter_names[weights["uneven"]] = "a<b>&$x$"
    train(weights, optimizer, range(3))
    optimizer.heat_map(tmp_path / "map.svg", "a<b>&$x$")
    svg = ElementTree.parse(tmp_path / "map.svg")
    assert "dynamic-blockwise: a<b>&$x$" in [text.text for text in svg.iter(f"{SVG}text")]
    png = base64.b64decode(svg.find(f".//{SVG}image").get("{http://www.w3.org/1999/xlink}href").split(",")[1])
    pixels, counts = torch.tensor(imread(io.BytesIO(png))), optimizer.tables()["a<b>&$x$"]["counts"]
    assert torch.equal(pixels[..., 3] > 0, counts > 0)
    assert pixels[..., 1].flatten()[counts.argmax()] == pixels[..., 1].max()


def test_bad_input_is_refused(tmp_path):
    weights = make_weights()
    with pytest.raises(ValueError, match="one of"):
        AnalysisAdam(weights.parameters(), bnb_analysis="cubic")
    with pytest.raises(ValueError, match="optim_bits"):
        AnalysisAdam(weights.parameters(), optim_bits=8)
    optimizer = AnalysisAdam(weights.parameters(), bnb_analysis=lambda moment, signed: moment)
    with pytest.raises(ValueError, match="savedir"):
        optimizer.save()
    with pytest.raises(ValueError, match=r"\.svg"):
        optimizer.heat_map(tmp_path / "map.png")
    with pytest.raises(ValueError, match="No parameter named"):
        optimizer.heat_map(tmp_path / "map.svg", "missing")
    with pytest.raises(ValueError, match=r"must return \(codes, values\)"):
        train(weights, optimizer, [0])
