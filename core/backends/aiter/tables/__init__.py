"""AITER's tuned tables, as of its commit e4048607 (August 2026)."""
