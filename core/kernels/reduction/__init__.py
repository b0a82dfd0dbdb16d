"""The reduction families, softmax and RMSNorm with a residual, keep their rows in registers."""
