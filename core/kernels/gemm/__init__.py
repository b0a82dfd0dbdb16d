"""The GEMM families compute a linear layer, `x[M,K] @ w[N,K].T + bias[N]`."""
