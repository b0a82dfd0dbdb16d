"""Writes the CSV tables of a kernel session, and of a list of targets."""

import json
from collections.abc import Callable, Sequence

from rocmtune.core.hardware import roofline
from rocmtune.core.io.csv_table import CsvRow, as_csv
from rocmtune.core.kernels.runtime.winners_file import FORMAT_VERSION
from rocmtune.core.session import points, ranking, store
from rocmtune.core.session.ranking import Leaderboard
from rocmtune.core.session.records import Target, Trial, Verdict
from rocmtune.core.session.state import Session

_SHAPE_COLUMNS = ("family", "M", "N", "K", "dtype", "bias")
_COLUMNS = (
    *("trial", "target", "state", "time_us", "pinned"),
    *("verdict", "speedup", "speedup_low", "speedup_high", "baseline_time_us", "is_baseline"),
    *("confirm_time_us", "confirm_baseline_time_us", "attainment", "roof_layer", "disturbed"),
    *("provider", "params", "stage", "spread", "error", "workspace_bytes", "target_id"),
    *_SHAPE_COLUMNS,
    *("failure_kind", "failure", "origin", "cache", "device_kind", "device", "arch"),
    *("compute_units", "xcds", "toolchain", "kernel_revisions", "source", "format_version"),
    *("stack", "consumer", "verdict_note"),
)


def shapes_csv(targets: Sequence[Target]) -> str:
    rows = [{"family": t.family, **_shown(t), "source": t.source} for t in targets]
    return as_csv([*_SHAPE_COLUMNS, "source"], rows)


def trials_csv(session: Session) -> str:
    rows = []
    for target in session.targets.values():
        leaderboard = ranking.leaderboard_of(session, target)
        rows += [_row(session, leaderboard, trial, trial) for trial in session.trials_of(target)]
    return as_csv(_COLUMNS, rows)


def best_csv(session: Session) -> str:
    """Returns a row for each target that is not pruned. One with no result says why."""
    rows: list[CsvRow] = []
    for target in session.targets.values():
        if target.pruned:
            continue
        leaderboard = ranking.leaderboard_of(session, target)
        challenger = leaderboard.challenger
        rows.append(
            {
                **_row(session, leaderboard, leaderboard.best, challenger),
                "verdict": leaderboard.outcome,
                "challenger": challenger.id if challenger else None,
                "challenger_time_us": leaderboard.value_of(challenger),
            }
        )
    return as_csv(_COLUMNS, rows)


def front_csv(session: Session) -> str:
    """Returns, for each target, the trials that no other beats in both time and error."""
    rows = []
    for target in session.targets.values():
        leaderboard = ranking.leaderboard_of(session, target)
        ranked = [] if target.pruned else leaderboard.ranked
        on_front = points.front(ranked, ("time_us", "error"), ranking.kernel_metrics)
        rows += [_row(session, leaderboard, trial, trial) for trial in on_front]
    return as_csv(_COLUMNS, rows)


def samples_csv(session: Session) -> str:
    """Returns a row for each timed sample."""
    columns = ["trial", "target", "stage", "repeat", "sample", "time_us", "origin"]
    rows: list[CsvRow] = []
    for measurement in store.measurements_of(session.folder):
        if trial := session.trials.get(measurement.trial_id):
            target = session.targets[trial.target_id]
            common = {
                "trial": trial.id,
                "target": target.name,
                "stage": measurement.stage,
                "repeat": measurement.repeat,
                "origin": measurement.origin,
                "disturbance": measurement.disturbance,
                **measurement.conditions,
                "format_version": FORMAT_VERSION,
            }
            numbered = enumerate(measurement.samples)
            rows += [{**common, "sample": i, target.objective: value} for i, value in numbered]
    return as_csv(columns, rows)


FORMATS: dict[str, Callable[[Session], str]] = {
    "best": best_csv,
    "trials": trials_csv,
    "samples": samples_csv,
    "front": front_csv,
}


def verdict_columns(verdict: Verdict) -> CsvRow:
    return {
        "verdict": verdict.outcome,
        "speedup": verdict.speedup,
        "speedup_low": verdict.speedup_low,
        "speedup_high": verdict.speedup_high,
    }


def _row(
    session: Session, leaderboard: Leaderboard, trial: Trial | None, judged: Trial | None
) -> CsvRow:
    target, baseline = leaderboard.target, leaderboard.baseline
    row: dict[str, object] = {
        "target": target.name,
        "target_id": target.id,
        "family": target.family,
        **_shown(target),
        "state": session.target_status(target),
        "pinned": False,
        "failure": target.failure
        or ("every candidate is pruned" if leaderboard.measured else None),
        "baseline_time_us": baseline.metrics.get("time_us") if baseline else None,
        "cache": session.settings.cache,
        "source": target.source,
        "format_version": FORMAT_VERSION,
        "consumer": session.backend_name_of(target),
    }
    if environment := session.run.environment:
        row |= {
            "stack": environment.stack,
            "device_kind": environment.kind,
            "device": environment.name,
            "arch": environment.arch,
            "compute_units": environment.compute_units,
            "xcds": environment.xcds,
            "toolchain": json.dumps(environment.toolchain),
            "kernel_revisions": json.dumps(environment.providers),
        }
    if trial:
        row |= {
            "trial": trial.id,
            "state": session.trial_status(trial),
            "pinned": trial.pinned,
            "is_baseline": trial.is_baseline,
            "provider": trial.provider,
            "params": json.dumps(trial.params),
            "error": trial.error,
            "failure_kind": trial.failure_kind,
            "failure": trial.failure or target.failure,
        }
        if trial.state == "complete":
            stage, metrics = leaderboard.shown_timing_of(trial)
            row |= {**metrics, "stage": stage, "origin": trial.origin}
            row |= _against_the_roof(session, target, metrics.get("time_us"))
            row["disturbed"] = stage in trial.disturbed
            if trial.is_baseline:
                row["baseline_time_us"] = metrics.get("time_us")
    if judged and judged.state == "complete" and (verdict := session.verdicts.get(judged.id)):
        row["verdict_note"] = verdict.note
        if verdict.disturbance:
            row |= {"verdict": verdict.outcome, "disturbed": True}
        else:
            row |= {
                **verdict_columns(verdict),
                "baseline_time_us": verdict.baseline_value,
                "confirm_time_us": verdict.value,
                "confirm_baseline_time_us": verdict.baseline_value,
            }
    return row


def _shown(target: Target) -> CsvRow:
    return {name: value for name, value in target.spec.items() if not name.startswith("_")}


def _against_the_roof(session: Session, target: Target, time_us: float | None) -> CsvRow:
    found = roofline.attainment_in(session, target, time_us)
    return {"attainment": found.value, "roof_layer": found.limit.layer} if found else {}
