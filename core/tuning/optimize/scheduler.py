"""Takes a session through its phases, one at a time, each within its share of the time."""

import math
from collections.abc import Callable
from typing import Literal

from rocmtune.core.errors import RocmtuneError
from rocmtune.core.hardware import host
from rocmtune.core.io.display import duration_text, first_line
from rocmtune.core.session.optimization import Phase, PhaseName
from rocmtune.core.session.records import Environment, Target
from rocmtune.core.session.store import Writer
from rocmtune.core.tuning.clock import Clock
from rocmtune.core.tuning.interference import InterferenceMonitor
from rocmtune.core.tuning.optimize import (
    changes,
    kernels_phase,
    phase_support,
    profile_phase,
    search_phases,
    time_plan,
    verify_phase,
)
from rocmtune.core.tuning.optimize.context import GpusHeldError, PhaseContext, SkippedError
from rocmtune.core.tuning.optimize.time_plan import OutOfTimeError
from rocmtune.core.tuning.server.lifecycle import LaunchError, Steps
from rocmtune.core.workers.jobs import Cancelled
from rocmtune.core.workers.process import JobProcess

_WORK: dict[PhaseName, Callable[[PhaseContext], Steps[str]]] = {
    "baseline": search_phases.measure_the_baseline,
    "settings": search_phases.search_the_settings,
    "profile": profile_phase.profile,
    "kernels": kernels_phase.tune,
    "verify": verify_phase.verify,
    "bundle": verify_phase.write_the_bundle,
}
_PLAN_EVERY_S = 1.0
_NO_TIME = "no time is left for it"


class PhaseScheduler:
    """The phase scheduler is the runner of `optimize`, `profile` and `verify`."""

    only_awaits_a_reading = False

    def __init__(
        self,
        writer: Writer,
        environment: Environment,
        target: Target,
        interference: InterferenceMonitor,
        clock: Clock | None = None,
    ) -> None:
        self._writer, self._session = writer, writer.session
        self._clock = clock or Clock(writer.session)
        self._context = PhaseContext(writer, environment, target, interference, self._clock)
        self._steps: Steps[str] | None = None
        self._pids: set[int] = set()
        self._planned_at = -math.inf
        if self.has_work:
            # The operator's time began with the command.
            self._session.run.elapsed_s += host.process_age_s()
        self._charged_until_s = self._session.run.elapsed_s

    @property
    def children(self) -> list[JobProcess]:
        return self._context.children

    @property
    def own_pids(self) -> set[int]:
        return self._pids | self._context.pool.pids

    @property
    def has_work(self) -> bool:
        return bool(self._steps or self._session.current_phase)

    def account_text(self, start_up_s: float) -> None:
        """Returns no account, since each phase records its own time."""

    def reconsider(self) -> None:
        self._context.search.reconsider()
        self._planned_at = -math.inf

    def tick(self) -> bool:
        context, run = self._context, self._session.run
        self._clock.tick()
        if self._steps and context.is_still_wanted:
            context.phase.spent_s += run.elapsed_s - self._charged_until_s
        self._charged_until_s = run.elapsed_s
        if self._clock.now() - self._planned_at > _PLAN_EVERY_S:
            self._plan()
        if self._steps is None:
            phase = self._session.current_phase
            if phase is None or run.paused or context.is_stopping:
                return False
            context.enter(phase)
            self._steps = self._carry_out(phase)
        return self._advance(self._steps)

    def wind_down(self) -> bool:
        self._context.is_stopping = True
        self.tick()
        return self._steps is not None

    def close(self) -> None:
        if self._steps:
            self._steps.close()
        self._context.search.close()

    def _plan(self) -> None:
        self._planned_at, self._pids = self._clock.now(), self._context.own_pids()
        if self._session.run.paused:
            return
        with self._writer.transaction():
            for name, budget_s in time_plan.divide(self._session).items():
                phase = self._session.phases[name]
                if phase.state == "running" or round(budget_s or 0) != round(phase.budget_s or 0):
                    phase.budget_s = budget_s
                    self._writer.save(phase)
                phase.budget_s = budget_s

    def _carry_out(self, phase: Phase) -> Steps[str]:
        is_new, phase.state = phase.state == "waiting", "running"
        search_phases.propose_the_leader(self._context)
        kernels_phase.propose_the_winners(self._context)
        self._plan()
        if reason := phase_support.skip_reason(self._session, phase.name):
            raise SkippedError(reason)
        if phase.name == "verify" and not changes.in_play(self._session):
            raise SkippedError("no change was found")
        if is_new and phase.budget_s == 0:
            raise OutOfTimeError
        if is_new and phase.name != "bundle":
            has_a_limit = phase.budget_s and phase.name != "baseline"
            within = f", within {duration_text(phase.budget_s or 0)}" if has_a_limit else ""
            self._writer.log(f"{phase.name}: begins{within}")
        return (yield from _WORK[phase.name](self._context))

    def _advance(self, steps: Steps[str]) -> bool:
        """Takes the phase one step on, and returns whether more can be done at once."""
        try:
            next(steps)
            return False
        except StopIteration as end:
            self._end("done", end.value)
        except Cancelled:
            pass
        except SkippedError as reason:
            self._end("skipped", str(reason))
        except OutOfTimeError:
            self._context.phase.was_short_of_time = True
            self._end("skipped", "its time ran out" if self._context.phase.spent_s else _NO_TIME)
        except (LaunchError, RocmtuneError, OSError) as error:
            # Without a baseline nothing else has a meaning, and the same command tries again.
            is_vital = self._context.phase.name in ("baseline", "verify", "bundle")
            if is_vital or isinstance(error, GpusHeldError) or len(self._session.phases) == 1:
                raise (
                    error if isinstance(error, RocmtuneError) else RocmtuneError(str(error))
                ) from None
            self._end("failed", str(error))
        self._steps = None
        self._context.pool.release()
        return True

    def _end(self, state: Literal["done", "skipped", "failed"], note: str) -> None:
        context, phase = self._context, self._context.phase
        if not context.is_still_wanted:
            return
        phase.state, phase.note, phase.activity = state, note, None
        with self._writer.transaction():
            if self._session.current_phase is None:
                context.target.state = "done"
            self._writer.save(phase, context.target)
            text = f"{phase.name}: {'' if state == 'done' else f'{state}: '}{first_line(note)}"
            self._writer.log(text, "info" if state == "done" else "warning")
