"""The timers take one sample: of a graph replay on a GPU, or by the wall clock on a CPU."""

import functools
import gc
import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence

import torch

from rocmtune.core.hardware import host
from rocmtune.core.measure import cpu_waits
from rocmtune.core.workers.garbage import no_collection

Call = Callable[[], object]

_IDLE_AFTER_S = 0.1
_SHORTEST_SPIN_CYCLES = 200_000
_LONGEST_SPIN_CYCLES = 4_000_000


class Timer(ABC):
    """A timer takes samples on one device, and sweeps the device's cache before each."""

    name: str

    def __init__(self, device: torch.device, sweep_bytes: int) -> None:
        self.device = device
        # Ones, because untouched CPU pages are all the same page.
        self._sweep = torch.ones(sweep_bytes // 4, device=device)
        self._last_used_at = 0.0
        self.waited_us = 0.0
        """This is how much of the latest sample may have been spent waiting for a CPU."""

    def sample_us(self, call: Call) -> float:
        """Times `call` once, with its inputs out of the cache unless the cache mode is warm."""
        self._lead_in()
        elapsed_us = self._elapsed_us(call)
        self._last_used_at = time.monotonic()
        return elapsed_us

    def wake(self, warmup_ms: float) -> None:
        """Brings an idle device's clocks up, with work that no candidate is charged for."""
        if time.monotonic() - self._last_used_at > _IDLE_AFTER_S:
            until = time.monotonic() + warmup_ms / 1000
            while time.monotonic() < until:
                self.sample_us(lambda: None)

    def _lead_in(self) -> None:
        # Reading evicts as well as writing does, and leaves no dirty lines for the candidate to
        # write back.
        if self._sweep.numel():
            self._sweep.sum()

    @abstractmethod
    def bundled(self, calls: Sequence[Call]) -> Call:
        """Returns one call that makes all of these, in order. Building it runs none of them."""

    @abstractmethod
    def _elapsed_us(self, call: Call) -> float: ...

    @abstractmethod
    def synchronize(self) -> None: ...

    @abstractmethod
    def free_bytes(self) -> int: ...

    def foreign_bytes(self) -> int:
        """Returns the memory that other processes hold on a GPU, or 0 if it is little."""
        return 0


class WallClockTimer(Timer):
    """This timer times CPU work by the wall clock, and notes how long it waited for a core."""

    name = "wall clock"

    def __init__(self, device: torch.device, sweep_bytes: int) -> None:
        torch.set_num_threads(min(torch.get_num_threads(), host.usable_cpu_count()))
        super().__init__(device, sweep_bytes)

    def bundled(self, calls: Sequence[Call]) -> Call:
        def run_all() -> None:
            for call in calls:
                call()

        return run_all

    def _elapsed_us(self, call: Call) -> float:
        before = cpu_waits.WaitCounters.now()
        start_ns = time.perf_counter_ns()
        call()
        elapsed_us = (time.perf_counter_ns() - start_ns) / 1000
        self.waited_us = cpu_waits.WaitCounters.now().waited_since_us(before)
        return elapsed_us

    def synchronize(self) -> None:
        """Does nothing, since a CPU call returns when it is done."""

    def free_bytes(self) -> int:
        return host.free_memory_bytes()


class GraphTimer(Timer):
    """This timer replays a captured graph between two events. The same calls drive HIP and CUDA."""

    name = "graph replay"

    def __init__(self, device: torch.device, sweep_bytes: int) -> None:
        torch.cuda.set_device(device)
        # The default stream cannot be captured. Using one other stream for everything means that
        # the vendor library's workspace for it exists before any capture.
        torch.cuda.set_stream(torch.cuda.Stream())
        super().__init__(device, sweep_bytes)
        self._start = torch.cuda.Event(enable_timing=True)
        self._end = torch.cuda.Event(enable_timing=True)
        self._spin_cycles: float = _SHORTEST_SPIN_CYCLES
        self._wait_before_us = 0.0

    def bundled(self, calls: Sequence[Call]) -> Call:
        self._make_room_for_a_graph()
        # Not `torch.cuda.graph`, which collects garbage and empties the allocator every time.
        graph = torch.cuda.CUDAGraph()
        # Destroying an old graph or unloading a kernel in a capture fails this innocent candidate.
        with no_collection():
            graph.capture_begin()
            try:
                for call in calls:
                    call()
            finally:
                graph.capture_end()

        # A graph holds addresses only; `calls` keeps the tensors behind them alive.
        def replay(_kept: Sequence[Call] = calls) -> None:
            graph.replay()

        return replay

    def _make_room_for_a_graph(self) -> None:
        """Frees the pools of dropped graphs once they outweigh the free memory.

        What a kernel allocates in a capture stays in that graph's own pool, which nothing else can
        use. The allocator frees such pools when it runs out, but not during a capture.
        """
        free, total = torch.cuda.mem_get_info()
        # The allocator's own figures are slow to read, and matter only on a half-full GPU.
        if 2 * free < total and self._cached_bytes() > free:
            gc.collect()
            torch.cuda.empty_cache()

    def _lead_in(self) -> None:
        self._wait_before_us = cpu_waits.own_thread_wait_us()
        # The GPU must still be busy when the launch arrives, or the events would time Python.
        torch.cuda._sleep(int(self._spin_cycles))
        super()._lead_in()

    def _elapsed_us(self, call: Call) -> float:
        self._start.record()
        call()
        self._end.record()
        # Only if the GPU reached the first event before all was queued can it have timed the host.
        was_late = self._start.query()
        self.waited_us = cpu_waits.own_thread_wait_us() - self._wait_before_us if was_late else 0.0
        # A slow host needs a longer lead-in. A needless one lets a power-capped GPU cool down.
        self._spin_cycles *= 2 if was_late else 0.95
        self._spin_cycles = min(max(self._spin_cycles, _SHORTEST_SPIN_CYCLES), _LONGEST_SPIN_CYCLES)
        self._end.synchronize()
        return float(self._start.elapsed_time(self._end)) * 1000

    def synchronize(self) -> None:
        torch.cuda.synchronize()

    def free_bytes(self) -> int:
        return torch.cuda.mem_get_info()[0] + self._cached_bytes()

    def _cached_bytes(self) -> int:
        """Returns the memory that torch's allocator holds and no tensor uses."""
        return torch.cuda.memory_reserved() - torch.cuda.memory_allocated()

    def foreign_bytes(self) -> int:
        free, total = torch.cuda.mem_get_info()
        # Our own context and loaded kernels are in this too, and are far below the threshold.
        foreign = total - free - torch.cuda.memory_reserved()
        return foreign if foreign > total / 4 else 0


@functools.cache
def shared_timer(device_name: str, sweep_bytes: int) -> Timer:
    """Returns the process's one timer, which owns the stream and the cache-sweeping buffer."""
    device = torch.device(device_name)
    return (WallClockTimer if device.type == "cpu" else GraphTimer)(device, sweep_bytes)
