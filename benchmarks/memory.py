"""How much memory do the engine, its workers and a console take as a run goes on?

    python -m benchmarks.memory [SECONDS]

It tunes tiny GEMMs on the CPU, so that trials come as fast as they can.
"""

import contextlib
import os
import sys
import tempfile
from pathlib import Path

import psutil

from rocmtune.core.client.new_session import TuneRequest
from rocmtune.core.engine import steering
from rocmtune.core.engine.launch import launch
from rocmtune.core.session import store

from .console import SIZES, Terminal

_READINGS = 8
_SETTINGS = {"device": "cpu", "stack": "builtin", "cache": "warm", "warmup_ms": 0, "finalists": 1}


def mib_of(*processes: psutil.Process) -> str:
    total = 0
    for process in processes:
        with contextlib.suppress(psutil.NoSuchProcess):
            total += process.memory_info().rss
    return f"{total / 2**20:8.0f}"


def main(scratch: Path, duration_s: float) -> None:
    os.environ["ROCMTUNE_HOME"] = str(scratch)
    shapes = scratch / "shapes.csv"
    shapes.write_text("".join(f"{1 + n % 20},{32 + n // 20},64\n" for n in range(2000)))
    folder = launch(TuneRequest([str(shapes)], scratch / "session", overrides=_SETTINGS)).folder
    session = store.load(folder)
    engine = psutil.Process(session.engine_pid)
    print("  trials  engine workers console  (MiB)")
    try:
        with contextlib.closing(Terminal(folder, SIZES[0])) as terminal:
            console = psutil.Process(terminal.process.pid)
            for _ in range(_READINGS):
                terminal.bytes_in(duration_s / _READINGS)
                store.refresh(session)
                sizes = mib_of(engine) + mib_of(*engine.children()) + mib_of(console)
                print(f"{len(session.trials):8}{sizes}", flush=True)
    finally:
        steering.stop(folder)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as temporary:
        main(Path(temporary), float(sys.argv[1]) if sys.argv[1:] else 240)
