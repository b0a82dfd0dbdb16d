"""The runtime behind the Python API reads winners, and runs them in a user's program."""
