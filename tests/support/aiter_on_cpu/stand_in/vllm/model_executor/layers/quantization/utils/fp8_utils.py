def _maybe_pad_fp8_weight(weight):
    rows, columns = weight.shape
    if columns % 512:
        return weight
    return weight.new_zeros(rows, columns + 256)[:, :columns].copy_(weight)
