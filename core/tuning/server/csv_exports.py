"""Writes the CSV tables of a server session."""

import json
from collections.abc import Callable

from rocmtune.core.io.csv_table import CsvRow, as_csv
from rocmtune.core.kernels.runtime.winners_file import FORMAT_VERSION
from rocmtune.core.serving.command import ServerCommand
from rocmtune.core.session import points, ranking, store
from rocmtune.core.session.points import Point
from rocmtune.core.session.records import Target, Trial
from rocmtune.core.session.state import Session
from rocmtune.core.tuning.kernels.csv_exports import verdict_columns

_COLUMNS = (
    *("trial", "target", "state", "time_us", "pinned", "is_baseline", "changes", "lossy"),
    *("load", "load_unit", "gpus", "meets_limits", "on_front", "tok_s_per_gpu", "tok_s_per_user"),
    *("verdict", "speedup", "speedup_low", "speedup_high", "verdict_metric", "verdict_note"),
    *("output_tok_s", "total_tok_s", "goodput_req_s", "tokens_per_joule", "launches", "disturbed"),
    *("cut", "failure_kind", "failure", "reason", "provider", "params", "command", "origin"),
    *("device_kind", "device", "server_version", "format_version"),
    *("answers", "baseline_load", "baseline_tok_s_per_gpu", "baseline_tok_s_per_user"),
    *("baseline_output_tok_s", "baseline_ttft_mean_ms", "baseline_tpot_mean_ms"),
    *("accuracy_verdict", "accuracy", "accuracy_low", "accuracy_high", "baseline_accuracy"),
    *("baseline_accuracy_low", "baseline_accuracy_high"),
    *("accuracy_loss", "accuracy_loss_low", "accuracy_loss_high", "live_in_launch"),
)


class _Rows:
    def __init__(self, session: Session, target: Target) -> None:
        self._session, self._target = session, target
        self._command = ServerCommand(points.server_of(target))
        self.front = points.front_of(session, target)

    def of(self, trial: Trial, point: Point | None) -> dict[str, object]:
        session, launches = self._session, self._session.launches_of(trial)
        row: dict[str, object] = {
            "trial": trial.id,
            "target": self._target.name,
            "state": session.trial_status(trial),
            "pinned": trial.pinned,
            "is_baseline": trial.is_baseline,
            "gpus": launches[-1].gpus if launches else None,
            "cut": next((launch.cut for launch in launches if launch.cut), None),
            "live_in_launch": next((e.host_id for e in launches if e.state == "complete"), None),
            "failure_kind": trial.failure_kind,
            "failure": trial.failure,
            "reason": trial.reason,
            "answers": trial.answers,
            "provider": trial.provider,
            "params": json.dumps(trial.params),
            "origin": trial.origin,
            "server_version": next((launch.version for launch in launches if launch.version), None),
            "format_version": FORMAT_VERSION,
        }
        if trial.origin == "measured":
            row |= self._launch_columns(trial)
        if found := trial.accuracy:
            row["accuracy_verdict"] = found.outcome
            for name, each in (
                ("accuracy", found.score),
                ("baseline_accuracy", found.baseline_score),
                ("accuracy_loss", found.loss),
            ):
                row |= {name: each.value, f"{name}_low": each.low, f"{name}_high": each.high}
        if point:
            row |= {
                **point.metrics,
                # The contract's column: how long one request takes.
                "time_us": point.metrics["e2e_mean_ms"] * 1000
                if "e2e_mean_ms" in point.metrics
                else None,
                "load": point.load if self._command.run.traffic.is_open_loop else int(point.load),
                "load_unit": "req/s" if self._command.run.traffic.is_open_loop else "streams",
                "meets_limits": point.meets_limits,
                "on_front": any((p.trial_id, p.load) == (trial.id, point.load) for p in self.front),
                "launches": point.launches,
                "disturbed": point.is_disturbed,
            }
        return {**row, **self.verdict_on(trial)}

    def verdict_on(self, trial: Trial | None) -> CsvRow:
        verdict = (
            self._session.verdicts.get(trial.id) if trial and trial.state == "complete" else None
        )
        if verdict is None:
            return {}
        pair = points.compared_points(self._session, verdict)
        theirs = (
            {f"baseline_{name}": value for name, value in pair[1].metrics.items()} if pair else {}
        )
        return {
            **verdict_columns(verdict),
            **{name: value for name, value in theirs.items() if name in _COLUMNS},
            "baseline_load": verdict.baseline_load,
            "verdict_metric": verdict.metric,
            "verdict_note": verdict.note,
        }

    def _launch_columns(self, trial: Trial) -> CsvRow:
        deployed, environment = self._command.deployed(trial.params), self._session.run.environment
        return {
            "changes": self._command.describe(trial.params),
            "lossy": bool(self._command.lossy_changes(trial.params)),
            "command": deployed.as_text(),
            "device_kind": environment and environment.kind,
            "device": environment and environment.name,
        }


def trials_csv(session: Session, target: Target) -> str:
    """Returns a row for each trial, at its best load."""
    rows = _Rows(session, target)
    trials = session.trials_of(target)
    return as_csv(_COLUMNS, [rows.of(t, points.shown_point_of(session, t)) for t in trials])


def points_csv(session: Session, target: Target) -> str:
    """Returns a row for each trial at each of its loads."""
    rows = _Rows(session, target)
    found = [rows.of(t, p) for t in session.trials_of(target) for p in points.points_of(session, t)]
    return as_csv(_COLUMNS, found)


def front_csv(session: Session, target: Target) -> str:
    """Returns a row for each point on the front."""
    rows = _Rows(session, target)
    return as_csv(_COLUMNS, [rows.of(session.trials[p.trial_id], p) for p in rows.front])


def best_csv(session: Session, target: Target) -> str:
    """Returns one row with the best trial, and the verdict on the challenger."""
    rows, leaderboard = _Rows(session, target), ranking.leaderboard_of(session, target)
    best, challenger = leaderboard.best, leaderboard.challenger
    row: CsvRow = {
        "target": target.name,
        "state": session.target_status(target),
        "pinned": False,
        "failure": target.failure,
        "format_version": FORMAT_VERSION,
    }
    if best:
        row = rows.of(best, points.shown_point_of(session, best))
    judged = {"verdict": leaderboard.outcome, "challenger": challenger and challenger.id}
    return as_csv(
        _COLUMNS, [] if target.pruned else [{**row, **rows.verdict_on(challenger), **judged}]
    )


def samples_csv(session: Session, target: Target) -> str:
    """Returns a row for each request."""
    rows: list[CsvRow] = []
    for taken in store.measurements_of(session.folder):
        common = {
            "trial": taken.trial_id,
            "target": target.name,
            "stage": taken.stage,
            "repeat": taken.repeat,
            "origin": taken.origin,
            "load": taken.load,
            **taken.conditions,
            "disturbance": taken.disturbance,
            "format_version": FORMAT_VERSION,
        }
        for index, values in enumerate(zip(*taken.requests.values(), strict=True)):
            request = dict(zip(taken.requests, values, strict=True))
            rows.append({**common, "sample": index, "time_us": request["e2e_ms"] * 1000, **request})
    return as_csv(["trial", "target", "stage", "repeat", "sample", "time_us", "origin"], rows)


FORMATS: dict[str, Callable[[Session, Target], str]] = {
    "best": best_csv,
    "trials": trials_csv,
    "front": front_csv,
    "points": points_csv,
    "samples": samples_csv,
}
