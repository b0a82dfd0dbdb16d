"""Collectives run through torch.distributed: on RCCL or NCCL with GPUs, and on gloo without."""
