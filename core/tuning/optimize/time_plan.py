"""Divides a session's time among its phases. Time that one leaves goes to those after it."""

import statistics
from collections.abc import Sequence
from dataclasses import dataclass, replace

from rocmtune.core.io.display import counted, duration_text
from rocmtune.core.planning import options
from rocmtune.core.session import ranking
from rocmtune.core.session.optimization import PHASES, PhaseName
from rocmtune.core.session.server_run import ServerRun
from rocmtune.core.session.settings import Settings
from rocmtune.core.session.state import Session
from rocmtune.core.tuning.optimize import changes, phase_support
from rocmtune.core.tuning.server import answer_checks, gate_checks
from rocmtune.core.tuning.server.budget import Budget, baseline_phase_repeats, typical_launch_s
from rocmtune.core.tuning.server.sequential import FEWEST_PAIRS

_TAKERS_OF_THE_REST: tuple[PhaseName, ...] = ("settings", "kernels", "verify", "profile")
AUDITS = 3
# The accuracy gate scores all changes, and then those that gain.
_SCORINGS = 2
FEWEST_TO_VERIFY = 2 * FEWEST_PAIRS
# The baseline and the changes are audited in launches of their own, unless those can be timed too.
_UNTIMED_AUDITS = 2
# Assumptions, until something is known: settings usually gain several times what kernels do.
_GAIN_OF_SETTINGS, _GAIN_OF_UNMODELLED_SETTINGS, _GAIN_OF_KERNELS = 0.2, 0.1, 0.05
_LEAST_SHARE = 0.15
_USUAL_SETTINGS_IN_A_WINNER = 3
_MOST_SHARE_TO_VERIFY = 1 / 3
# Choosing the trial takes some of the time too.
_LAUNCHES_FOR_A_FIRST_TRIAL = 1.25
_LAUNCHES_FOR_THE_LOOP = 30
_LAUNCHES_FOR_A_VERDICT = FEWEST_TO_VERIFY + 2
_LAUNCHES_TO_PROFILE, _READING_S = 2, 60.0
_AITER_BUILD_S, _MOST_SHARE_TO_BUILD = 1800.0, 0.1
# Ending a server that the deadline has caught, and writing the bundle.
_CLOSING_S, _MOST_SHARE_TO_CLOSE = 40.0, 0.1


class OutOfTimeError(Exception):
    """The phase under way has used up its time, or the session's."""


@dataclass(frozen=True)
class _Needs:
    """This is what the division of time depends on, whether it is measured or assumed."""

    settings: Settings
    wanted: list[PhaseName]
    launch_s: float
    is_on_rocm: bool
    answering_s: float = 0.0
    changes: int = 0
    """This many changes are known already."""
    has_untimed_audits: bool = False
    gain_of_settings: float = _GAIN_OF_SETTINGS
    has_a_leader: bool = False

    @classmethod
    def of(cls, session: Session, wanted: list[PhaseName]) -> "_Needs":
        known, environment = changes.in_play(session), session.run.environment
        return cls(
            session.settings,
            wanted,
            typical_launch_s(session),
            is_on_rocm=environment is not None and environment.kind == "rocm",
            answering_s=_answering_s(session),
            changes=len(known),
            has_untimed_audits="settings" not in session.phases or any(e.signs for e in known),
            gain_of_settings=_gain_of_settings(session),
            has_a_leader=_has_a_leader(session),
        )

    @property
    def launches_to_verify(self) -> int:
        """Returns the launches that would judge each change alone, apart from untimed audits."""
        count = self.changes + ("kernels" in self.wanted)
        count += _USUAL_SETTINGS_IN_A_WINNER if "settings" in self.wanted else 0
        return max(launches_to_compare(count), 2 * self.settings.confirm_pairs) + 1


def launches_to_compare(groups: int) -> int:
    """Returns the fewest launches with which that many groups of changes are each judged."""
    if groups < 2:
        return FEWEST_TO_VERIFY
    # A round has the baseline, all changes, and all but each group. What is left then needs an
    # audit, and pairs of its own if several groups were dropped.
    return FEWEST_PAIRS * (groups + 2) + 1 + (FEWEST_TO_VERIFY if groups > 2 else 0)


def can_tell_changes_apart(session: Session) -> bool:
    """Returns whether the verification has the time to judge two groups of changes, each alone."""
    budget_s = session.phases["verify"].budget_s
    return budget_s is None or budget_s >= launches_to_compare(2) * typical_launch_s(session)


