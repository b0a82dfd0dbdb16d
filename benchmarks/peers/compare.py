"""rocmtune against Inductor's max-autotune and @triton.autotune, all with empty caches.

    python -m benchmarks.peers.compare NEW_FOLDER [rocmtune] [inductor] [triton] [alone]

The shapes are Llama-3.1-8B's four linear layers at six token counts. Each peer's process, once it
has tuned them, times its winners against ours. The steps can be given one command at a time.
`alone` times our winners only against each other and the vendor library.
"""

import argparse
import os
import shutil
from pathlib import Path

from . import judging, ours
from .common import GEMMS

PEERS = {"inductor": "with_inductor", "triton": "with_triton_autotune"}


def main(folder: Path, steps: list[str]) -> None:
    for step in steps or ["rocmtune", *PEERS]:
        if step == "rocmtune":
            for run, options in ours.RUNS.items():
                ours.tune(GEMMS, folder / run, *options)
        elif step == "alone":
            os.environ["TRITON_CACHE_DIR"] = str(folder / step)
            for cache in folder.glob("*/caches/triton_cache_dir"):
                shutil.copytree(cache, folder / step, dirs_exist_ok=True)
            judging.judge([], folder)
        else:
            ours.run_cold(["-m", f"{__package__}.{PEERS[step]}", folder], folder / step)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("steps", nargs="*")
    given = parser.parse_args()
    main(given.folder.absolute(), given.steps)
