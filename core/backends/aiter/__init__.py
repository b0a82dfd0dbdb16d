"""The backends of AITER, as of its commit e4048607. None of these calls has run on an AMD GPU."""
