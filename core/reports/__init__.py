"""Sessions for readers: status tables, reports, comparisons, and Optuna's storage."""
