"""The linear layer, `x[M,K] @ w[N,K].T + bias[N]`."""
