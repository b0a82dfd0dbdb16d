"""Keeps the targets at the head of the queue planned, with the steps that each could run now.

A few are active at once, so that one's binaries compile while another's are timed.
"""

import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from rocmtune.core.errors import InputError
from rocmtune.core.kernels.registry import COLLECTIVES
from rocmtune.core.session.records import Target
from rocmtune.core.session.store import Writer
from rocmtune.core.tuning.kernels import planner, queue_order, repeats
from rocmtune.core.tuning.kernels.candidates import Candidates
from rocmtune.core.tuning.kernels.discovery import Discoveries
from rocmtune.core.tuning.kernels.planner import Plan, TimingStep
from rocmtune.core.tuning.kernels.recorder import TrialRecorder
from rocmtune.core.tuning.kernels.time_budget import TimeBudget

# Only the time budget can change a plan while the target's records stay as they are.
_PLAN_HOLDS_S = 0.1


@dataclass
class ActiveTarget:
    """An active target holds a target's latest plan, as far as the scheduler needs it."""

    target: Target
    is_at_rest: bool = False
    ready: list[TimingStep] = field(default_factory=list)
    """These steps are compiled and not running. The most urgent comes first."""
    is_compiling: bool = False
    has_enough_candidates: bool = False
    basis: tuple[int, int] | None = None
    """These counts of changes are what it was planned from. None calls for a new plan."""
    made_at: float = field(default_factory=time.monotonic)


class ActiveTargets:
    """This queue holds the unfinished targets in order, and plans those at its head."""

    def __init__(
        self,
        writer: Writer,
        candidates: Candidates,
        discoveries: Discoveries,
        recorder: TrialRecorder,
        budget: TimeBudget,
    ) -> None:
        self._writer, self._session = writer, writer.session
        self._candidates, self._discoveries = candidates, discoveries
        self._recorder, self._time = recorder, budget
        self.unfinished: list[Target] = []
        self._known: dict[int, ActiveTarget] = {}

    def requeue_all(self) -> None:
        self.unfinished = [t for t in self._session.targets.values() if not t.pruned]
        self._known.clear()
        self.reorder()

    def reorder(self) -> None:
        self.unfinished = queue_order.in_order(self._session, self.unfinished)

    def first(
        self, count: int, running: Mapping[int, Sequence[TimingStep]], widest: int
    ) -> list[ActiveTarget]:
        """Returns up to `count` targets that have work, and drops those that are at rest.

        `running` holds the steps under way by target id, and `widest` is the most devices that one
        job can have.
        """
        found: list[ActiveTarget] = []
        at_rest = set()
        for target in self.unfinished:
            if len(found) >= count:
                break
            if found and self._can_wait(target) and not self._can_wait(found[0].target):
                break
            active = self._known.get(target.id)
            if active is None or not self._still_holds(active):
                active = self._known[target.id] = self._activate(
                    target, running.get(target.id, ()), widest
                )
            if active.is_at_rest:
                at_rest.add(target.id)
                del self._known[target.id]
                self._candidates.close_search(target)
            else:
                found.append(active)
        if at_rest:
            self.unfinished = [target for target in self.unfinished if target.id not in at_rest]
        return found

    def _can_wait(self, target: Target) -> bool:
        return repeats.can_wait(self._session, target)

    def _basis(self, active: ActiveTarget) -> tuple[int, int]:
        compiled = self._candidates.binaries_ended if active.is_compiling else 0
        return self._session.change_count(active.target), compiled

    def _still_holds(self, active: ActiveTarget) -> bool:
        is_old = time.monotonic() - active.made_at > _PLAN_HOLDS_S
        if is_old and self._session.settings.time_s is not None:
            return False
        return active.basis == self._basis(active)

    def _activate(self, target: Target, running: Sequence[TimingStep], widest: int) -> ActiveTarget:
        active, steps = ActiveTarget(target), []
        try:
            is_alone = any(step is planner.DISCOVERY or step.stage != "coarse" for step in running)
            plan = Plan(target.state) if is_alone else self._plan(target, widest)
            busy = {trial.id for step in running for trial in step.trials}
            steps = [s for s in plan.steps if not busy or _may_run_beside(s, busy)]
            active.ready = [step for step in steps if self._candidates.is_compiled(target, step)]
            active.is_compiling = len(active.ready) < len(steps)
        except InputError as error:
            self._recorder.fail_target(target, str(error))
        if target.failure:
            plan, active.ready = Plan("failed"), []
        if not running:
            active.is_at_rest = plan.state in planner.AT_REST
            if plan.state != target.state:
                target.state = plan.state
                self._writer.save(target)
        # A trial that failed to compile has changed the plan that was just made.
        has_failed = active.is_compiling and any(
            trial.state == "failed" for step in steps for trial in step.trials
        )
        active.basis = None if has_failed else self._basis(active)
        return active

    def _plan(self, target: Target, widest: int) -> Plan:
        if target.failure:
            return Plan("failed")
        environment = self._session.run.environment
        if target.family in COLLECTIVES and environment and environment.kind == "cpu":
            target.device_count = 1  # Its ranks are processes there.
        if target.device_count > widest:
            raise InputError(
                f"it needs {target.device_count} devices, and the session has {widest}"
            )
        if not target.search_ended_by:
            self._discoveries.close_if_nothing_to_tune(target)
        if not target.search_ended_by and not target.paused:
            self._end_search_if_due(target)
        if self._discoveries.is_due(target):
            return Plan("held") if target.paused else Plan("queued", (planner.DISCOVERY,))
        self._candidates.add_baseline(target)
        return planner.plan(
            self._session,
            target,
            can_propose=self._candidates.can_propose(target),
            is_hurried=self._time.is_hurried(target),
        )

    def _end_search_if_due(self, target: Target) -> None:
        if note := queue_order.saturation_note(self._session, target):
            target.search_ended_by = "roof"
            self._writer.log(note)
        elif self._time.must_stop_searching(target):
            target.search_ended_by = "time"
        else:
            return
        waiting = planner.waiting_trials(self._session, target)
        skipped = [trial for trial in waiting if not trial.pinned and trial.state != "running"]
        for trial in skipped:
            trial.state = "skipped"
        self._writer.save(target, *skipped)


def _may_run_beside(step: TimingStep, busy: set[int]) -> bool:
    return step.stage == "coarse" and step.trials[0].id not in busy
