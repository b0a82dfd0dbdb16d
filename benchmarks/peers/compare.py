"""rocmtune against Inductor's max-autotune and @triton.autotune, all with empty caches.

    python -m benchmarks.peers.compare NEW_FOLDER [rocmtune] [inductor] [triton]

The shapes are Llama-3.1-8B's four linear layers at six token counts. Each peer's process, once it
has tuned them, times its winners against ours. The steps can be given one command at a time.
"""

import sys
from pathlib import Path

from . import ours
from .common import GEMMS

PEERS = {"inductor": "with_inductor", "triton": "with_triton_autotune"}


def main(folder: Path, steps: list[str]) -> None:
    for step in steps or ["rocmtune", *PEERS]:
        if step == "rocmtune":
            for run, options in ours.RUNS.items():
                ours.tune(GEMMS, folder / run, *options)
        else:
            ours.run_cold(["-m", f"{__package__}.{PEERS[step]}", folder], folder / step)


if __name__ == "__main__":
    main(Path(sys.argv[1]).absolute(), sys.argv[2:])
