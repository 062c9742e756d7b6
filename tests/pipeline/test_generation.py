"""Answers through the stages are those of one process."""

from unittest import mock

import pytest

from colossal_lite import Booster
from colossal_lite.plugins.pipeline import runner
from tests.pipeline.common import deep, with_twin
from tests.ranks import run_ranks

PROMPTS = [[5, 9, 33], [7] * 12, [40, 41, 42, 43, 44], [5, 9, 33], [8]]
OPTIONS = [
    {"cache_implementation": "static"},
    {"do_sample": False},
    {"do_sample": True, "top_k": 20},
    {"num_beams": 3},
    {"eos_token_id": list(range(20))},
]


def answers(stages):
    def windowed():
        return deep(family="mistral", sliding_window=4)

    for build in (deep, windowed):
        booster, model, _, twin = with_twin("qlora", stages, build)
        alone = Booster().boost(twin)[0]
        for options in (options | {"seed": 3, "max_new_tokens": 6} for options in OPTIONS):
            expected = Booster().generate(alone, PROMPTS, **options)
            assert booster.generate(model, PROMPTS, **options) == expected
    lengths = []
    model.get_base_model().register_forward_pre_hook(
        lambda *call: lengths.append(call[2]["input_ids"].shape[1]), with_kwargs=True
    )
    cached = booster.generate(model, PROMPTS[:1] * 2, max_new_tokens=3)
    with mock.patch.object(runner, "decodes_with_cache", return_value=False), pytest.warns(match="reruns"):
        assert booster.generate(model, PROMPTS[:1] * 2, max_new_tokens=3) == cached
    assert lengths == [3, 1, 1, 3, 4, 5]
    assert booster.generate(model, PROMPTS[:1], max_new_tokens=3) == cached[:1]


@pytest.mark.parametrize(("ranks", "stages"), [(3, 3), (4, 2)])
def test_greedy_sampled_and_beam_answers(ranks, stages):
    run_ranks(ranks, answers, stages)
