"""Inference servers: their commands, their processes, and the load that measures them."""
