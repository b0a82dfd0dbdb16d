"""Reductions over rows that stay in registers: RMSNorm with a residual, and softmax."""
