"""Where a model is cut."""

import itertools
import random

import pytest
import torch
import transformers

from colossal_lite.plugins.pipeline.cut import Load, balance
from colossal_lite.plugins.pipeline.plugin import cut_of
from colossal_lite.steps.dealing import deal
from colossal_lite.transforms.context import Context
from tests.pipeline.common import deep


def test_the_largest_share_is_the_least_of_all_cuts():
    draw = random.Random(0)
    for _ in range(30):
        first, *blocks, last = (Load(draw.uniform(1, 9), draw.uniform(1, 9)) for _ in range(9))
        loads = torch.tensor(blocks, dtype=torch.float64)
        loads[[0, -1]] += torch.tensor([first, last], dtype=torch.float64)

        def largest(counts, loads=loads):
            return max((part.sum(0) / loads.sum(0)).max().item() for part in loads.split(counts))

        least = min(largest([a, b - a, 7 - b]) for a, b in itertools.combinations(range(1, 7), 2))
        assert largest(balance(first, blocks, last, 3)) == pytest.approx(least)


def test_the_embedding_counts_in_bytes_and_the_head_in_work_too():
    assert cut_of(deep(num_hidden_layers=9), 3, Context()).block_counts == (3, 3, 3)
    # Each is as large as two blocks.
    assert cut_of(deep(num_hidden_layers=16, vocab_size=1152), 3, Context()).block_counts == (5, 6, 5)
    assert cut_of(deep(num_hidden_layers=16, vocab_size=4608), 2, Context()).block_counts == (10, 6)


class Gossiping(transformers.LlamaForCausalLM):
    """The last block reads what the first has left on the model."""

    def __init__(self, config):
        super().__init__(config)
        first, *_, last = (block.mlp for block in self.model.layers)
        first.register_forward_hook(lambda _, __, output: vars(self).update(left=output))
        last.register_forward_hook(lambda _, __, output: output + vars(self).pop("left", 0))
        self.register_forward_pre_hook(lambda *_: vars(self).update(left=0))


def test_blocks_that_share_what_does_not_travel_are_refused():
    with pytest.raises(ValueError, match="share more than they take and return"):
        cut_of(Gossiping(deep().config), 2, Context())


def test_a_model_that_lacks_a_block_of_its_config_is_refused():
    model = deep()
    model.model.layers[3] = model.model.layers[0]
    with pytest.raises(ValueError, match=r"has no model\.layers\.3 of its own"):
        cut_of(model, 2, Context())
    del (model := deep()).model.layers[4]
    with pytest.raises(ValueError, match=r"has no model\.layers\.4"):
        cut_of(model, 2, Context())


def test_a_step_that_fits_one_micro_batch_is_split_to_keep_the_stages_busy():
    counts = [len(deal([100] * 16, 1, 2048, stages=stages)[0]) for stages in (1, 2, 4, 64)]
    assert counts == [1, 4, 6, 16]
