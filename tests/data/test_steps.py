"""Dealing a step's samples to the ranks."""

import random

from colossal_lite.data import steps


def test_dealing_balances_tokens_within_the_budget():
    chance = random.Random(0)
    for _ in range(200):
        lengths = {index: chance.randint(2, 300) for index in range(chance.randint(1, 90))}
        ranks, budget = chance.randint(1, 5), chance.choice([1, 250, 1000, 10**6])
        dealt = steps.deal(lengths, ranks, budget)
        bins = [members for own in dealt for members in own]
        assert len({len(own) for own in dealt}) == 1 and len(dealt) == ranks
        assert sorted(index for members in bins for index in members) == list(lengths)
        assert all(len(members) == 1 or sum(map(lengths.get, members)) <= budget for members in bins)
        loads = [sum(lengths[index] for members in own for index in members) for own in dealt]
        assert max(loads) - min(loads) <= max(lengths.values())
