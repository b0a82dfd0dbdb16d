"""The backend of the GEMMs that PyTorch's TunableOp selects."""
