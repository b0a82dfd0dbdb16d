"""Dropped graphs neither fill the GPU in a long search nor spoil a later capture."""

import gc
from types import SimpleNamespace

import pytest
import torch

from rocmtune.core.measure.timers import GraphTimer


class Allocator:
    """As in torch, a graph's pool stays reserved until the cache is emptied outside a capture."""

    def __init__(self, total, in_use):
        self.total, self.in_use, self.in_pools, self.times_emptied = total, in_use, 0, 0

    def mem_get_info(self):
        return self.total - self.memory_reserved(), self.total

    def memory_reserved(self):
        return self.in_use + self.in_pools

    def memory_allocated(self):
        return self.in_use

    def empty_cache(self):
        self.in_pools, self.times_emptied = 0, self.times_emptied + 1

    def allocate_in_a_capture(self):
        if self.memory_reserved() == self.total:
            raise MemoryError
        self.in_pools += 1


@pytest.mark.parametrize(("in_use", "times_emptied"), [(10, 4), (80, 18)])
def test_many_kernels_that_allocate_are_captured_with_few_releases(
    monkeypatch, in_use, times_emptied
):
    allocator = Allocator(100, in_use)
    for name in ("mem_get_info", "memory_reserved", "memory_allocated", "empty_cache"):
        monkeypatch.setattr(torch.cuda, name, getattr(allocator, name))
    graph = SimpleNamespace(capture_begin=lambda: None, capture_end=lambda: None)
    monkeypatch.setattr(torch.cuda, "CUDAGraph", lambda: graph)
    monkeypatch.setattr(gc, "collect", lambda: 0)
    timer = object.__new__(GraphTimer)
    for _ in range(200):
        timer.bundled([allocator.allocate_in_a_capture])
    assert allocator.times_emptied == times_emptied


def test_no_dropped_graph_is_destroyed_during_a_capture(monkeypatch):
    events = []

    class Graph:
        def capture_begin(self):
            events.append("begin")

        def capture_end(self):
            events.append("end")

    class DroppedGraph:
        def __del__(self):
            events.append("destroyed")

    def launch():
        # The traceback of a failed candidate holds its neighbours' graphs in such a cycle.
        dropped = DroppedGraph()
        dropped.cycle = dropped
        del dropped
        return [[] for _ in range(10 * gc.get_threshold()[0])]

    monkeypatch.setattr(torch.cuda, "mem_get_info", lambda: (100, 100))
    monkeypatch.setattr(torch.cuda, "CUDAGraph", Graph)
    object.__new__(GraphTimer).bundled([launch])
    gc.collect()
    assert events == ["begin", "end", "destroyed"] and gc.isenabled()