def _has_a_leader(session: Session) -> bool:
    target = session.server_target
    return target is not None and ranking.leaderboard_of(session, target).challenger is not None


def _answering_s(session: Session) -> float:
    """Returns the time that checks of answers add, which is long for a slow server."""
    return _asking_s(session) + _SCORINGS * gate_checks.scoring_s(session)


def _asking_s(session: Session) -> float:
    if audits := [each.wall_s for each in session.checks.values() if each.answers]:
        return AUDITS * max(0.0, statistics.median(audits) - typical_launch_s(session))
    target = session.server_target
    return AUDITS * answer_checks.expected_s(session, target) if target else 0.0


def left_s(session: Session) -> float:
    """Returns the time until whatever runs must end, which leaves some to write the bundle."""
    if (limit_s := session.settings.time_s) is None:
        return float("inf")
    closing_s = _closing_s(limit_s) if "bundle" in session.phases else 0.0
    return limit_s - closing_s - session.run.elapsed_s


def _closing_s(limit_s: float) -> float:
    return min(_CLOSING_S, _MOST_SHARE_TO_CLOSE * limit_s)


def divide(session: Session) -> dict[PhaseName, float | None]:
    """Returns the whole time of each phase that has not ended, including what it has spent."""
    phases = {name: phase for name, phase in session.phases.items() if phase.is_open}
    if session.settings.time_s is None:
        return dict.fromkeys(phases)
    wanted: list[PhaseName] = [
        n for n in phases if n != "bundle" and phase_support.skip_reason(session, n) is None
    ]
    total_s = max(0.0, left_s(session) + sum(each.spent_s for each in phases.values()))
    found = _shares_s(_Needs.of(session, wanted), total_s)
    return {name: None if name == "bundle" else found[name] for name in phases}


def _shares_s(needs: _Needs, total_s: float) -> dict[PhaseName, float]:
    wanted, each_s, spare_s = list(needs.wanted), needs.launch_s, total_s
    found = dict.fromkeys(PHASES, 0.0)

    def give(name: PhaseName, time_s: float) -> None:
        nonlocal spare_s
        if name in wanted:
            time_s = max(0.0, min(time_s, spare_s))
            found[name], spare_s = found[name] + time_s, spare_s - time_s

    give("baseline", baseline_phase_repeats(needs.settings, each_s) * each_s)
    # Time for a proof is of no use without something to prove. So one trial comes before it, and
    # the search has the proof's spare launch until it has found a leader.
    has_nothing_yet = "settings" in wanted and not (needs.has_a_leader or needs.changes)
    if has_nothing_yet:
        give("settings", _LAUNCHES_FOR_A_FIRST_TRIAL * each_s)
    least_s = (FEWEST_TO_VERIFY + (not has_nothing_yet)) * each_s + needs.answering_s
    most_s = max(_MOST_SHARE_TO_VERIFY * total_s, least_s)
    give("verify", min(needs.launches_to_verify * each_s + needs.answering_s, most_s))
    profile_s = _LAUNCHES_TO_PROFILE * each_s + _READING_S
    # Tables can be audited only with logging on, and AITER builds them at their first use.
    audits_s, tables_s = _UNTIMED_AUDITS * each_s, 0.0
    if needs.has_untimed_audits:
        give("verify", audits_s)
    elif "kernels" in wanted:
        tables_s += audits_s
    if "kernels" in wanted and needs.is_on_rocm:
        tables_s += min(_AITER_BUILD_S, _MOST_SHARE_TO_BUILD * total_s)
    # That first trial is part of the search's share, and not on top of it.
    spare_s, found["settings"] = spare_s + found["settings"], 0.0
    # A profile that does not fit would overrun into the time of the proof.
    needed_s = tables_s + profile_s * (2 if "settings" in wanted else 1)
    if spare_s >= needed_s or wanted == ["profile"]:
        give("profile", profile_s)
    elif "profile" in wanted:
        wanted = [name for name in wanted if name not in ("profile", "kernels")]
    if "kernels" in wanted:
        give("verify", tables_s)
    if "kernels" in wanted and "settings" in wanted:
        share = _GAIN_OF_KERNELS / (_GAIN_OF_KERNELS + needs.gain_of_settings)
        give("kernels", spare_s * max(share, _LEAST_SHARE))
    for name in _TAKERS_OF_THE_REST:
        give(name, spare_s)
    return found


