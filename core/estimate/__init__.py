"""Predicts what kernels and servers will take, without running them."""
