"""Tunes any program that prints a time: here, the buffer size that hashes a stream fastest.

rocmtune tune examples/timed_command.py --device cpu
"""

import sys

from rocmtune.core.api import TimedCommand

PROGRAM = """
import hashlib, io, sys, time
stream, digest, start = io.BytesIO(bytes(8 << 20)), hashlib.sha256(), time.perf_counter()
while piece := stream.read(int(sys.argv[1])):
    digest.update(piece)
print("took", (time.perf_counter() - start) * 1000, "ms")
"""

hashing = TimedCommand(
    command=[sys.executable, "-c", PROGRAM, "{buffer_bytes}"],
    space={"buffer_bytes": [64, 1024, 16384, 262144]},
    unit="ms",
)
