"""The runtime behind the Python API, which reads winners and runs them in a user's program."""
