"""Whether trials in a running server agree with launches, on a real server.

    python -m benchmarks.live_agreement RUN.toml FOLDER NAME=V,V,... [NAME=V,V,...]

The run file gives the server and its load, and must say `default_space = false`. The grid of the
live settings that follow it, such as `max_seqs=16,32`, is searched with live changes. Each trial
that ran in another's server is then launched by itself, from the command that would be exported.
"""

import itertools
import statistics
import subprocess
import sys
from pathlib import Path

from rocmtune.core.serving.command import ServerCommand
from rocmtune.core.session import points, store
from rocmtune.core.session.state import Session

# Every trial gets the whole load. None leads by this margin unless it is twice as fast as the
# baseline, so no time goes to a verdict.
SETTINGS = ["hopeless=none", "margin=0.99", "baseline_repeats=1", "side_by_side=1"]


def tuned(run_file: str, folder: Path, *options: str) -> Session:
    command = ["rocmtune", "tune", run_file, "--session", str(folder), "--strategy", "grid"]
    command += [f"--set={each}" for each in SETTINGS]
    subprocess.run([*command, *options], check=True, stdout=sys.stderr)
    return store.load(folder)


def main(run_file: str, folder: Path, space: list[str]) -> None:
    session = tuned(run_file, folder / "live", *(f"--space={each}" for each in space))
    run = points.run_of(session)
    command, pairs = ServerCommand(run), []
    for live in session.launches.values():
        if live.host_id is None or live.state != "complete":
            continue
        params = session.trials[live.trial_id].params
        alone = command.deployed(params).as_text()
        relaunched = tuned(run_file, folder / f"trial-{live.trial_id}", "--command", alone)
        launch = next(each for each in relaunched.launches.values() if each.state == "complete")
        ours, theirs = (each.results[0].metrics[run.objective] for each in (live, launch))
        pairs.append((ours, theirs))
        print(
            f"{command.describe(params)}: {ours:.4g} live, in {live.wall_s:.0f} s; {theirs:.4g} "
            f"launched, in {launch.wall_s:.0f} s ({ours / theirs - 1:+.1%})",
            flush=True,
        )
    if not pairs:
        sys.exit("no trial ran live; the session's log says why")
    errors = [abs(ours / theirs - 1) for ours, theirs in pairs]
    in_order = [(a > c) == (b > d) for (a, b), (c, d) in itertools.combinations(pairs, 2)]
    print(
        f"{len(pairs)} live trials differ from launches by a median of "
        f"{statistics.median(errors):.1%} and at most {max(errors):.1%}; {sum(in_order)} of "
        f"{len(in_order)} pairs of them rank alike"
    )


if __name__ == "__main__":
    main(sys.argv[1], Path(sys.argv[2]), sys.argv[3:])
