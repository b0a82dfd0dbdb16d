"""Divides a session's time among its phases. Time that one leaves goes to those after it."""

import statistics

from rocmtune.core.io.display import duration_text
from rocmtune.core.planning import options
from rocmtune.core.serving.load import agreement
from rocmtune.core.session import points
from rocmtune.core.session.optimization import PhaseName
from rocmtune.core.session.state import Session
from rocmtune.core.tuning.optimize import phase_support
from rocmtune.core.tuning.server import gate_checks
from rocmtune.core.tuning.server.budget import (
    FEWEST_PAIRS,
    baseline_phase_repeats,
    typical_launch_s,
)

_TAKERS_OF_THE_REST: tuple[PhaseName, ...] = ("settings", "kernels", "verify", "profile")
AUDITS = 3
# The accuracy gate scores all changes, and then those that gain.
_SCORINGS = 2
FEWEST_TO_VERIFY = 2 + 2 * FEWEST_PAIRS
# Assumptions, until something is known: settings usually gain several times what kernels do.
_GAIN_OF_SETTINGS, _GAIN_OF_UNMODELLED_SETTINGS, _GAIN_OF_KERNELS = 0.2, 0.1, 0.05
_LEAST_SHARE = 0.15
_USUAL_SETTINGS_IN_A_WINNER = 3
_MOST_SHARE_TO_VERIFY = 0.5
_LAUNCHES_FOR_THE_LOOP = 40
_LAUNCHES_FOR_A_VERDICT = FEWEST_TO_VERIFY + 2
_LAUNCHES_TO_PROFILE, _READING_S = 2, 60.0
_AITER_BUILD_S, _MOST_SHARE_TO_BUILD = 1800.0, 0.1
# Ending a server that the deadline has caught, and writing the bundle.
_CLOSING_S, _MOST_SHARE_TO_CLOSE = 40.0, 0.1


class OutOfTimeError(Exception):
    """The phase under way has used up its time, or the session's."""


def _answering_s(session: Session) -> float:
    """Returns the time that checks of answers add, which is long for a slow server."""
    return _asking_s(session) + _SCORINGS * gate_checks.scoring_s(session)


def _asking_s(session: Session) -> float:
    if audits := [each.wall_s for each in session.checks.values() if each.answers]:
        return AUDITS * max(0.0, statistics.median(audits) - typical_launch_s(session))
    target = session.server_target
    baseline = session.baseline_of(target) if target else None
    if baseline is None or (point := points.operating_point_of(session, baseline)) is None:
        return 0.0
    return AUDITS * agreement.expected_answering_s(
        phase_support.run_of(session).traffic, point.load, point.metrics
    )


def left_s(session: Session) -> float:
    """Returns the time until whatever runs must end, which leaves some to write the bundle."""
    if (limit_s := session.settings.time_s) is None:
        return float("inf")
    has_a_bundle = "bundle" in session.phases
    closing_s = min(_CLOSING_S, _MOST_SHARE_TO_CLOSE * limit_s) if has_a_bundle else 0.0
    return limit_s - closing_s - session.run.elapsed_s


def divide(session: Session) -> dict[PhaseName, float | None]:
    """Returns the whole time of each phase that has not ended, including what it has spent."""
    phases = {name: phase for name, phase in session.phases.items() if phase.is_open}
    if session.settings.time_s is None:
        return dict.fromkeys(phases)
    wanted: list[PhaseName] = [
        n for n in phases if n != "bundle" and phase_support.skip_reason(session, n) is None
    ]
    total_s = spare_s = max(0.0, left_s(session) + sum(each.spent_s for each in phases.values()))
    each_s, found = typical_launch_s(session), dict.fromkeys(phases, 0.0)

    def give(name: PhaseName, time_s: float) -> None:
        nonlocal spare_s
        if name in wanted:
            time_s = max(0.0, min(time_s, spare_s))
            found[name], spare_s = found[name] + time_s, spare_s - time_s

    give("baseline", baseline_phase_repeats(session) * each_s)
    answering_s = _answering_s(session)
    most_s = max(_MOST_SHARE_TO_VERIFY * total_s, (FEWEST_TO_VERIFY + 1) * each_s + answering_s)
    give("verify", min(_launches_to_verify(session, wanted) * each_s + answering_s, most_s))
    environment = session.run.environment
    if "kernels" in wanted and environment and environment.kind == "rocm":
        give("verify", min(_AITER_BUILD_S, _MOST_SHARE_TO_BUILD * total_s))
    profile_s = _LAUNCHES_TO_PROFILE * each_s + _READING_S
    if spare_s >= 2 * profile_s or "settings" not in wanted:
        give("profile", profile_s)
    if "profile" in wanted and not found["profile"] and "kernels" in wanted:
        wanted.remove("kernels")
    if "kernels" in wanted and "settings" in wanted:
        share = _GAIN_OF_KERNELS / (_GAIN_OF_KERNELS + _gain_of_settings(session))
        give("kernels", spare_s * max(share, _LEAST_SHARE))
    for name in _TAKERS_OF_THE_REST:
        give(name, spare_s)
    return {name: None if name == "bundle" else time_s for name, time_s in found.items()}


def enough_s(session: Session) -> float | None:
    """Returns a `--time` that would do, if the session has ended without time for a verdict."""
    phases, verify = session.phases.values(), session.phases.get("verify")
    if verify is None or verify.is_open:
        return None
    was_cut = verify.was_short_of_time and verify.verdict is None
    if not was_cut and not any(e.was_short_of_time and e.state == "skipped" for e in phases):
        return None
    has_a_search = "settings" in session.phases
    launches = _LAUNCHES_FOR_THE_LOOP if has_a_search else _launches_to_verify(session, [])
    return (
        session.run.elapsed_s
        + _CLOSING_S
        + launches * typical_launch_s(session)
        + _answering_s(session)
    )


def outlook_text(launch_s: float, time_s: float | None) -> str:
    """Describes the time that the loop would need, before anything is measured."""
    loop_s, verdict_s = (
        launches * launch_s + _CLOSING_S
        for launches in (_LAUNCHES_FOR_THE_LOOP, _LAUNCHES_FOR_A_VERDICT)
    )
    text = (
        f"at a guess of {duration_text(launch_s)} a launch, the whole loop needs about "
        f"{duration_text(loop_s)}, and a verdict alone {duration_text(verdict_s)}"
    )
    if time_s is None or time_s >= loop_s:
        return text
    lack = "a verdict" if time_s < verdict_s else "a full search"
    return f"{text}; {duration_text(time_s)} is probably too short for {lack}"


def _launches_to_verify(session: Session, wanted: list[PhaseName]) -> int:
    changes = sum(each.state != "withdrawn" for each in session.changes.values())
    if "settings" in wanted:
        changes += _USUAL_SETTINGS_IN_A_WINNER
    if "kernels" in wanted:
        changes += 1
    # A round has the baseline, all changes, and all but each; then what is kept is run again.
    return AUDITS + session.settings.confirm_pairs * (changes + 4 if changes > 1 else 2)


def _gain_of_settings(session: Session) -> float:
    forecast = session.forecast
    values = [options.merit(forecast, each) for each in forecast.options] if forecast else []
    today = [
        each for each in (forecast.options if forecast else []) if each.name.startswith("baseline")
    ]
    if not forecast or not today or not (base := options.merit(forecast, today[0]))[0]:
        return _GAIN_OF_SETTINGS
    return max(values)[1] / base[1] - 1 + _GAIN_OF_UNMODELLED_SETTINGS
