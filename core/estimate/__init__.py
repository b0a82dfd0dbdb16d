"""This package predicts the speed of kernels and servers, without running them."""
