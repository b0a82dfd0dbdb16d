"""This package runs jobs in replaceable worker processes, and leases GPUs to them."""
