"""Chooses which candidate to try next, and judges whether the best of them is a gain."""