def phases_left_undone(session: Session) -> list[PhaseName]:
    """Returns the phases that an ended session had to skip, or to leave without a result."""
    verify = session.phases.get("verify")
    if verify is None or verify.is_open:
        return []
    # Nearly every search is ended by its time, so only a brief one is blamed for finding nothing.
    is_brief = (session.settings.time_s or 0) < assumed_need_s(PHASES, typical_launch_s(session))
    has_no_result = {
        "settings": is_brief and not changes.in_play(session),
        "verify": verify.verdict is None,
    }
    return [
        phase.name
        for phase in session.phases.values()
        if phase.was_short_of_time and (phase.state == "skipped" or has_no_result.get(phase.name))
    ]


def enough_s(session: Session) -> float:
    """Returns a `--time` with which a session that was too short could do all of its phases."""
    has_a_search = "settings" in session.phases
    to_verify = _Needs.of(session, []).launches_to_verify + _UNTIMED_AUDITS
    launches = _LAUNCHES_FOR_THE_LOOP if has_a_search else to_verify
    launch_s, elapsed_s = typical_launch_s(session), session.run.elapsed_s
    if not any(each.results for each in session.launches.values()) and not session.checks:
        # No launch has ended, so one takes longer than the session has, whatever was guessed.
        launch_s = max(launch_s, elapsed_s)
    return elapsed_s + _CLOSING_S + launches * launch_s + _answering_s(session)


def assumed_need_s(phases: Sequence[PhaseName], launch_s: float) -> float:
    """Returns the time that these phases need, before anything is measured."""
    if "verify" not in phases:
        return _LAUNCHES_TO_PROFILE * launch_s + _READING_S
    launches = _LAUNCHES_FOR_THE_LOOP if "settings" in phases else _LAUNCHES_FOR_A_VERDICT
    return launches * launch_s + _CLOSING_S


def outlook_text(run: ServerRun, budget: Budget) -> str:
    """Describes what the loop's time buys and how much it needs, before anything is measured."""
    launch_s, time_s = budget.launch_s, budget.settings.time_s
    loop_s, verdict_s = assumed_need_s(PHASES, launch_s), assumed_need_s(["verify"], launch_s)
    needs = (
        f"at about {duration_text(launch_s)} a launch, the whole loop needs about "
        f"{duration_text(loop_s)}, and a verdict alone {duration_text(verdict_s)}"
    )
    search = replace(budget, is_a_phase=True)
    if time_s is None:
        return f"the search tries up to {counted(search.candidates, 'setting')}\n{needs}"
    shares_s = assumed_shares_s(run, budget, time_s)
    search = replace(
        search, settings=budget.settings.model_copy(update={"time_s": shares_s["settings"]})
    )
    parts = ", ".join(f"{name} {duration_text(s)}" for name, s in shares_s.items() if s)
    tries_all = search.space_size is not None and search.candidates >= search.space_size - 1
    if time_s < (verdict_s if tries_all else loop_s):
        lack = "a verdict" if time_s < verdict_s else "a full search"
        needs += f"; {duration_text(time_s)} is probably too short for {lack}"
    return f"time: {parts}\nthe search tries up to {counted(search.candidates, 'setting')}\n{needs}"


def assumed_shares_s(run: ServerRun, budget: Budget, time_s: float) -> dict[PhaseName, float]:
    """Returns each phase's time on an AMD GPU, before anything is measured."""
    wanted: list[PhaseName] = ["baseline", "verify"]
    if run.searched != {}:
        wanted.append("settings")
    if phase_support.why_no_profile(run) is None:
        wanted += ["profile", "kernels"]
    needs = _Needs(budget.settings, wanted, budget.launch_s, is_on_rocm=True)
    return _shares_s(needs, time_s - _closing_s(time_s))


def _gain_of_settings(session: Session) -> float:
    forecast = session.forecast
    values = [options.merit(forecast, each) for each in forecast.options] if forecast else []
    today = [
        each for each in (forecast.options if forecast else []) if each.name.startswith("baseline")
    ]
    if not forecast or not today or not (base := options.merit(forecast, today[0]))[0]:
        return _GAIN_OF_SETTINGS
    return max(values)[1] / base[1] - 1 + _GAIN_OF_UNMODELLED_SETTINGS
