"""These families tune the kernels and commands that a user's Python file defines."""
