"""Compiled blocks compute what eager ones do."""

import pytest
import torch

from colossal_lite import Booster
from colossal_lite.kernels import fused_attention, tiled_attention
from tests.models import (
    assert_close,
    boosted,
    gradients,
    tiny,
    train,
    weights,
)
from tests.ranks import run_ranks
from tests.transforms.test_packed_attention import packed


def compiled(as_on_a_gpu):
    fused_attention._is_steered = lambda _: as_on_a_gpu
    # The tracing is what is under test. Generating C++ for it would take a minute.
    torch.compiler.set_stance("default", force_backend="aot_eager")
    counters, results = torch._dynamo.utils.counters, []
    for enabled in (False, True):
        _, model, optimizer = boosted(
            "fsdp-qlora",
            tiny("qwen2", num_hidden_layers=4),
            compile=enabled,
            activation_checkpointing=True,
            fused_loss=True,
        )
        start = weights(model)
        results.append(weights(train(model, optimizer, "llama")))
    assert_close(results[1], results[0], 1e-5, start)
    # The first block has a graph of its own, because its input needs no gradient.
    assert (dict(counters["graph_break"]), counters["stats"]["unique_graphs"]) == ({}, 2), counters


@pytest.mark.parametrize("as_on_a_gpu", [False, True])
def test_compiled_blocks_share_a_graph_with_no_break(as_on_a_gpu):
    run_ranks(1 if as_on_a_gpu else 2, compiled, as_on_a_gpu)


def compiled_on_packed_rows():
    torch.compiler.set_stance("default", force_backend="aot_eager")
    tiled_attention.is_faster_here = lambda: True
    counters, results = torch._dynamo.utils.counters, []
    for enabled in (False, True):
        model = Booster(mixed_precision="bf16", compile=enabled).boost(tiny())[0]
        for lengths in ([9, 14], [20, 3]):
            model(**packed(lengths)).logits.square().sum().backward()
        results.append(gradients(model))
    assert_close(*results, 0.01)
    assert (dict(counters["graph_break"]), counters["stats"]["unique_graphs"]) == ({}, 1), counters


def test_other_sample_lengths_need_no_other_graph():
    run_ranks(1, compiled_on_packed_rows)
