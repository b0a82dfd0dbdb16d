"""Whether trials in a running server agree with launches, on a real server.

    python -m benchmarks.live_agreement RUN.toml FOLDER [more options of `rocmtune tune`]

The run file's grid is searched twice, with live changes and without. Give it a `[space]` of live
settings, such as `max_seqs` and `max_batched_tokens`, and `default_space = false`.
"""

import statistics
import subprocess
import sys
from pathlib import Path

from rocmtune.core.serving.command import ServerCommand
from rocmtune.core.session import points, store
from rocmtune.core.session.records import Launch

# No trial leads by this margin, unless it is twice as fast, so little time goes to a verdict.
OPTIONS = ["--strategy", "grid", "--set", "margin=0.99", "--set", "side_by_side=1"]


def searched(run_file: str, folder: Path, options: list[str]) -> dict[str, tuple[Launch, float]]:
    """Returns each trial's record, and its objective at the lowest load, which is never cut."""
    command = ["rocmtune", "tune", run_file, "--session", str(folder), *OPTIONS, *options]
    subprocess.run(command, check=True, stdout=sys.stderr)
    session, found = store.load(folder), {}
    assert session.server_target is not None
    run = points.server_of(session.server_target)
    for trial in session.trials.values():
        for launch in points.complete_launches(session, trial, ["coarse"])[:1]:
            name = ServerCommand(run).describe(trial.params) or "baseline"
            found[name] = launch, launch.results[0].metrics[run.objective]
    return found


def main(run_file: str, folder: Path, options: list[str]) -> None:
    live = searched(run_file, folder / "live", options)
    launched = searched(run_file, folder / "launched", [*options, "--set", "live_changes=false"])
    pairs = []
    for name in (each for each in live if each in launched):
        (record, ours), (launch, theirs) = live[name], launched[name]
        how = "live" if record.host_id else "launched both times"
        print(
            f"{name}, {how}: {ours:.4g} in {record.wall_s:.0f} s, against {theirs:.4g} in "
            f"{launch.wall_s:.0f} s ({ours / theirs - 1:+.1%})"
        )
        pairs += [(ours, theirs)] if record.host_id else []
    if not pairs:
        sys.exit("no trial ran live; the session's log says why")
    errors = [abs(ours / theirs - 1) for ours, theirs in pairs]
    in_order = [(a > c) == (b > d) for at, (a, b) in enumerate(pairs) for c, d in pairs[:at]]
    print(
        f"{len(pairs)} live trials differ from launches by a median of "
        f"{statistics.median(errors):.1%} and at most {max(errors):.1%}; {sum(in_order)} of "
        f"{len(in_order)} pairs of them rank alike"
    )


if __name__ == "__main__":
    main(sys.argv[1], Path(sys.argv[2]), sys.argv[3:])
