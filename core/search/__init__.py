"""Which candidate to try next, and whether the best of them is a gain."""
