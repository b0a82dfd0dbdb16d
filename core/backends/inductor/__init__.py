"""The reduction and pointwise kernels that torch.compile generates for a user's function."""
