"""The check of an export in a new process, which leaves out the winners that fail it.

A stack also uses an entry at token counts near its own. So its own layer must run each winner,
give right results, and not be slower than today at the counts in between.
"""

import contextlib
import functools
import tempfile
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from rocmtune.core.backends import stack_exports
from rocmtune.core.backends.activation import Step
from rocmtune.core.backends.backend import Backend
from rocmtune.core.backends.export import TargetResult
from rocmtune.core.backends.load_check import (
    PLACEMENTS,
    ExportedWinner,
    LayerSampleJob,
    LoadCheckJob,
)
from rocmtune.core.backends.registry import backend, backends
from rocmtune.core.errors import RocmtuneError
from rocmtune.core.hardware import stacks
from rocmtune.core.io.display import first_line
from rocmtune.core.kernels import registry
from rocmtune.core.measure import probe_runner, schedule
from rocmtune.core.search import verdict
from rocmtune.core.session.records import Environment
from rocmtune.core.session.state import Session
from rocmtune.core.workers.executor import GpuLocks
from rocmtune.core.workers.jobs import Job
from rocmtune.core.workers.process import Done, WorkerProcess

_FEWEST_PAIRS = 4 * PLACEMENTS


class _CannotCheckError(Exception):
    """The check cannot be made, through no fault of the export's. The message says why."""


class _JobFailedError(Exception):
    """A job raised an error in its worker, or the worker died."""


@dataclass(frozen=True)
class _Rejection:
    result: TargetResult
    cause: str
    is_only_slower: bool = False


def hold_back_failures(session: Session, format_name: str, say: Callable[[str], None]) -> list[str]:
    """Gives each target whose winner fails its baseline back, in memory only. Returns warnings.

    A pin is the operator's decision, so one that is only slower stays. Raises RocmtuneError if a
    pin does not work.
    """
    if not (names := stack_exports.checkable_in(session, format_name)):
        return []
    warnings: list[str] = []
    try:
        with contextlib.closing(GpuLocks()) as locks:
            environment = _environment_like(session)
            if session.engine_pid or not locks.take(environment.devices[0]):
                raise _CannotCheckError("a session is tuning on its device")
            for name in names:
                say(f"trying the {name} export in a new process; --no-check skips this")
                warnings += _check_format(session, name, environment)
    except _CannotCheckError as error:
        warnings.append(f"{stack_exports.UNCHECKED}: {error}")
    return warnings


def _environment_like(session: Session) -> Environment:
    """Returns this machine's environment, if it is the one that the session was tuned in."""
    recorded = session.run.environment
    assert recorded is not None
    device = recorded.devices[0].as_its_node_has_it
    try:
        here = probe_runner.detect("cpu" if recorded.kind == "cpu" else str(device.index))
        here, _ = stacks.with_stack(here, recorded.stack)
    except RocmtuneError as error:
        # Any later line says what a session could do instead, which is no advice for an export.
        raise _CannotCheckError(first_line(str(error))) from None
    if differences := recorded.differences(here):
        raise _CannotCheckError(f"this is not the setup that was tuned ({'; '.join(differences)})")
    reasons = [
        backend(found.consumer).why_not_checkable(found)
        for found in session.discoveries.values()
        if found.consumer and found.consumer in backends()
    ]
    if any(reasons):
        raise _CannotCheckError(min(filter(None, reasons)))
    return here


def _check_format(session: Session, name: str, environment: Environment) -> Iterator[str]:
    """Tries the export until no winner fails, and yields a warning for each one that did.

    Once a winner is left out, its counts can get another's entry, so those are tried in turn.
    """
    tried: set[tuple[int, int]] = set()
    with tempfile.TemporaryDirectory(prefix="rocmtune-export-") as folder:
        while rejections := _rejections(session, name, environment, Path(folder), tried):
            for rejection in rejections:
                yield _leave_out(session, rejection)


def _leave_out(session: Session, rejection: _Rejection) -> str:
    target, winner, cause = rejection.result.target, rejection.result.winner, rejection.cause
    assert winner is not None
    if winner.pinned and rejection.is_only_slower:
        return f"the pin of {target.name} is exported, though {cause}"
    if winner.pinned or rejection.result.leaderboard.baseline is None:
        raise RocmtuneError(
            f"nothing is exported: trial {winner.id} of {target.name} fails in a new "
            f"process ({cause}); prune it, and export again"
        )
    for trial in session.trials_of(target):
        if not trial.is_baseline:
            session.absorb(replace(trial, pruned=True))
    return f"{target.name} is left out: {cause}"


