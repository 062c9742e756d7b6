"""Packed samples are attended to one by one."""

import pytest
import torch
import torch.nn.functional as F

from colossal_lite import Booster
from colossal_lite.kernels import tiled_attention
from tests.models import (
    assert_close,
    backward_nodes,
    global_batch,
    gradients,
    tiny,
)
from tests.ranks import relative_error


@pytest.mark.parametrize(("family", "options"), [("llama", {}), ("gpt2", {}), ("mistral", {"sliding_window": 4})])
def test_packed_samples_give_what_they_give_alone(family, options):
    ids, lengths = global_batch("llama", 0)["input_ids"].flatten(), [9, 1, 30, 14]
    model, alone = Booster().boost(tiny(family, **options))[0], tiny(family, **options)
    positions = torch.cat([torch.arange(length) for length in lengths])
    actual = model(input_ids=ids[None], position_ids=positions[None], use_cache=False).logits
    expected = torch.cat([alone(input_ids=sample[None]).logits for sample in ids.split(lengths)], dim=1)
    assert relative_error(actual, expected) < 1e-5
    actual.square().sum().backward()
    expected.square().sum().backward()
    assert_close(gradients(model), gradients(alone), 1e-5)


def packed(lengths):
    positions = torch.cat([torch.arange(length) for length in lengths])[None]
    return {"input_ids": 3 + positions, "position_ids": positions, "use_cache": False}


def test_no_attention_call_spans_two_samples(monkeypatch):
    attend, keys = F.scaled_dot_product_attention, []
    monkeypatch.setattr(
        F, "scaled_dot_product_attention", lambda q, k, *a, **o: keys.append(k.shape[2]) or attend(q, k, *a, **o)
    )
    for fast_paths in (True, False):
        Booster(fast_paths=fast_paths).boost(tiny(num_hidden_layers=1))[0](**packed([9, 30, 14]))
    assert keys == [9, 30, 14, 53]


@pytest.mark.parametrize("lengths", [[70], [9, 70]])
def test_bf16_attention_is_tiled_on_the_cpus_where_that_is_faster(lengths, monkeypatch):
    logits = []
    for is_faster in (True, False):
        monkeypatch.setattr(tiled_attention, "is_faster_here", lambda is_faster=is_faster: is_faster)
        logits.append(Booster(mixed_precision="bf16").boost(tiny())[0](**packed(lengths)).logits)
        assert sum(n for name, n in backward_nodes(logits[-1]).items() if "tiled_attention" in name) == 2 * is_faster
    assert relative_error(*logits) < 0.01
