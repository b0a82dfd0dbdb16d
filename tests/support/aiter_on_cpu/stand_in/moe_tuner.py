"""Stands in for AITER's MoE tuner. The kernel that its profile likes best is slow as a whole."""

import argparse
import csv
import random
from pathlib import Path

import torch

# Each kernel's time in the profile, and in the whole operator, which discards one of them.
KERNELS = {
    "discarded": (5, None),
    "flattering": (10, 130),
    "good": (20, 50),
    "broken": (30, None),
    "failed": (-1, None),
}
# Its mode for MXFP4 times a whole layer, so this one looks slower than any in the profile.
PAIR, PAIR_LAYER_US, PAIR_OPERATOR_US = "flydsl_mxmoe_g1", 400, 25
DEFAULT_US = 100
torch.set_default_device("meta")  # As the real script makes the GPU the default.


def rows_of(path):
    return list(csv.DictReader(Path(path).read_text().splitlines()))


class FmoeTuner:
    def __init__(self, name, key, results, description):
        self.parser = argparse.ArgumentParser()
        for flag in ("-i", "-o", "-o2", "--mp"):
            self.parser.add_argument(flag)
        self.parser.add_argument("--mxfp4-flydsl", action="store_true")

    def get_untuned_gemm_list(self, path):
        return rows_of(path)

    def _clear_op_caches(self):
        pass

    def run_config(self, arguments):
        from aiter.fused_moe import fused_moe

        assert torch.empty(0).is_meta
        [shape] = self.untunedf
        row = fused_moe(shape)
        time_us = (
            (KERNELS | {PAIR: (0, PAIR_OPERATOR_US)})[row["kernelName1"]][1] if row else DEFAULT_US
        )
        if time_us is None:
            return [{"e2e_us": 5.0, "status": "mismatch:err_ratio=0.9"}]
        return [{"e2e_us": time_us + random.random(), "status": "ok"}]


if __name__ == "__main__":
    arguments = FmoeTuner("", [], [], "").parser.parse_args()
    [shape] = rows_of(arguments.i)
    lines = [
        f"gfx,cu_num,{','.join(shape)},block_m,ksplit,kernelName1,err1,kernelName2,us,run_1stage"
    ]
    timed = {PAIR: (PAIR_LAYER_US, None)} if arguments.mxfp4_flydsl else KERNELS
    for name, (time_us, _) in timed.items():
        lines.append(f"gfx950,256,{','.join(shape.values())},32.0,0,{name},0.3%,,{time_us},1")
    Path(arguments.o if arguments.mxfp4_flydsl else arguments.o2).write_text(
        "\n".join(lines) + "\n"
    )
    (Path(__file__).parents[2] / "aiter/configs/profile_fmoe.csv").write_text("a log")
