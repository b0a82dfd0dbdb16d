"""How quick and how light is the console, on a real pseudo-terminal?

    python -m benchmarks.console [80] [200]

The large sessions are made up, and so is the one that tunes: a writer adds trials at an H100's
pace, with eight GPUs' readings, since a CPU's tuning would be far slower.
"""

import contextlib
import fcntl
import itertools
import multiprocessing
import os
import random
import select
import statistics
import struct
import subprocess
import sys
import tempfile
import termios
import time
from collections.abc import Iterator
from pathlib import Path

import psutil

from rocmtune import sample_sessions
from rocmtune.core.hardware import parts, roofline
from rocmtune.core.kernels.gemm.shape import GemmShape
from rocmtune.core.session import places, store
from rocmtune.core.session.lock import WriterLock
from rocmtune.core.session.records import Device, Environment, Params, Reading, Run, Target, Trial
from rocmtune.core.session.settings import Settings

SIZES = ((80, 24), (200, 60))
TRIALS, TRIALS_A_SECOND, GPUS = 100_000, 35, 8
_CURSOR = b"48;2;48;48;48m>"
_WATCHED_S, _KEYS = 6, 60
_BETWEEN_KEYS_S = 0.03, 0.3


class Terminal:
    """A console that runs on a pseudo-terminal of the given size."""

    def __init__(self, folder: Path | None, size: tuple[int, int]) -> None:
        self._ours, theirs = os.openpty()
        fcntl.ioctl(theirs, termios.TIOCSWINSZ, struct.pack("4H", size[1], size[0], 0, 0))
        program = [sys.executable, "-c", "from rocmtune.cli.console import main; main()"]
        env = os.environ | {"TERM": "xterm-256color", "COLORTERM": "truecolor"}
        started_at = time.monotonic()
        self.process = subprocess.Popen(
            [*program, *filter(None, [folder])], stdin=theirs, stdout=theirs, stderr=theirs, env=env
        )
        os.close(theirs)
        seen = self._until(b"rocmtune", b"Telemetry")
        self.first_frame_s = time.monotonic() - started_at
        self._until(_CURSOR, seen=seen)
        self.ready_s = time.monotonic() - started_at
        self.bytes_in(1)

    def bytes_in(self, duration_s: float) -> int:
        count, deadline = 0, time.monotonic() + duration_s
        while (left_s := deadline - time.monotonic()) > 0:
            if select.select([self._ours], [], [], left_s)[0]:
                count += len(os.read(self._ours, 1 << 16))
        return count

    def key_to_screen_ms(self, panel: bytes, rows: int = 20) -> str:
        """Reports the time from a key to the cursor being drawn on its new row."""
        os.write(self._ours, panel)
        self.bytes_in(1)
        times_ms = []
        for key in itertools.islice(itertools.cycle(b"j" * rows + b"k" * rows), _KEYS):
            pressed_at = time.monotonic()
            os.write(self._ours, bytes([key]))
            self._until(_CURSOR)
            times_ms.append(1000 * (time.monotonic() - pressed_at))
            self.bytes_in(random.uniform(*_BETWEEN_KEYS_S))
        high = statistics.quantiles(times_ms, n=20)[-1]
        return f"{statistics.median(times_ms):.0f} / {high:.0f} ms"

    def load(self) -> str:
        process = psutil.Process(self.process.pid)
        before_s = sum(process.cpu_times()[:2])
        sent = self.bytes_in(_WATCHED_S)
        share = (sum(process.cpu_times()[:2]) - before_s) / _WATCHED_S
        return f"{share:.1%} of a core, {sent / _WATCHED_S / 1000:.1f} KB/s"

    def close(self) -> None:
        os.close(self._ours)
        self.process.wait()

    def _until(self, *texts: bytes, seen: bytes = b"") -> bytes:
        while not any(text in seen for text in texts):
            if not select.select([self._ours], [], [], 20)[0]:
                raise TimeoutError(f"the console never showed {texts}")
            seen = seen[-64:] + os.read(self._ours, 1 << 16)
        return seen


def trial_of(target_id: int, number: int) -> Trial:
    params: Params = {f"block_{name}": 16 << random.randrange(5) for name in "mnk"}
    params |= {"num_warps": 4, "num_stages": 2, "split_k": 1 + number % 8}
    return Trial(
        target_id=target_id,
        provider="triton",
        params=params,
        is_baseline=number == 0,
        state="complete",
        error=random.uniform(0.001, 0.004),
        results={"coarse": {"time_us": random.uniform(100, 900), "spread": random.random() / 50}},
    )


