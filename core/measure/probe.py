"""The probe measures a device's matrix throughput and memory bandwidth.

The engine builds its job, so torch is imported only in the functions that a worker runs.
"""

from __future__ import annotations

import functools
import statistics
import time
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import TYPE_CHECKING

from rocmtune.core.hardware import roofline
from rocmtune.core.hardware.architectures import fp8_names
from rocmtune.core.hardware.probe_cache import Probe, ProbeKey
from rocmtune.core.measure import triton_binary
from rocmtune.core.measure.triton_binary import Argument, TritonBinary
from rocmtune.core.session.records import Environment, RoofLimit
from rocmtune.core.workers.jobs import Heartbeat

if TYPE_CHECKING:
    import torch

    from rocmtune.core.measure.timers import Timer


# A power-capped GPU takes about a second to settle on its clock.
_SUSTAIN_S = 1.6
_STREAM_S = 0.6
_TRYOUT_S = 0.05
_SAMPLE_US = 20_000
_MATRIX_STEPS = 1024
_PROGRAMS_PER_UNIT = 8
_MIB = 1 << 20

ProbeWork = tuple[Callable[[], object], float]
"""A piece of work is a call, and the number of operations or bytes in it."""

_MODULE = "rocmtune.core.measure.probe_kernels"
_DEPTHS = {"fp32": 16, "tf32": 64, "bf16": 128, "fp16": 128, "fp8": 256, "int8": 256}


@dataclass(frozen=True)
class ProbeJob:
    """This job measures the roof of the environment's first device."""

    environment: Environment

    def run(self, heartbeat: Heartbeat) -> Probe:
        return measure(self.environment, heartbeat)


