"""Best found ÷ true best on recorded landscapes, as a geometric mean over shapes and seeds.

python benchmarks/replay.py TRIALS SEEDS SAMPLER LANDSCAPE... [--ahead COUNT]
"""

import argparse
import statistics
import time
from pathlib import Path

from rocmtune.core.inputs.landscape import read_landscape
from rocmtune.core.session.settings import Settings
from rocmtune.core.tuning.kernels.replay import replay


def main(trials: str, seeds: str, sampler: str, landscapes: list[Path], ahead: int) -> None:
    """Prints the figures. `seeds` is a count, or a range such as 100-110."""
    first, _, end = seeds.rpartition("-")
    means = []
    for path in landscapes:
        landscape, started_at = read_landscape(path), time.process_time()
        runs = [
            replay(
                landscape,
                Settings().overridden({"trials": trials, "seed": seed, "sampler": sampler}),
                ahead=ahead,
            )
            for seed in range(int(first or 0), int(end))
        ]
        ratios = [each.ratio or float("inf") for run in runs for each in run]
        means.append(statistics.geometric_mean(ratios))
        each_ms = 1000 * (time.process_time() - started_at) / sum(e.trials for r in runs for e in r)
        print(f"{path.name}: {means[-1]:.4f}, at worst {max(ratios):.3f}; {each_ms:.0f} ms a trial")
    print(f"together: {statistics.geometric_mean(means):.3f}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    for name in ("trials", "seeds", "sampler"):
        parser.add_argument(name)
    parser.add_argument("landscapes", nargs="+", type=Path)
    parser.add_argument("--ahead", type=int, default=1, help="candidates that await a result")
    main(**vars(parser.parse_args()))
