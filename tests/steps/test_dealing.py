"""Dealing a step's samples to the ranks."""

import random
from types import SimpleNamespace

from colossal_lite.steps.dealing import cost, deal


def test_dealing_balances_tokens_within_the_budget():
    chance = random.Random(0)
    for _ in range(200):
        lengths = [chance.randint(2, 300) for _ in range(chance.randint(1, 90))]
        ranks, budget = chance.randint(1, 5), chance.choice([1, 250, 1000, 10**6])
        dealt = deal(lengths, ranks, budget)
        bins = [[lengths[index] for index in members] for own in dealt for members in own]
        assert len({len(own) for own in dealt}) == 1 and len(dealt) == ranks
        assert sorted(index for own in dealt for members in own for index in members) == list(range(len(lengths)))
        assert all(len(members) == 1 or sum(members) <= budget for members in bins)
        loads = [sum(lengths[index] for members in own for index in members) for own in dealt]
        assert max(loads) - min(loads) <= max(lengths)


def test_a_long_sample_counts_for_more_than_its_tokens():
    config, lengths = SimpleNamespace(hidden_size=64, num_hidden_layers=2, vocab_size=100), [1000, *[100] * 20]
    (long,), (short,) = sorted(deal(lengths, 2, 4096, [cost(config, length, length) for length in lengths]))
    assert long == [0] and len(short) == 20
    assert cost(config, 100, 100) > cost(config, 100, 1) > 100
