"""Puts a server's trials, launches and verdicts into words, for its events, exports and view."""

import math

from rocmtune.core.io.display import counted, duration_text, first_line, number_text
from rocmtune.core.serving.command import ServerCommand
from rocmtune.core.serving.load import load_warnings
from rocmtune.core.session import points
from rocmtune.core.session.points import Point
from rocmtune.core.session.ranking import Leaderboard
from rocmtune.core.session.records import Launch, Metrics, Target, Trial, Verdict
from rocmtune.core.session.server_run import ServerRun, metric_label
from rocmtune.core.session.state import Session
from rocmtune.core.session.summary import verdict_text
from rocmtune.core.tuning.server import gate_checks
from rocmtune.core.tuning.server.budget import Budget
from rocmtune.core.tuning.server.sequential import FEWEST_PAIRS

_PURPOSES = {"coarse": "", "precise": " again", "trim": ", to see which settings matter"}
_LATENCY_WORTH_A_WARNING = 1.25


def label_of(session: Session, metric: str) -> str:
    """Returns a metric's label, which says CPU in place of GPU where the server ran on one."""
    environment, label = session.run.environment, metric_label(metric)
    return label.replace("/GPU", "/CPU") if environment and environment.kind == "cpu" else label


def latency_metrics(run: ServerRun) -> tuple[str, str]:
    """Returns the TTFT and TPOT to show: those that are limited, or else the means."""
    ttft, tpot = (
        next((metric for metric in run.limits_ms if metric.startswith(kind)), f"{kind}_mean_ms")
        for kind in ("ttft", "tpot")
    )
    return ttft, tpot


def settings_text(session: Session, trial: Trial) -> str:
    if trial.origin == "imported":
        return f"imported: {trial.params['label'] or trial.params['files']}"
    command = ServerCommand(points.server_of(session.targets[trial.target_id]))
    lossy = "LOSSY " if command.lossy_changes(trial.params) else ""
    text = command.describe(trial.params, with_implied=not unmeasured_settings(session, trial))
    return "baseline" if trial.is_baseline else lossy + text


def unmeasured_settings(session: Session, trial: Trial) -> list[str]:
    """Returns the implied flags that a trial of an earlier release was launched without."""
    command = ServerCommand(points.server_of(session.targets[trial.target_id]))
    launched = [each.command for each in points.complete_launches(session, trial) if each.command]
    return [
        flag
        for flag, value in command.implied(trial.params).items()
        if launched and command.dialect.value_of(launched[-1], flag) != value
    ]


def launch_text(session: Session, launch: Launch) -> str:
    trial = session.trials[launch.trial_id]
    name = "the baseline" if trial.is_baseline else f"trial {trial.id}"
    if launch.stage == "confirm":
        return f"{name}, pair {launch.repeat + 1} of confirming trial {launch.rival_id}"
    if launch.stage == "score":
        return f"{name}, for the accuracy gate"
    if trial.is_baseline:
        return f"{name} again" if launch.repeat else name
    if launch.host_id:
        return f"{name}, live in launch {launch.host_id} ({settings_text(session, trial)})"
    return f"{name}{_PURPOSES[launch.stage]} ({settings_text(session, trial)})"


def point_text(session: Session, point: Point) -> str:
    remark = "" if point.meets_limits else ", past the limits"
    return _figures_text(session, point.load, point.metrics) + remark


def _figures_text(session: Session, load: float, metrics: Metrics) -> str:
    run = points.run_of(session)
    shown = dict.fromkeys([*reversed(points.axes_of(run)), *latency_metrics(run)])
    figures = [f"{number_text(metrics.get(m))} {label_of(session, m)}" for m in shown]
    figures += load_warnings.rates_text(metrics)
    return f"at {run.traffic.load_text(load)}, {', '.join(figures)}"


