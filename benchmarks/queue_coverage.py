"""The share of a server's trace that `rocmtune queue` gives a roofline, and a target.

    python benchmarks/queue_coverage.py TRACE MODEL [--tp N] [--stack NAME]

The trace is ranked without the model, with it, and with it but away from its captures. The GEMMs
whose shapes are then recovered are compared with those that the captures give.
"""

import argparse
import json
import shutil
import subprocess
import sys
import tempfile
from collections import Counter
from pathlib import Path
from typing import Any

Report = dict[str, Any]


def queue(*arguments: object) -> Report:
    program = [sys.executable, "-c", "from rocmtune.cli.main import main; main()"]
    command = [*program, "queue", *map(str, arguments), "--json"]
    report: Report = json.loads(subprocess.run(command, check=True, capture_output=True).stdout)
    return report


def gemm_times_us(report: Report) -> Counter[str]:
    times_us = Counter[str]()
    for row in report["rows"] + report["below_floor"]:
        if row["kind"] == "gemm" and row["shape"]:
            times_us[row["shape"]] += row["time_us"]
    return times_us


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("trace", type=Path)
    parser.add_argument("model")
    parser.add_argument("--tp")
    parser.add_argument("--stack", default="builtin")
    arguments = parser.parse_args()
    stack = ["--stack", arguments.stack]
    model = ["--model", arguments.model, *(["--tp", arguments.tp] if arguments.tp else []), *stack]
    with tempfile.TemporaryDirectory() as folder:
        reports = {
            "without the model": queue(arguments.trace, *stack),
            "with the model": queue(arguments.trace, *model),
            "with the model and no captures": queue(shutil.copy(arguments.trace, folder), *model),
        }
    for name, report in reports.items():
        above = sum(row["above_roof"] for row in report["rows"] + report["below_floor"])
        print(
            f"{name}: a roofline for {report['roofline_share']:.1%} of the time, targets for "
            f"{report['tunable_share']:.1%}, {above} row(s) above the roof"
        )
    _, captured, recovered = map(gemm_times_us, reports.values())
    agreed = (captured & recovered).total() / captured.total()
    print(f"without captures, {agreed:.1%} of the GEMMs' time has the shape that the captures give")


if __name__ == "__main__":
    main()
