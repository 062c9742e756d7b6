"""Packed samples are attended to one by one."""

import pytest
import torch

from colossal_lite import Booster
from tests.models import (
    assert_close,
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
