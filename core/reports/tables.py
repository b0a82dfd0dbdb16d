"""What a session has found, as rows of text under a header."""

from rocmtune.core.io.display import first_line, percent_text, shortened, time_text
from rocmtune.core.planning import options
from rocmtune.core.planning import wording as forecasts
from rocmtune.core.profiles import headroom
from rocmtune.core.profiles.headroom import QueueEntry
from rocmtune.core.serving import reports
from rocmtune.core.session import points
from rocmtune.core.session.forecast import Forecast, PlanOption
from rocmtune.core.session.ranking import Leaderboard, Standings
from rocmtune.core.session.records import Profile, Trial, describe
from rocmtune.core.session.server_run import metric_label
from rocmtune.core.session.state import Session
from rocmtune.core.session.summary import verdict_text
from rocmtune.core.tuning.optimize import changes, wording

Rows = list[list[str]]


def of_targets(session: Session, standings: Standings) -> Rows:
    header = ["id", "target", "state", "share", "of roof", "baseline", "best", "trial", "verdict"]
    entries = headroom.entries(session, standings)
    return [header, *(_target_row(session, standings, entry) for entry in entries)]


def _target_row(session: Session, standings: Standings, entry: QueueEntry) -> list[str]:
    cells = [percent_text(entry.share, 1), percent_text(entry.attainment), time_text(entry.time_us)]
    target = entry.target
    if target is None:
        return ["", shortened(entry.name, 44), "not tunable", *cells, "", "", entry.reason]
    standing = standings.of(target)
    best, verdict = standing.best, standing.verdict
    discovery = session.discoveries.get(target.id)
    remarks = [
        first_line(target.failure),
        first_line(discovery.note) if discovery and not standing.challenger else None,
        verdict_text(verdict) if verdict else standing.outcome,
        "at the roof" if verdict and target.search_ended_by == "roof" else None,
        f"pinned: {describe(best.params) or best.provider}" if best and best.pinned else None,
    ]
    return [
        str(target.id),
        target.name,
        session.target_status(target),
        *cells,
        time_text(standing.value_of(best)),
        str(best.id) if best else "",
        "; ".join(filter(None, remarks)),
    ]


def of_server_trials(session: Session, standing: Leaderboard) -> Rows:
    run = points.server_of(standing.target)
    shown = [*reversed(points.axes_of(run)), *reports.latency_metrics(run)]

    def row(trial: Trial) -> list[str]:
        point = points.shown_point_of(session, trial)
        figures = [reports.number_text(point.metrics.get(m)) if point else "" for m in shown]
        remarks = [reports.settings_text(session, trial), shortened(first_line(trial.failure), 90)]
        return [
            f"{'*' * trial.pinned}{trial.id}",
            reports.stage_of(session, trial),
            f"{point.load:g}" if point else "",
            *figures,
            reports.gain_text(session, trial),
            ": ".join(filter(None, remarks)),
        ]

    labels = [reports.label_of(session, metric) for metric in shown]
    header = ["trial", "state", "load", *labels, "gain", "settings"]
    return [header, *map(row, reports.listed_trials(session, standing))]


def of_options(forecast: Forecast) -> Rows:
    def row(number: int, option: PlanOption) -> list[str]:
        point = options.best_point(forecast, option)
        return [
            str(number),
            forecasts.state_of(forecast, option),
            option.name,
            f"{point.load:g}" if point else "",
            *(forecasts.figure_text(option, point, metric) for metric in forecasts.SHOWN),
            shortened(option.refusal or ", ".join(option.unvalidated), 70),
        ]

    header = ["", "state", "layout", "load", *map(metric_label, forecasts.SHOWN), "unvalidated"]
    return [header, *(row(*pair) for pair in enumerate(forecast.options, start=1))]


def of_phases(session: Session) -> Rows:
    rows = [wording.phase_cells(session, each) for each in session.phases.values()]
    return [list(wording.PHASE_HEADER), *rows]


def of_changes(session: Session) -> Rows:
    return [list(wording.CHANGE_HEADER), *map(wording.change_cells, changes.in_play(session))]


def of_profile(profile: Profile) -> Rows:
    rows = [
        [each.name, percent_text(each.share, 1), percent_text(each.attainment), each.reason]
        for each in headroom.profiled_entries(profile)
    ]
    return [["kernel", "share", "of roof", ""], *rows]
