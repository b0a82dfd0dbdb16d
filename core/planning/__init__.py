"""Chooses what to launch, from the estimator's forecasts."""
