"""Decides what a server target needs next, from the records alone, as a kernel's planner does."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Literal

from rocmtune.core.serving.command import ServerCommand
from rocmtune.core.serving.load import load_search
from rocmtune.core.serving.space import search_space
from rocmtune.core.session import points, ranking
from rocmtune.core.session.points import Point
from rocmtune.core.session.records import Launch, Stage, Target, TargetState, Trial, Verdict
from rocmtune.core.session.state import Session
from rocmtune.core.tuning.kernels.planner import AT_REST, trials_left, waiting_trials
from rocmtune.core.tuning.server import answer_checks, early_stopping, gate_checks, launch_failures
from rocmtune.core.tuning.server.budget import Budget, baseline_phase_repeats, typical_launch_s
from rocmtune.core.tuning.server.live_trials import Host, needs_a_plain_launch
from rocmtune.core.tuning.server.sequential import FEWEST_PAIRS, FIRST_LOOK, SequentialTest
from rocmtune.core.tuning.server.server_verdict import deserves_another_pair, judge
from rocmtune.core.tuning.server.study import trials_since_the_front_moved
from rocmtune.core.tuning.server.trimming import Trimming, launches_to_trim, trial_with, trim

_RIVALS_BETWEEN_BASELINES = 3
_ALTERNATIVE_LOAD_FROM = 0.9
_SLO_RATIO_BEYOND_DOUBT = 1.5
_SLO_RATIO_AT_THE_EDGE = 0.98


@dataclass(frozen=True)
class LaunchStep:
    """This step launches a trial's server, and measures it at these loads."""

    trial: Trial
    stage: Stage
    loads: tuple[float, ...]
    repeat: int = 0
    rival: Trial | None = None
    """In a confirmation this is the trial being confirmed, also in the baseline's launches."""
    give_up_at_s: float | None = None
    """The launch is cancelled at this time of the session, to save the confirmation's time."""
    lower_loads: tuple[float, ...] = ()
    """These are measured in turn afterwards, for as long as no load has met the limits."""


@dataclass(frozen=True)
class JudgeStep:
    """This step stores the verdict with which a trial's confirmation ends."""

    trial: Trial
    verdict: Verdict


@dataclass(frozen=True)
class TrimStep:
    """This step adds the next trial of a trimming, or records where that has ended."""

    leader: Trial
    trimming: Trimming


@dataclass(frozen=True)
class ProposeStep:
    """This step asks the sampler for a new trial."""


@dataclass(frozen=True)
class EndSearchStep:
    """This step ends the search, as its time is up or the front has stopped moving."""

    by: Literal["time", "front"]


ServerStep = LaunchStep | JudgeStep | TrimStep | ProposeStep | EndSearchStep


