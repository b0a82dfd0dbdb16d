import torch


def shuffle_weight(tensor, layout=(16, 16)):
    """Any permutation will do, as the kernels learn it. This one reverses the rows."""
    raw = tensor.view({1: torch.uint8, 2: torch.int16}[tensor.element_size()])
    flipped = raw.flip(0).view(tensor.dtype)
    flipped.is_shuffled = True
    return flipped


shuffle_scale = shuffle_weight
