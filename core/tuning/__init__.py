"""The three modes of a session: kernels, a server, and the whole optimize loop."""