class Planner:
    """A planner chooses the next step of a server target. One is made for each decision."""

    def __init__(
        self, session: Session, target: Target, running: Sequence[LaunchStep] = ()
    ) -> None:
        self._running = running
        self._session, self._target, self._settings = session, target, session.settings
        self._command = ServerCommand(points.server_of(target))
        self._loads = points.server_of(target).traffic.loads
        self._budget = Budget.of(session, target)
        self._leaderboard = ranking.leaderboard_of(session, target)
        baseline = self._leaderboard.baseline
        assert baseline is not None
        self._baseline = baseline
        limit_s = self._settings.time_s
        self._left_s = float("inf") if limit_s is None else limit_s - session.run.elapsed_s
        self._phase = session.current_phase
        if self._phase:
            self._left_s = self._phase.left_s

    def plan(self, *, can_propose: bool) -> tuple[TargetState, ServerStep | None]:
        """Returns the target's state, and its next step when no launch is running."""
        session, target = self._session, self._target
        if self._baseline.is_pending:
            first = LaunchStep(self._baseline, "coarse", self._loads)
            return ("held", None) if self._baseline.paused else ("searching", first)
        if self._phase and self._phase.name == "baseline":
            done = len(points.complete_launches(session, self._baseline, ["coarse"]))
            wanted = baseline_phase_repeats(self._settings, typical_launch_s(session))
            is_due = done < wanted and not self._baseline.paused
            again = LaunchStep(self._baseline, "coarse", self._loads, done)
            return "searching", again if is_due else None
        if step := self._baseline_if_needed(is_ending=False):
            return "searching" if target.state in AT_REST else target.state, step
        if search_step := self._search(can_propose):
            if isinstance(search_step, LaunchStep) and gate_checks.lacks_the_baseline(session):
                # The gate is new, and may turn out to be useless.
                search_step = self._score_of(self._baseline) or search_step
            return "searching", search_step
        if relaunch := self._fallback() or self._relaunch():
            return "finalising", relaunch
        if not self._baseline.paused and (confirmation := self._confirm()):
            return "confirming", confirmation
        if step := self._baseline_if_needed(is_ending=True):
            return "finalising", step
        searched = [trial for trial in session.trials_of(target) if trial.trimmed_from is None]
        is_held = any(trial.is_pending and not session.is_pruned(trial) for trial in searched)
        return "held" if is_held or (self._baseline.paused and self._confirm()) else "done", None

    def beside(self, *, can_propose: bool) -> ServerStep | None:
        """Returns a step that may start while other launches run, if there is one.

        Neighbours share the host's cores and power, so they only search. The first baseline, the
        finalists and the confirmation run alone.
        """
        if self._baseline.is_pending or any(step.stage != "coarse" for step in self._running):
            return None
        if self._phase and self._phase.name == "baseline":
            return None
        if self._baseline_if_needed(is_ending=False):
            return None
        step = self._search(can_propose)
        return None if isinstance(step, EndSearchStep) else step

    def in_a_running_server(self, host: Host) -> LaunchStep | ProposeStep | None:
        """Returns a trial that a running server can take, or else asks for one if there is time."""
        session, target = self._session, self._target
        spare_s = self._left_s - self._reserve_s
        if target.search_ended_by or spare_s < host.trial_s:
            return None
        busy = {step.trial.id for step in self._running}
        waiting = [trial for trial in waiting_trials(session, target) if trial.id not in busy]
        asked = [t for t in waiting if t.pinned or t.by_operator or t.retries]
        for trial in asked or [each for each in waiting if each.trimmed_from is None]:
            if host.values_for(trial.params) and not needs_a_plain_launch(session, trial):
                whole = LaunchStep(trial, "coarse", self._loads)
                return whole if asked else self._first_look_at(trial, host.trial_s)
        return None if asked or trials_left(session, target) == 0 else ProposeStep()

    @property
    def is_patient(self) -> bool:
        """Returns whether the front has moved lately enough for the strategy to propose more."""
        patience = None if self._settings.strategy == "grid" else self._settings.patience
        return not patience or trials_since_the_front_moved(self._session, self._target) < patience

    def _baseline_if_needed(self, *, is_ending: bool) -> LaunchStep | None:
        """Launches the baseline if its answers are needed, or if the machine is in doubt."""
        session = self._session
        has_time = self._left_s >= self._budget.launch_s
        awaiting = answer_checks.awaiting_the_baseline(session, self._target)
        is_needed = awaiting or launch_failures.doubts_the_machine(session, is_ending=is_ending)
        is_owed = any(trial.pinned or self._confirming_launches(trial) for trial in awaiting)
        if self._baseline.paused or not (is_needed and (has_time or is_owed)):
            return None
        repeats = len(points.complete_launches(session, self._baseline, ["coarse"]))
        return LaunchStep(self._baseline, "coarse", self._loads, repeats)

    def _search(self, can_propose: bool) -> ServerStep | None:
        session, target = self._session, self._target
        busy = {step.trial.id for step in self._running}
        waiting = [trial for trial in waiting_trials(session, target) if trial.id not in busy]
        if asked := [t for t in waiting if t.pinned or t.by_operator or t.retries]:
            return LaunchStep(asked[0], "coarse", self._loads)
        waiting = [trial for trial in waiting if trial.trimmed_from is None]
        if target.search_ended_by:
            return None
        may_propose = can_propose and trials_left(session, target) != 0
        if self._left_s < self._reserve_s + self._budget.launch_s:
            return EndSearchStep("time") if waiting or may_propose else None

        repeats = len(points.complete_launches(session, self._baseline, ["coarse"]))
        is_due = self._is_the_baseline_due(repeats) or not (waiting or may_propose)
        is_free = not self._baseline.paused and self._baseline.id not in busy
        if repeats < self._budget.baseline_repeats and is_due and is_free and not self._phase:
            return LaunchStep(self._baseline, "coarse", self._loads, repeats)
        if waiting:
            return self._first_look_at(waiting[0], self._budget.launch_s)
        if not may_propose:
            return None
        return ProposeStep() if self.is_patient else EndSearchStep("front")

    def _is_the_baseline_due(self, repeats: int) -> bool:
        if not self._budget.is_long:
            return self._leaderboard.trials_used - 1 >= (repeats - 1) * _RIVALS_BETWEEN_BASELINES
        # The model learns the noise by itself, and repeats that lie far apart also show a drift.
        used_s = self._session.run.elapsed_s
        due_s = (used_s + self._left_s - self._reserve_s) * repeats / self._budget.baseline_repeats
        return used_s >= due_s or not self.is_patient

    def _first_look_at(self, trial: Trial, expected_s: float) -> LaunchStep:
        """Returns a candidate's step. A long search leaves whole sweeps to its finalists."""
        run, hopeless, loads = self._command.run, self._settings.hopeless, self._loads
        if self._budget.is_long and hopeless is not None and self._leaderboard.ranked:
            loads = early_stopping.deciding_loads(run, self._leading_sweep(), hopeless) or loads
        lower = tuple(load for load in reversed(self._loads) if load < min(loads))
        until_s = self._give_up_at_s(expected_s)
        return LaunchStep(trial, "coarse", loads, give_up_at_s=until_s, lower_loads=lower)

    def _leading_sweep(self) -> list[Point]:
        """Returns the leader's points, and the baseline's at the loads that it has not run."""
        sides = self._baseline, self._leaderboard.ranked[0]
        sweeps = (points.points_of(self._session, each, points.SEARCH_STAGES) for each in sides)
        return list({point.load: point for sweep in sweeps for point in sweep}.values())

    @cached_property
    def _reserve_s(self) -> float:
        # With nothing to confirm, time that was kept back would only go unused.
        if not any(ranking.is_ahead(self._session, trial) for trial in self._rivals):
            return 0.0
        return self._budget.reserve_s + self._trimming_s + self._answering_s + self._gate_s

    def _give_up_at_s(self, expected_s: float) -> float:
        longest_s = max(self._left_s - self._reserve_s * 3 / 4, 2 * expected_s)
        return self._session.run.elapsed_s + longest_s

    @property
    def _rivals(self) -> list[Trial]:
        return [t for t in self._leaderboard.ranked if not t.is_baseline and not t.paused]

    @property
    def _trimming_s(self) -> float:
        """Returns the time to find out which of the leader's settings matter."""
        count = len(self._command.changes(self._rivals[0].params)) if self._rivals else 0
        return 0.0 if self._phase else launches_to_trim(count) * self._budget.launch_s

    @property
    def _answering_s(self) -> float:
        """Returns the time for the winner's answers, which no launch's usual time includes."""
        return 0.0 if self._phase else answer_checks.expected_s(self._session, self._target)

    @property
    def _gate_s(self) -> float:
        """Returns the time that the accuracy gate still needs for the leader."""
        if self._phase or not (self._rivals and self._rivals[0].awaits_the_gate):
            return 0.0
        return gate_checks.leader_s(self._session, self._budget.launch_s)

    def _fallback(self) -> LaunchStep | TrimStep | None:
        """Measures a trial that the accuracy gate has rejected without each lossy setting in turn.

        The gate does not say which of them did the harm, and the others may be worth keeping.
        """
        session = self._session
        needed_s = (2 * FEWEST_PAIRS + 2) * self._budget.launch_s + gate_checks.scoring_s(session)
        if self._phase or self._left_s < needed_s:
            return None
        assert session.run.environment is not None
        for rejected, params in gate_checks.fallbacks(session):
            if (trial := trial_with(session, self._target, params)) is None:
                space = search_space(self._command, len(session.run.environment.devices))
                if space.is_valid(params):
                    return TrimStep(rejected, Trimming(rejected, self._loads[-1], params))
                continue
            is_out = trial.state == "failed" or trial.paused or session.is_pruned(trial)
            if not (is_out or trial.is_baseline or "precise" in trial.results):
                return LaunchStep(trial, "precise", self._loads)
        return None

    def _relaunch(self) -> ServerStep | None:
        """Launches the next leader again, since the best of many noisy launches was lucky."""
        session = self._session
        leaders = [trial for trial in self._rivals if ranking.is_ahead(session, trial, "coarse")]
        leaders.sort(key=lambda t: ranking.search_merit(session, t, "coarse"), reverse=True)
        needed_s = (self._budget.confirming_launches + 1) * self._budget.launch_s + self._trimming_s
        needed_s += self._gate_s
        leaders = leaders[: self._budget.relaunches if self._left_s >= needed_s else 0]
        pins = [trial for trial in self._rivals if trial.pinned]
        untimed = [trial for trial in pins + leaders if "precise" not in trial.results]
        return LaunchStep(untimed[0], "precise", self._loads) if untimed else None

    def _confirm(self) -> ServerStep | None:
        """Confirms the fastest pin, or else the leader and, while none is proven, the next."""
        if self._phase:
            return None
        session = self._session
        finalists = [trial for trial in self._rivals if trial.pinned][:1]
        if not finalists:
            hopefuls = [trial for trial in self._rivals if ranking.is_ahead(session, trial)]
            relaunched = [trial for trial in hopefuls if "precise" in trial.results]
            finalists = (relaunched or hopefuls[:1])[: self._settings.server_finalists]
        for leader in finalists:
            trial = leader if leader.pinned else self._trimmed(leader)
            if not isinstance(trial, Trial):
                return trial
            if trial.state != "complete" or trial.paused or session.is_pruned(trial):
                continue
            if trial.awaits_the_gate:
                if gate_step := self._next_for_the_gate(trial):
                    return gate_step
                continue
            if step := self._next_in_confirmation(trial):
                return step
            verdict = session.verdicts.get(trial.id)
            # One that is behind a leader which could not be proven has less chance still.
            if verdict is None or verdict.outcome == "faster" or self._is_too_close(trial):
                return None
        return None

    def _trimmed(self, leader: Trial) -> Trial | LaunchStep | TrimStep:
        """Returns the leader without its idle settings, or the next step towards knowing them."""
        session, launch_s = self._session, self._budget.launch_s
        if leader.trimmed_to:
            return session.trials[leader.trimmed_to]
        assert session.run.environment is not None
        space = search_space(self._command, len(session.run.environment.devices))
        spare_s = self._left_s - self._budget.confirming_launches * launch_s - self._gate_s
        found = trim(session, leader, space.is_valid, may_repeat=spare_s > self._trimming_s)
        if found.new_params is None and found.to_launch is None:
            # One whose confirmation has begun is taken as it is.
            return found.kept if self._confirming_launches(found.kept) else TrimStep(leader, found)
        if self._left_s < (2 * FEWEST_PAIRS + 1) * launch_s + self._gate_s:
            return found.kept
        if found.to_launch is None:
            return TrimStep(leader, found)
        repeat = len(points.complete_launches(session, found.to_launch, ["trim"]))
        return LaunchStep(found.to_launch, "trim", (found.load,), repeat)

    def _next_for_the_gate(self, trial: Trial) -> LaunchStep | TrimStep | None:
        """Returns the next step towards scoring a trial, if there is time to confirm it then.

        Its lossless settings must first pass the comparison of answers, which is far stricter. The
        trial that has only those is also what can still win if the gate rejects the others.
        """
        session, run = self._session, self._command.run
        needed_s = (2 * FEWEST_PAIRS + 1) * self._budget.launch_s + gate_checks.scoring_s(session)
        if self._left_s < needed_s and not (trial.pinned or self._confirming_launches(trial)):
            return None
        assert session.run.environment is not None
        space = search_space(self._command, len(session.run.environment.devices))
        params = gate_checks.lossless_part(run, trial.params)
        part = trial_with(session, self._target, params)
        if part is None and space.is_valid(params):
            return TrimStep(trial, Trimming(trial, self._loads[-1], new_params=params))
        # One that cannot run, as without fp8 it may not fit, leaves all to the gate.
        if part and not (part.is_baseline or part.state == "failed" or session.is_pruned(part)):
            if part.paused or (part.answers is None and answer_checks.answers_of(session, part)):
                return None
            if part.answers is None:
                return LaunchStep(part, "precise", self._loads)
        return self._score_of(trial if gate_checks.baseline_score(session) else self._baseline)

    def _score_of(self, trial: Trial) -> LaunchStep | None:
        return None if trial.paused else LaunchStep(trial, "score", ())

    def _confirming_launches(self, trial: Trial) -> list[Launch]:
        launches = self._session.launches.values()
        return [each for each in launches if each.rival_id == trial.id and each.state == "complete"]

    def _is_too_close(self, trial: Trial) -> bool:
        verdict = self._session.verdicts[trial.id]
        is_open = verdict.outcome == "inconclusive" and verdict.note is None
        return is_open and not self._test_of(trial).rules_out_a_gain(verdict)

    def _test_of(self, trial: Trial) -> SequentialTest:
        rivals = [each.rival_id for each in self._session.launches.values() if each.rival_id]
        judged_before = list(dict.fromkeys([*rivals, trial.id])).index(trial.id)
        return SequentialTest.of(self._settings, judged_before)

    def _next_in_confirmation(self, trial: Trial) -> ServerStep | None:
        ours, theirs = (
            [launch for launch in self._confirming_launches(trial) if launch.trial_id == side.id]
            for side in (trial, self._baseline)
        )
        if ours and not (trial.is_gated or answer_checks.answers_of(self._session, trial)):
            # The operator has retried it, or it was confirmed by a release that did not ask.
            return LaunchStep(trial, "precise", self._loads)
        stored, pairs = self._session.verdicts.get(trial.id), min(len(ours), len(theirs))
        test = self._test_of(trial)
        if stored and not deserves_another_pair(stored, test):
            return None
        taken = ours + theirs
        loads = tuple(r.load for r in taken[0].results) if taken else self.loads_to_confirm(trial)
        if len(ours) != len(theirs):
            side = trial if len(ours) < len(theirs) else self._baseline
            return LaunchStep(side, "confirm", loads, pairs, trial)

        verdict = judge(self._command.run, ours, theirs, test) if pairs >= FIRST_LOOK else None
        launch_s = (
            sum(each.wall_s for each in taken) / len(taken) if taken else self._budget.launch_s
        )
        # A confirmation begins if its first look fits, as that can prove a large gain, and its
        # launches are kept. It may then overrun by one launch, as two pairs seldom suffice.
        launches = 2 * max(1, FIRST_LOOK - pairs) - (0 < pairs < FEWEST_PAIRS)
        has_time = trial.pinned or self._left_s >= launches * launch_s
        if has_time and (verdict is None or deserves_another_pair(verdict, test)):
            # AB, BA, AB: a steady drift then favours neither.
            return LaunchStep(
                trial if pairs % 2 else self._baseline, "confirm", loads, pairs, trial
            )
        if verdict is None or (stored and stored.pairs >= pairs):
            return None
        is_too_early = pairs < FEWEST_PAIRS and verdict.outcome == "inconclusive"
        return None if is_too_early else JudgeStep(trial, verdict)

    def loads_to_confirm(self, trial: Trial) -> tuple[float, ...]:
        """Returns each side's best load, and any other that may in truth be the baseline's best."""
        objective = self._target.objective
        # The leader that a trial was trimmed from may have failed since, and its sweep still holds.
        launches = points.complete_launches(self._session, trial, points.SEARCH_STAGES)
        its_sweep = points.pooled(self._command.run, launches)
        if not its_sweep and trial.trimmed_from:
            return self.loads_to_confirm(self._session.trials[trial.trimmed_from])
        ours = points.operating_point(its_sweep, objective)
        swept = points.points_of(self._session, self._baseline, points.SEARCH_STAGES)
        theirs = points.operating_point(swept, objective)
        assert ours is not None and theirs is not None
        if (traffic := points.server_of(self._target).traffic).finds_its_load:
            compared = load_search.loads_to_compare(ours, swept, traffic.is_open_loop, objective)
            return tuple(compared)
        least = _ALTERNATIVE_LOAD_FROM * theirs.metrics.get(objective, 0)
        others = [
            point.load
            for point in swept
            if point.metrics.get(objective, 0) >= least
            and point.slo_ratio < _SLO_RATIO_BEYOND_DOUBT
        ]
        if ours.load > theirs.load:
            # Or a small gain that just gets one more load under a limit would show as a large one.
            edges = self._edge(swept, theirs)
            others += edges + self._edge(its_sweep, ours)
            others += [self._whole((theirs.load + 2 * edge) / 3) for edge in edges]
        return tuple(sorted({ours.load, theirs.load, *others}))

    def _edge(self, sweep: Sequence[Point], best: Point) -> list[float]:
        """Returns the load between the best and the next at which the limits are just met."""
        above = next((point for point in sweep if point.load > best.load), None)
        if above is None or above.meets_limits or best.slo_ratio >= _SLO_RATIO_AT_THE_EDGE:
            return []
        share = (_SLO_RATIO_AT_THE_EDGE - best.slo_ratio) / (above.slo_ratio - best.slo_ratio)
        return [self._whole(best.load + share * (above.load - best.load))]

    def _whole(self, load: float) -> float:
        is_rate = points.server_of(self._target).traffic.is_open_loop
        return float(f"{load:.3g}") if is_rate else float(int(load))
