"""Which attention kernels a GPU is steered to, on the fake device."""

import pytest
import torch

from colossal_lite import Booster
from tests.models import tiny
from tests.ranks import run_unlaunched
from tools import fake_device
from tools.fake_device import packed_row


def attention_calls(precision, has_flash):
    card = fake_device.install(has_flash=has_flash)
    model = Booster(mixed_precision=precision).boost(tiny())[0]
    padded = packed_row([6]) | {"attention_mask": torch.tensor([[0, 1, 1, 1, 1, 1]]).to(fake_device.NAME)}
    logits = [model(**batch).logits.cpu() for batch in (packed_row([7]), packed_row([7, 3]), padded)]
    model.generate(packed_row([4])["input_ids"], min_new_tokens=2, max_new_tokens=2)
    calls = set(card.attention)
    expected = tiny()(input_ids=packed_row([7])["input_ids"].cpu()).logits
    for actual in logits[:2]:
        torch.testing.assert_close(actual[:, :7], expected, atol=1e-5 if precision == "fp32" else 1e-2, rtol=0)
    return calls


@pytest.mark.parametrize(
    ("precision", "has_flash", "key_heads"), [("fp32", True, {4}), ("fp16", False, {4}), ("fp16", True, {2, 4})]
)
def test_keys_are_repeated_where_flash_attention_cant_run_and_no_row_goes_to_cudnn(precision, has_flash, key_heads):
    """The padded row's keys are always repeated."""
    assert run_unlaunched(1, attention_calls, precision, has_flash) == [{(4, heads, False) for heads in key_heads}]
