"""Hides the machine's load from the workers, for tests whose timings must not be set aside.

Python imports this at its start. A plug-in would not do, since a worker loads one only if its jobs
look up a family.
"""

import sys
from pathlib import Path

if "rocmtune.core.workers.worker_main" in sys.orig_argv:
    from rocmtune.core.measure import cpu_waits

    # Where Linux counts no waits, every wait reads as zero.
    cpu_waits._PROC = Path("/nowhere")
    cpu_waits._throttled_us = lambda: 0.0