def sides_of(session: Session, verdict: Verdict | None) -> list[str]:
    """Returns lines on each side's throughput and latency, on latency lost, and on accuracy."""
    if verdict is None or session.server_target is None:
        return []
    ours, theirs = verdict.metrics, verdict.baseline_metrics
    if not ours and verdict.trial_id and (pair := points.compared_points(session, verdict)):
        ours, theirs = pair[0].metrics, pair[1].metrics
    if not ours:
        return []
    name = f"trial {verdict.trial_id}" if verdict.trial_id else "changed"
    lines = [
        f"{name}: {_figures_text(session, verdict.load or 0, ours)}",
        f"baseline: {_figures_text(session, verdict.baseline_load or 0, theirs)}",
    ]
    run = points.server_of(session.server_target)
    prices = [
        f"{ours[metric] / theirs[metric]:.1f} times the baseline's {metric[:4].upper()}"
        for metric in latency_metrics(run)
        if theirs.get(metric) and ours.get(metric, 0) > _LATENCY_WORTH_A_WARNING * theirs[metric]
    ]
    if prices and verdict.outcome == "faster":
        lines.append(f"this gain comes with {' and '.join(prices)}; --ttft and --tpot set limits")
    return lines + ([verdict.accuracy.line] if verdict.accuracy else [])


def gate_lines(session: Session, leaderboard: Leaderboard) -> list[str]:
    """Returns a line for each trial that the accuracy gate has judged, other than the verdict's."""
    shown = leaderboard.verdict.trial_id if leaderboard.verdict else None
    return [
        f"trial {trial.id}'s {trial.accuracy.line}"
        for trial in session.trials_of(leaderboard.target)
        if trial.accuracy and trial.id != shown
    ]


def weights_text(session: Session) -> str | None:
    is_random = ServerCommand(points.run_of(session)).has_random_weights
    return "random, so the timings are real and the answers mean nothing" if is_random else None


def activity_text(session: Session) -> str | None:
    # A launch has its result before its server is profiled and ended.
    launches = session.launches.values() if session.engine_pid else ()
    ending = (each for each in launches if each.activity != "ended")
    if (launch := session.current_launch or next(ending, None)) is None:
        return None
    clock = duration_text(max(0, session.now - launch.started_at))
    others = max(0, len(session.running_launches) - 1)
    beside = f" (and {others} beside it)" if others else ""
    what = launch_text(session, launch)
    return f"launch {launch.host_id or launch.id}{beside}, {launch.activity}, {clock}: {what}"


def progress_text(session: Session, leaderboard: Leaderboard) -> str:
    trials, launches = leaderboard.trials_used, session.launch_count
    return f"{counted(trials, 'trial')}, {'1 launch' if launches == 1 else f'{launches} launches'}"


def more_time_text(needed_s: float) -> str:
    return f"run it again with more time, such as --time {math.ceil(needed_s / 60)}m"


def _advice_on_time(session: Session, target: Target, leader: Trial) -> str:
    """Names a `--time` that would judge the leader, if it is time that the session lacked."""
    limit_s, elapsed_s = session.settings.time_s, session.run.elapsed_s
    launch_s = Budget.of(session, target).launch_s
    proof_s = 2 * FEWEST_PAIRS * launch_s
    if not limit_s or (limit_s - elapsed_s >= proof_s and not leader.awaits_the_gate):
        return ""
    # Two spare launches cover those that precede the pairs, such as for the baseline's answers.
    needed_s = elapsed_s + proof_s + 2 * launch_s
    if leader.awaits_the_gate:
        needed_s += gate_checks.leader_s(session, launch_s)
    return f"; {more_time_text(needed_s)}" if needed_s > limit_s else ""


