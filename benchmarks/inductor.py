"""Inductor with an exported table against its default and its max-autotune, timed in alternation.

rocmtune tune benchmarks/inductor.py --session DIR
rocmtune export DIR --format inductor -o table.json
python benchmarks/inductor.py table.json
"""

import functools
import json
import statistics
import sys
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch._inductor.utils import fresh_cache

from rocmtune.core.api import CompiledFunction
from rocmtune.core.measure.timers import Call, Timer, shared_timer

BUNDLE, SAMPLES, SWEEP_BYTES = 32, 21, 1 << 28
SHAPES = [
    {"rows": rows, "width": width}
    for rows, width in ((262144, 32), (65536, 128), (2048, 256), (16384, 1024), (2048, 8192))
]


def matrices(count: int, shape: dict[str, Any], device: Any) -> list[Tensor]:
    sizes = shape["rows"], shape["width"]
    return [torch.randn(sizes, dtype=torch.bfloat16, device=device) for _ in range(count)]


def add_and_norm(x: Tensor, residual: Tensor) -> tuple[Tensor, Tensor]:
    total = x + residual
    return torch.nn.functional.rms_norm(total, total.shape[-1:]), total


def softmax_of_rows(x: Tensor) -> Tensor:
    return x.softmax(dim=-1)


norm = CompiledFunction(function=add_and_norm, inputs=functools.partial(matrices, 2), shapes=SHAPES)
softmax = CompiledFunction(
    function=softmax_of_rows, inputs=functools.partial(matrices, 1), shapes=SHAPES
)


def replay_of(
    timer: Timer, definition: CompiledFunction, copies: list[Any], options: dict[str, Any]
) -> Call:
    torch.compiler.reset()
    # Or a kernel of the same source would be reused, with its configuration.
    with fresh_cache(), torch._inductor.config.patch(options | {"compile_threads": 1}):
        function = torch.compile(definition.function)
        function(*copies[0])
        return timer.bundled([functools.partial(function, *inputs) for inputs in copies])


def main(table: Path) -> None:
    timer = shared_timer("cuda:0", SWEEP_BYTES)
    variants: dict[str, dict[str, Any]] = {
        "table": {"autotune_lookup_table": json.loads(table.read_text())},
        "default": {},
        "max-autotune": torch._inductor.list_mode_options("max-autotune-no-cudagraphs"),
    }
    gains: dict[str, list[float]] = {"default": [], "max-autotune": []}
    for definition in (norm, softmax):
        for shape in SHAPES:
            copies = [definition.inputs(dict(shape), timer.device) for _ in range(BUNDLE)]
            replays = {n: replay_of(timer, definition, copies, o) for n, o in variants.items()}
            rounds = [{n: timer.sample_us(r) for n, r in replays.items()} for _ in range(SAMPLES)]
            times_us = {n: statistics.median(each[n] for each in rounds) / BUNDLE for n in replays}
            texts = [f"{name} {time_us:.2f} us" for name, time_us in times_us.items()]
            print(definition.function.__name__, shape, *texts, sep=", ")
            for name, found in gains.items():
                found.append(times_us[name] / times_us["table"])
    for name, found in gains.items():
        mean = statistics.geometric_mean(found)
        print(f"against {name}: {mean:.3f}x, at worst {min(found):.3f}x")


if __name__ == "__main__":
    main(Path(sys.argv[1]))
