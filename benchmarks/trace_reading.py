"""CPU time and peak memory of `rocmtune queue`, on a trace as it is or repeated up to a size.

    python benchmarks/trace_reading.py TRACE [--grow-to-gb 1]

Growing drops Python stack frames, which are cheap to skip, and gives each repeat its own ids and
times. So the large trace is all ops, launches and kernels: the costly kind.
"""

import argparse
import gzip
import json
import resource
import subprocess
import sys
import tempfile
from pathlib import Path


def grow(source: Path, target: Path, size_bytes: float) -> None:
    trace = json.loads(
        gzip.decompress(source.read_bytes()) if source.suffix == ".gz" else source.read_bytes()
    )
    events = [event for event in trace["traceEvents"] if event.get("cat") != "python_function"]
    with target.open("w") as file:
        file.write(
            f'{{"deviceProperties": {json.dumps(trace["deviceProperties"])}, "traceEvents": ['
        )
        while file.tell() < size_bytes:
            for event in events:
                event["ts"] += 1e6
                for key in event.get("args", {}).keys() & {"External id", "correlation"}:
                    event["args"][key] += 10**7
            file.write(f"{json.dumps(events)[1:-1]},")
        file.write("{}]}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("trace", type=Path)
    parser.add_argument("--grow-to-gb", type=float)
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        path = arguments.trace
        if arguments.grow_to_gb:
            path = Path(folder) / "grown.json"
            grow(arguments.trace, path, arguments.grow_to_gb * 1e9)
        program = [sys.executable, "-c", "from rocmtune.cli.main import main; main()"]
        output = subprocess.run(
            [*program, "queue", path, "--json"], check=True, capture_output=True
        )
        usage = resource.getrusage(resource.RUSAGE_CHILDREN)
        print(
            f"{path.stat().st_size / 1e6:,.0f} MB, {json.loads(output.stdout)['kernel_count']:,} "
            f"kernels: {usage.ru_utime + usage.ru_stime:.2f} s of CPU, "
            f"{usage.ru_maxrss * 1024 / 1e6:.0f} MB at the peak"
        )


if __name__ == "__main__":
    main()