def outcome_text(session: Session, leaderboard: Leaderboard) -> str:
    target, challenger = leaderboard.target, leaderboard.challenger
    if target.failure:
        return first_line(target.failure)
    if not points.has_command(target):
        return "imported results, which are shown and not judged"
    if challenger and leaderboard.verdict:
        kept = "" if leaderboard.best is challenger else "; the baseline stays"
        pinned = " (pinned)" if challenger.pinned else ""
        return f"trial {challenger.id}{pinned} is {verdict_text(leaderboard.verdict)}{kept}"
    if challenger and session.phases:
        return f"trial {challenger.id} {'is pinned' if challenger.pinned else 'leads'}, unconfirmed"
    if challenger and challenger.pinned:
        return f"trial {challenger.id} is pinned, unconfirmed"
    if challenger:
        advice = _advice_on_time(session, target, challenger) if target.state == "done" else ""
        return f"trial {challenger.id} leads, unconfirmed{advice}"
    baseline = (
        points.operating_point_of(session, leaderboard.baseline) if leaderboard.baseline else None
    )
    is_over = target.state == "done"
    if baseline and not baseline.meets_limits:
        return "nothing meets the limits" if is_over else "nothing meets the limits yet"
    if not is_over:
        return "no verdict yet"
    if lost := _lost_leader(session, leaderboard):
        advice = "" if lost.failure_kind == "wrong" else "; `rocmtune retry` runs it again"
        return f"the baseline stays: trial {lost.id} led, but {_fate_text(lost)}{advice}"
    if len(leaderboard.ranked) < len(leaderboard.measured):
        return "no candidate that is not pruned beat the baseline"
    if leaderboard.trials_used < 2:
        return "no candidate was tried"
    in_time = f" ({leaderboard.trials_used - 1} tried in the time)"
    return "no candidate beat the baseline" + (in_time if target.search_ended_by == "time" else "")


def _lost_leader(session: Session, leaderboard: Leaderboard) -> Trial | None:
    """Returns the best trial that was ahead of the baseline until it failed."""
    run = points.server_of(leaderboard.target)

    def merit(trial: Trial) -> tuple[bool, float]:
        swept = points.pooled(run, points.complete_launches(session, trial, points.SEARCH_STAGES))
        return points.merit(points.operating_point(swept, run.objective), run.objective)

    failed = [
        t for t in session.trials_of(leaderboard.target) if t.state == "failed" and not t.pruned
    ]
    best = max(failed, key=merit, default=None)
    return (
        best
        if best and leaderboard.baseline and merit(best) > merit(leaderboard.baseline)
        else None
    )


def _fate_text(trial: Trial) -> str:
    cause = first_line(trial.failure)
    if trial.accuracy and not trial.accuracy.has_passed:
        return "it does not pass the accuracy gate"
    return cause if trial.failure_kind == "wrong" else f"then failed ({cause})"


def stage_of(session: Session, trial: Trial) -> str:
    status = session.trial_status(trial)
    if status == "failed":
        return f"! {trial.failure_kind}"
    if status != "pruned" and any(each.trial_id == trial.id for each in session.running_launches):
        return "running"
    if status != "complete":
        return status
    point = points.shown_point_of(session, trial)
    conditions = {
        "paused": trial.paused,
        "imported": trial.origin == "imported",
        "disturbed": point and point.is_disturbed,
        "too slow": point and not point.meets_limits,
    }
    return next((word for word, holds in conditions.items() if holds), "complete")


def gain_of(session: Session, trial: Trial) -> tuple[float, bool] | None:
    """Returns the gain over the baseline, each at its best load, and whether it is proven."""
    target = session.targets[trial.target_id]
    baseline, verdict = session.baseline_of(target), session.verdicts.get(trial.id)
    if trial.state != "complete" or baseline in (None, trial) or trial.origin != "measured":
        return None
    if verdict and verdict.metric == target.objective:
        return verdict.speedup, verdict.outcome != "inconclusive"
    assert baseline is not None
    ours, theirs = (points.shown_point_of(session, each) for each in (trial, baseline))
    if not (ours and theirs and ours.meets_limits and theirs.meets_limits):
        return None
    base = theirs.metrics.get(target.objective)
    return (ours.metrics[target.objective] / base, False) if base else None


def gain_text(session: Session, trial: Trial) -> str:
    gain = gain_of(session, trial)
    return "" if gain is None else f"{'' if gain[1] else '~'}{gain[0]:.2f}x"


def listed_trials(
    session: Session, leaderboard: Leaderboard, keep_in_place: int | None = None
) -> list[Trial]:
    """Returns the trial that is exported, then the others by rank, then those with no rank."""
    placed = [t for t in leaderboard.measured if t.id == keep_in_place or not session.is_pruned(t)]
    placed.sort(key=lambda trial: trial is not leaderboard.replacement)
    ids = {trial.id for trial in placed}
    others = [trial for trial in session.trials_of(leaderboard.target) if trial.id not in ids]
    return placed + sorted(
        others, key=lambda trial: (session.is_pruned(trial), not trial.is_pending)
    )
