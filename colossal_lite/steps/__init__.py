"""Whole steps: every rank is given all the items, runs its share, and gets the result of them all."""
