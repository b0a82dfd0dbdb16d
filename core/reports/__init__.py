"""Exports, HTML and Markdown reports, comparisons, and Optuna's storage."""
