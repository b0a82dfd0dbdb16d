"""Does any real kernel beat the probed roof? Run `rocmtune probe` first.

Times the vendor's GEMMs in every precision, and some streaming kernels, in short bursts from an
idle GPU, which is when they run fastest. Exits with 1 if one is above its roof.

    python benchmarks/roof.py
"""

import functools
import sys
import time
from collections.abc import Iterator

import torch

from rocmtune.core.hardware import identity, probe_cache, roofline
from rocmtune.core.measure.probe import precisions
from rocmtune.core.measure.timers import Call, shared_timer
from rocmtune.core.session.records import Cost, Environment

SIZE = 8192


def kernels(here: Environment) -> Iterator[tuple[str, Call, Cost]]:
    one = torch.ones((), device="cuda")
    for precision, (_, dtype_name) in precisions(here).items():
        scale = 16 if precision == "int8" else 1
        dtype = getattr(torch, dtype_name)
        a, b = ((torch.randn(SIZE, SIZE, device="cuda") * scale).to(dtype) for _ in range(2))
        torch.set_float32_matmul_precision("high" if precision == "tf32" else "highest")
        call = functools.partial(torch._int_mm if precision == "int8" else torch.mm, a, b.t())
        if precision == "fp8":
            call = functools.partial(
                torch._scaled_mm, a, b.t(), one, one, out_dtype=torch.bfloat16, use_fast_accum=True
            )
        yield f"{precision} GEMM, {SIZE} cubed", call, Cost(2 * SIZE**3, 3 * a.nbytes, precision)

    data = torch.randn(1 << 16, 1 << 15, device="cuda", dtype=torch.bfloat16)
    row, out = data[:1].clone(), torch.empty_like(data)
    streams: dict[str, tuple[Call, int]] = {
        "bf16 GEMM, M = 1": (lambda: row @ data.t(), 1),
        "sum": (data.sum, 1),
        "fill": (lambda: out.fill_(1.5), 1),
        "copy": (lambda: out.copy_(data), 2),
        "add": (lambda: out.add_(data), 3),
    }
    for name, (stream, passes) in streams.items():
        yield f"{name}, 4 GiB", stream, Cost(0, passes * data.nbytes, "bf16")


def main() -> int:
    here, _ = identity.inspect("0")
    probe = probe_cache.find(here)
    if probe is None:
        sys.exit("run `rocmtune probe` first")
    roof, timer = roofline.roof_of(here, probe), shared_timer("cuda:0", 0)
    highest = 0.0
    for name, call, cost in kernels(here):
        call()
        time.sleep(0.2)
        found = roofline.attainment(roof, cost, min(timer.sample_us(call) for _ in range(10)))
        if found:
            highest = max(highest, found.ratio)
            print(f"| {name} | {found.ratio:.1%} of the {found.bound} roof ({found.limit.layer}) |")
    return int(highest > 1)


if __name__ == "__main__":
    sys.exit(main())
