"""Collectives through torch.distributed: RCCL or NCCL on GPUs, and gloo on a CPU."""
