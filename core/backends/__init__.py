"""The backends are the libraries whose kernels are tuned, and that load the winners."""