def make_session(folder: Path, targets: int, trials_each: int, unbegun: int = 0) -> Path:
    part = parts.PARTS["mi300x"]
    environment = Environment(
        kind="rocm",
        name="made up",
        arch=part.arch,
        compute_units=part.compute_units,
        memory_bytes=1 << 37,
        cache_bytes=1 << 28,
        devices=tuple(map(Device, range(GPUS))),
    )
    run = Run(inputs=["made up"], settings=Settings(), created_by="", environment=environment)
    run.roof = roofline.build_roof(part.name, part)
    shapes = [GemmShape(1 + n, 4096, 4096).target("") for n in range(targets + unbegun)]
    for shape in shapes[:targets]:
        shape.state = "done"
    trials = [trial_of(1 + t, n) for t in range(targets) for n in range(trials_each)]
    folder.mkdir()
    store.create(folder, [run, *shapes, *trials])
    return folder


def pretend_to_tune(folder: Path) -> None:
    lock = WriterLock.acquire(folder, wait_s=1)
    assert lock is not None
    writer = store.Writer(folder)
    lock.announce_engine()
    waiting: list[Target] = [t for t in writer.session.targets.values() if t.state != "done"]
    for count, (target, number) in enumerate(itertools.product(waiting, range(32))):
        target.state = "searching" if number < 31 else "done"
        writer.save(target, trial_of(target.id, number))
        if count % TRIALS_A_SECOND == 0:
            writer.session.run.elapsed_s += 1
            writer.save(writer.session.run, *map(reading_of, range(GPUS)))
        time.sleep(1 / TRIALS_A_SECOND)


def reading_of(device: int) -> Reading:
    scales = {"utilisation_percent": 100, "clock_mhz": 2100, "power_w": 750, "temperature_c": 90}
    metrics = {name: scale * random.uniform(0.6, 1) for name, scale in scales.items()}
    return Reading(device=device, name=f"GPU {device}", source="made up", metrics=metrics)


@contextlib.contextmanager
def being_tuned(folder: Path) -> Iterator[None]:
    writer = multiprocessing.Process(target=pretend_to_tune, args=(folder,))
    writer.start()
    while store.peek(folder).engine_pid is None:
        time.sleep(0.1)
    yield
    writer.kill()
    writer.join()


def main(scratch: Path) -> None:
    os.environ["ROCMTUNE_HOME"] = str(scratch)
    sample = sample_sessions.working_copy(sample_sessions.recorded_sessions()[-1])
    many = make_session(scratch / "many", TRIALS // 32, 32, unbegun=200)
    one = make_session(scratch / "one", 1, TRIALS)
    usual = make_session(scratch / "usual", 24, 32, unbegun=132)
    print("keys: median / 95th percentile, in the candidates and in the queue")
    for size in [size for size in SIZES if str(size[0]) in sys.argv[1:] or not sys.argv[1:]]:
        print("{} x {}".format(*size))
        frames_s = []
        for last in (False, False, True):
            with contextlib.closing(Terminal(sample, size)) as terminal:
                frames_s.append(terminal.ready_s)
                if last:
                    print(
                        f"  a sample: shown in {sorted(frames_s)[1]:.2f} s; idle, {terminal.load()}"
                    )
        places.remember(one)
        places.remember(many)
        with contextlib.closing(Terminal(None, size)) as terminal:
            keys = terminal.key_to_screen_ms(b"3", rows=4)
            print(
                f"  the first screen, with both large sessions: shown in {terminal.ready_s:.2f} s; "
                f"keys {keys}; idle, {terminal.load()}"
            )
        with being_tuned(usual), contextlib.closing(Terminal(usual, size)) as terminal:
            print(f"  156 targets, tuning: {terminal.load()}")
        for name, folder, panels in (("one target", one, b"3"), ("3,125 targets", many, b"32")):
            with contextlib.closing(Terminal(folder, size)) as terminal:
                keys = ", ".join(terminal.key_to_screen_ms(bytes([panel])) for panel in panels)
                frames = (
                    f"first frame {terminal.first_frame_s:.2f} s, shown in {terminal.ready_s:.1f} s"
                )
                print(
                    f"  {TRIALS:,} trials of {name}: {frames}; keys {keys}; idle, {terminal.load()}"
                )
        with being_tuned(many), contextlib.closing(Terminal(many, size)) as terminal:
            load = terminal.load()
            # First to a finished target: the one being tuned may have too few rows to move in.
            keys = ", ".join(map(terminal.key_to_screen_ms, (b"2g3", b"2")))
            print(f"  the same, tuning: keys {keys}; {load}")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        main(Path(folder))