def measure(environment: Environment, heartbeat: Heartbeat) -> Probe:
    """Measures the roof. What cannot be measured is left out with a note; tables stand in."""
    import torch

    from rocmtune.core.measure.timers import shared_timer

    is_cpu = environment.kind == "cpu"
    timer = shared_timer("cpu" if is_cpu else f"cuda:{environment.devices[0].index}", 0)
    notes: list[str] = []

    def rate_of(
        name: str, make: Callable[[], Sequence[ProbeWork]], duration_s: float
    ) -> float | None:
        heartbeat()
        try:
            work = max(make(), key=lambda work: _rate(timer, work, _TRYOUT_S))
            return _rate(timer, work, duration_s)
        except Exception as error:
            cause = str(error).strip().rpartition("\n")[2] or type(error).__name__
            notes.append(f"{name} was not measured: {cause}")
            return None

    flops: dict[str, RoofLimit] = {}
    if is_cpu:
        for precision, dtype in _cpu_types(environment).items():
            if rate := rate_of(precision, functools.partial(_library_gemm, dtype), _SUSTAIN_S):
                flops[precision] = RoofLimit(rate, "library")
        # A 16-bit GEMM can always be computed in fp32.
        for precision in ("bf16", "fp16") if "fp32" in flops else ():
            rates = flops.get(precision, flops["fp32"]), flops["fp32"]
            flops[precision] = max(rates, key=lambda limit: limit.value)
    else:
        _compile_side_by_side(environment)
        peaks = roofline.roof_of(environment, None).vendor_flops
        for precision in precisions(environment):
            loops = functools.partial(_matrix_work, precision, environment, timer.device)
            if rate := rate_of(precision, loops, _SUSTAIN_S):
                # NVIDIA's peaks assume a lower clock than a GPU with power to spare runs at.
                if rate > peaks.get(precision, rate):
                    notes.append(
                        f"{precision} ran at {rate / 1e12:.1f} TFLOP/s; capped at the peak"
                    )
                flops[precision] = RoofLimit(min(rate, peaks.get(precision, rate)), "probe")

    wanted_bytes = max(16 * environment.cache_bytes, (256 if is_cpu else 4096) * _MIB)
    size_bytes = min(wanted_bytes, timer.free_bytes() // 4) // _MIB * _MIB
    streams = {}
    if size_bytes < 4 * environment.cache_bytes:
        notes.append("bandwidth was not measured: too little free memory to get past the cache")
    else:
        data = torch.empty(size_bytes // 4, device=timer.device).uniform_()
        for name, make in (("read", _reads), ("copy", _copies)):
            if rate := rate_of(name, functools.partial(make, data, environment), _STREAM_S):
                streams[name] = rate
    return Probe(key=ProbeKey.of(environment), flops=flops, streams=streams, notes=notes)


def _rate(timer: Timer, work: ProbeWork, duration_s: float) -> float:
    """Returns the rate per second over the second half of the time, when clocks have settled."""
    call, amount = work
    call()
    count = max(1, int(_SAMPLE_US / timer.sample_us(call)))

    def burst() -> None:
        for _ in range(count):
            call()

    times_us, until = [timer.sample_us(burst)], time.monotonic() + duration_s
    while time.monotonic() < until:
        times_us.append(timer.sample_us(burst))
    return amount * count / statistics.median(times_us[len(times_us) // 2 :]) * 1e6


def _compile_side_by_side(environment: Environment) -> None:
    """Fills the disk cache. A failure is ignored, since it shows again when the loop is run."""
    binaries = read_streams(environment)
    for precision in precisions(environment):
        binaries += matrix_loops(precision, environment)
    with ThreadPoolExecutor() as pool:
        pool.submit(binaries[0].build).exception()  # Triton's first use sets up shared state.
        pool.map(TritonBinary.build, binaries[1:])


def _matrix_work(precision: str, environment: Environment, device: torch.device) -> list[ProbeWork]:
    import torch

    dtype = getattr(torch, precisions(environment)[precision][1])
    programs = _PROGRAMS_PER_UNIT * environment.compute_units
    loops: list[ProbeWork] = []
    for binary in matrix_loops(precision, environment):
        m, n, k = (dict(binary.constants)[f"BLOCK_{axis}"] for axis in "MNK")
        # Random, since zeros draw less power and so run at clocks that real data never sees.
        scale = 16 if precision == "int8" else 1
        a, b = ((torch.randn(rows, k, device=device) * scale).to(dtype) for rows in (m, n))
        out = torch.empty(m, n, device=device, dtype=torch.int32 if scale > 1 else torch.float32)
        launch = triton_binary.load(binary, (programs, 1, 1))
        call = functools.partial(launch, a, b, out, _MATRIX_STEPS)
        call()
        # A loop that the compiler had shortened would give any rate.
        expected = _MATRIX_STEPS * (a.double() @ b.double().t())
        if not (out - expected).norm() <= 0.5 * expected.norm():
            raise ArithmeticError("the matrix loop gave a wrong result")
        loops.append((call, 2.0 * m * n * k * _MATRIX_STEPS * programs))
    return loops


def _cpu_types(environment: Environment) -> dict[str, torch.dtype]:
    import torch

    halves = {"bf16": torch.bfloat16, "fp16": torch.float16}
    native = {name: t for name, t in halves.items() if f"onednn_{name}" in environment.features}
    return {"fp32": torch.float32, **native}


def _library_gemm(dtype: torch.dtype) -> list[ProbeWork]:
    import torch

    gemms: list[ProbeWork] = []
    for size in (512, 1536):
        a, b, out = (torch.randn(size, size).to(dtype) for _ in range(3))
        gemms.append((functools.partial(torch.mm, a, b.t(), out=out), 2.0 * size**3))
    return gemms


def _reads(data: torch.Tensor, environment: Environment) -> list[ProbeWork]:
    if environment.kind == "cpu":
        return [(data.sum, data.nbytes), (data.max, data.nbytes)]
    reads: list[ProbeWork] = []
    for binary in read_streams(environment):
        constants = dict(binary.constants)
        sums = data.new_empty(data.numel() // (constants["BLOCK"] * constants["BLOCKS"]))
        launch = triton_binary.load(binary, (len(sums), 1, 1))
        reads.append((functools.partial(launch, data, sums), data.nbytes))
    return reads


def _copies(data: torch.Tensor, environment: Environment) -> list[ProbeWork]:
    import torch

    return [(functools.partial(torch.empty_like(data).copy_, data), 2.0 * data.nbytes)]


def precisions(environment: Environment) -> dict[str, tuple[str, str]]:
    """Returns the precisions that the GPU has natively, with Triton's and torch's type names."""
    types = {"bf16": ("bf16", "bfloat16"), "fp16": ("fp16", "float16")}
    capability = int(environment.arch[3:]) if environment.kind == "cuda" else 0
    if fp8 := fp8_names(environment.arch):
        types["fp8"] = fp8
    types["int8"] = "i8", "int8"
    if environment.arch == "gfx942" or capability >= 80:
        types["tf32"] = "fp32", "float32"
    # NVIDIA's matrix cores have no plain fp32, so the table stands in for it.
    return types | ({"fp32": ("fp32", "float32")} if environment.kind == "rocm" else {})


def matrix_loops(precision: str, environment: Environment) -> list[TritonBinary]:
    """Returns the loops to try for a precision. The fastest gives the roof."""
    depth = _DEPTHS[precision]
    if environment.kind == "rocm":
        # Shallow enough that both tiles stay in registers; once with each size of instruction.
        depth = max(16, depth // 4)
        variants = [(128, 128, {"num_warps": 4, "matrix_instr_nonkdim": size}) for size in (16, 32)]
    else:
        variants = [(128, 256, {"num_warps": 8}), (128, 128, {"num_warps": 4})]
    operand = f"*{precisions(environment)[precision][0]}"
    return [
        TritonBinary(
            _MODULE,
            "matrix_loop",
            environment.arch,
            environment.lds_bytes,
            arguments=(
                Argument("a_ptr", operand, multiple_of_16=True),
                Argument("b_ptr", operand, multiple_of_16=True),
                Argument(
                    "out_ptr", "*i32" if precision == "int8" else "*fp32", multiple_of_16=True
                ),
                Argument("steps", "i32"),
            ),
            constants=(
                ("BLOCK_M", block_m),
                ("BLOCK_N", block_n),
                ("BLOCK_K", depth),
                ("TF32", precision == "tf32"),
            ),
            options=tuple(options.items()),
        )
        for block_m, block_n, options in variants
    ]


def read_streams(environment: Environment) -> list[TritonBinary]:
    """Returns the kernels to try for the read bandwidth."""
    return [
        TritonBinary(
            _MODULE,
            "read_stream",
            environment.arch,
            environment.lds_bytes,
            arguments=(
                Argument("in_ptr", "*fp32", multiple_of_16=True),
                Argument("out_ptr", "*fp32", multiple_of_16=True),
            ),
            constants=(("BLOCK", block), ("BLOCKS", blocks)),
            options=(("num_warps", warps),),
        )
        for block, blocks, warps in ((2048, 4, 4), (4096, 8, 8))
    ]
