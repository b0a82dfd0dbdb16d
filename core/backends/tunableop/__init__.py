"""Tunes and exports the GEMMs that PyTorch's TunableOp selects."""