def _rejections(
    session: Session, name: str, environment: Environment, folder: Path, tried: set[tuple[int, int]]
) -> list[_Rejection]:
    """Writes the export under `folder`, tries it, and returns the winners that fail.

    `tried` collects each target's id with each token count, so that none is tried twice.
    """
    with tempfile.TemporaryDirectory(dir=folder) as output, contextlib.ExitStack() as cleanup:
        export = stack_exports.export_of(session, name, Path(output))
        export.write_files()
        comparison = _Comparison(session, environment, export.steps)
        cleanup.callback(comparison.close)
        found = []
        for result in stack_exports.results_in(session, name):
            target_id = result.target.id
            if (list_nearby := export.nearby_counts.get(target_id)) is None:
                continue
            counts = [_backend_of(result).token_count(result), *list_nearby()]
            counts = [count for count in counts if (target_id, count) not in tried]
            tried |= {(target_id, count) for count in counts}
            if counts and (rejection := comparison.rejection_of(result, counts)):
                found.append(rejection)
        return found


def _backend_of(result: TargetResult) -> Backend:
    return backend(result.discovery.consumer or result.target.family)


class _Process:
    """This worker is started again, with its activation, after a job has failed in it."""

    def __init__(self, session: Session, activating: Job | None = None) -> None:
        self._settings, self._activating = session.settings, activating
        self._worker: WorkerProcess | None = None

    def run(self, job: Job) -> Any:
        if self._worker is None:
            self._worker = WorkerProcess([], self._settings.start_timeout_s)
            try:
                if self._activating:
                    self.run(self._activating)
            except _JobFailedError as error:
                raise _CannotCheckError(f"it cannot be activated here ({error})") from None
        ending = self._worker.run_to_the_end(job, self._settings.library_timeout_s)
        if isinstance(ending, Done):
            return ending.value
        self.close()
        raise _JobFailedError(first_line(ending.text))

    def close(self) -> None:
        if self._worker:
            self._worker.kill()
            self._worker = None


class _Comparison:
    """The comparison runs the stack's layer in two workers: as it is today, and with the export."""

    def __init__(self, session: Session, environment: Environment, steps: Sequence[Step]) -> None:
        self._environment, self._settings = environment, session.settings
        self._load_check = functools.partial(
            LoadCheckJob, environment=environment, settings=session.settings
        )
        self._today = _Process(session)
        self._exported = _Process(session, self._load_check([], steps))
        self._alpha = verdict.alpha_for(session.settings, len(session.targets))

    def close(self) -> None:
        self._today.close()
        self._exported.close()

    def rejection_of(self, result: TargetResult, counts: Sequence[int]) -> _Rejection | None:
        """Returns why the winner is not loaded, is wrong, or is slower at a count; else None."""
        assert result.winner is not None
        its_backend, (_, spec) = (
            _backend_of(result),
            registry.routed(result.target, result.discovery),
        )
        count = its_backend.token_count(result)
        bundle = schedule.bundle_for(self._settings, result.time_us_of(result.winner) or 1)
        job = LayerSampleJob(
            its_backend.name, spec, count, bundle, self._environment, self._settings
        )
        # If today's layer cannot run, as on a GPU that a server fills, no winner is to blame.
        self._sample_of_today(job)
        try:
            winner = ExportedWinner(result.target, result.discovery, result.winner)
            outcome = self._exported.run(self._load_check([winner], []))[result.winner.id]
            if isinstance(outcome, str):
                self._exported.close()
                return _Rejection(result, first_line(outcome))
            slowest = (1.0, count)
            for count in () if its_backend.matches_exact_shapes else counts:
                slowest = min(slowest, (self._speedup(replace(job, token_count=count)), count))
        except _JobFailedError as error:
            return _Rejection(result, f"the stack's layer fails with it at M={count}: {error}")
        if slowest[0] == 1:
            return None
        cause = f"the stack's layer takes {1 / slowest[0]:.2f}× as long with it at M={slowest[1]}"
        return _Rejection(result, cause, is_only_slower=True)

    def _sample_of_today(self, job: LayerSampleJob) -> Any:
        try:
            return self._today.run(job)
        except _JobFailedError as error:
            raise _CannotCheckError(f"the stack's layer does not run here ({error})") from None

    def _speedup(self, job: LayerSampleJob) -> float:
        """Returns the export's speedup if it is shown to be slower, and otherwise 1."""
        today, exported = [], []
        for turn in range(max(_FEWEST_PAIRS, verdict.fewest_pairs(self._alpha))):
            today.append(self._sample_of_today(replace(job, turn=turn)))
            exported.append(self._exported.run(replace(job, turn=turn)))
        (ours, our_waits), (theirs, their_waits) = (zip(*s, strict=True) for s in (exported, today))
        found = verdict.judge(
            0,
            ours,
            theirs,
            alpha=self._alpha,
            margin=self._settings.margin,
            placements=PLACEMENTS,
            waits_us=our_waits,
            baseline_waits_us=their_waits,
        )
        return found.speedup if found.outcome == "slower" else 1.0
