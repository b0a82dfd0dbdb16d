"""A server session's status, as a table for people and as JSON for scripts."""

import dataclasses
import shlex

from rocmtune.cli import forecast_report, tables
from rocmtune.cli.running import say
from rocmtune.core.errors import RocmtuneError
from rocmtune.core.io.display import duration_text, first_line
from rocmtune.core.reports.tables import of_server_trials
from rocmtune.core.serving import logs, reports
from rocmtune.core.session import points, ranking
from rocmtune.core.session.records import Target
from rocmtune.core.session.state import Session
from rocmtune.core.session.summary import hardware_text
from rocmtune.core.tuning.server import budget


def as_json(session: Session, target: Target) -> dict[str, object]:
    standing, noise = ranking.leaderboard_of(session, target), points.noise_of(session, target)
    pairs = budget.Budget.of(session, target).pairs
    return {
        "outcome": reports.outcome_text(session, standing),
        "best_trial": standing.best and standing.best.id,
        "verdict": standing.verdict and dataclasses.asdict(standing.verdict),
        "launches": session.launch_count,
        "activity": reports.activity_text(session),
        "noise": noise and noise.relative_sd,
        "detectable_gain": noise
        and budget.detectable_gain(noise.relative_sd, pairs, session.settings),
        "front": [
            {"trial": point.trial_id, "load": point.load, **point.metrics}
            for point in points.front_of(session, target)
        ],
    }


def as_text(session: Session, target: Target) -> str:
    if session.forecast and session.settings.evaluation == "model":
        return forecast_report.as_text(session.forecast)
    run, standing = points.server_of(target), ranking.leaderboard_of(session, target)
    where = f" on {hardware_text(session.run.environment)}" * points.has_command(target)
    closing = [
        f"{session.state}{where}: {target.name}, {reports.progress_text(session, standing)}, "
        f"{duration_text(session.run.elapsed_s)}",
        run.limits_text and f"limits: {run.limits_text}",
        reports.activity_text(session),
        budget.noise_text(session, target),
        *reports.sides_of(session, standing.verdict),
        reports.outcome_text(session, standing),
        session.run.failure or session.run.refusal,
    ]
    return "\n".join(
        [*tables.as_table(of_server_trials(session, standing)), "", *filter(None, closing)]
    )


def say_what_next(session: Session, target: Target) -> None:
    if target.failure:
        log = logs.path_of(session.folder, next(reversed(session.launches.values())))
        raise RocmtuneError(f"{first_line(target.failure)}; see {log}")
    folder = shlex.quote(str(session.folder))
    if session.settings.evaluation == "model":
        if not (session.forecast and session.forecast.options[0].results):
            raise RocmtuneError("no layout of this server can run")
        say(f"to measure the leaders: rocmtune tune {folder} --evaluation hybrid")
    elif ranking.leaderboard_of(session, target).replacement:
        say(f"export its launch script: rocmtune export {folder} --format script -o serve.sh")
