"""Opus's kernels. The installed module has only number 200."""

from types import SimpleNamespace


def _kernels(*sizes):
    return {
        number: SimpleNamespace(name=f"opus_{number}", B_M=128, B_N=b_n, B_K=128, has_oob=True)
        for number, b_n in sizes
    }


kernels_list = _kernels((200, 64), (201, 64), (202, 96))
SPLITK_KIDS = {201}
gfx942_a8w8_kernels_list = _kernels((11000, 128), (11001, 96))
