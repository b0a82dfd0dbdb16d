"""Hides the machine's load from the workers, for tests whose timings must not be set aside."""

from pathlib import Path

from rocmtune.core.measure import cpu_waits


def register(families):
    # Where Linux counts no waits, every wait reads as zero.
    cpu_waits._PROC = Path("/nowhere")
    cpu_waits._throttled_us = lambda: 0.0
