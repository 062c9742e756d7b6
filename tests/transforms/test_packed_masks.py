"""A packed row's mask is built only for a model that computes with it."""

import copy
from unittest import mock

import pytest
from transformers import masking_utils

from colossal_lite import Booster
from tests.models import tiny
from tests.ranks import relative_error
from tests.transforms.test_packed_attention import packed


def hiding_the_third_token(_, args, kwargs):
    mask = kwargs["attention_mask"].clone()
    mask[:, :, 3:, 2] = False
    return args, kwargs | {"attention_mask": mask}


@pytest.mark.parametrize("reads_it", [False, True])
def test_it_is_built_once_if_it_is_read_and_else_never(reads_it):
    row, stock = packed([9, 4, 6]), tiny(initializer_range=0.2)
    model = copy.deepcopy(Booster().boost(copy.deepcopy(stock))[0])
    model(**row)  # The first call also tries the stand-in.
    for layer in (*stock.model.layers, *model.model.layers) if reads_it else ():
        layer.register_forward_pre_hook(hiding_the_third_token, with_kwargs=True)
    first_step = masking_utils.find_packed_sequence_indices
    with mock.patch.object(masking_utils, first_step.__name__, wraps=first_step) as build:
        logits = model(**row).logits
    assert build.call_count == reads_it and relative_error(logits, stock(**row).logits) < 1e-5


def test_a_jump_in_the_positions_begins_a_sample_as_in_transformers():
    row = packed([5, 8])
    row["position_ids"] = row["position_ids"].clone()
    row["position_ids"][0, 9:] += 3
    stock = tiny(initializer_range=0.2)
    assert relative_error(Booster().boost(copy.deepcopy(stock))[0](**row).logits, stock(**row).logits) < 1e-5
