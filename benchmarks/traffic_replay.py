"""Replays the start of a trace with `rocmtune bench`, and sets the server's counts against it.

python benchmarks/traffic_replay.py URL TRACE N

TRACE is gzipped, in Mooncake's, Azure's or WEKA's format. It is read here without rocmtune's
reader. The server must count its cached tokens, and have room for the whole load in its cache.
"""

import csv
import gzip
import itertools
import json
import statistics
import subprocess
import sys
from collections.abc import Hashable, Iterator
from typing import Any

MOONCAKE_BLOCK_TOKENS = 512
Request = tuple[int, int, int, list[Hashable]]
"""A request is its input and output tokens, the tokens in a block, and the names of its blocks."""


def requests_of(path: str, count: int) -> Iterator[Request]:
    with gzip.open(path, "rt") as file:
        if ".csv" in path:
            for row in itertools.islice(csv.DictReader(file), count):
                yield int(row["ContextTokens"]), int(row["GeneratedTokens"]), 1, []
            return
        for number, record in enumerate(map(json.loads, itertools.islice(file, count))):
            if "requests" not in record:
                lengths = record["input_length"], record["output_length"]
                yield *lengths, MOONCAKE_BLOCK_TOKENS, record["hash_ids"]
                continue
            for each in record["requests"]:
                blocks: list[Hashable] = [(number, name) for name in each["hash_ids"]]
                yield each["in"], each["out"], record["block_size"], blocks


def expected_of(requests: list[Request]) -> dict[str, float]:
    seen: set[Hashable] = set()
    reused = 0
    for tokens, _, block_tokens, blocks in requests:
        known = len(list(itertools.takewhile(seen.__contains__, blocks)))
        reused += min(tokens, known * block_tokens)
        seen.update(blocks)
    return {
        "requests": len(requests),
        "input_tokens_mean": statistics.fmean(each[0] for each in requests),
        "output_tokens_mean": statistics.fmean(each[1] for each in requests),
        "prefix_hit_rate": reused / sum(each[0] for each in requests),
    }


def main(url: str, path: str, count: str) -> None:
    options = ["--url", url, "--traffic", path, "--requests", count, "--concurrency", "1"]
    found: Any = json.loads(subprocess.check_output(["rocmtune", "bench", "--json", *options]))
    for name, value in expected_of(list(requests_of(path, int(count)))).items():
        print(f"{name}: the trace has {value:.4f}, and the server counted {found[name]:.4f}")


if __name__ == "__main__":
    main(*sys.argv[1:])
