"""This package chooses what to launch, from the estimator's forecasts."""
