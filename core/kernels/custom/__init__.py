"""The user's own kernels and commands, from a Python file."""
