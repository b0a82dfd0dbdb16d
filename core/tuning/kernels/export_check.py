"""Tries an export in a new process before it is written, and leaves out the winners that fail.

A stack also uses an entry at token counts near its own. So its own layer must run each winner,
give right results, and not be slower than today at the counts in between.
"""

import contextlib
import functools
import os
import tempfile
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from rocmtune.core.backends import stack_exports, token_ranges
from rocmtune.core.backends.aiter.tables.activation_lines import JIT_VARIABLE
from rocmtune.core.backends.export import Pick, picks_of
from rocmtune.core.backends.layer_timing import PLACEMENTS, LayerSampleJob
from rocmtune.core.backends.load_check import CheckDeploymentJob, Deployed
from rocmtune.core.engine import probe_runner
from rocmtune.core.errors import RocmtuneError
from rocmtune.core.hardware import stacks
from rocmtune.core.io import files
from rocmtune.core.io.display import first_line
from rocmtune.core.kernels import registry
from rocmtune.core.measure import schedule
from rocmtune.core.search import verdict
from rocmtune.core.session.records import Environment
from rocmtune.core.session.state import Session
from rocmtune.core.workers.executor import GpuLocks
from rocmtune.core.workers.jobs import Job
from rocmtune.core.workers.process import Done, WorkerProcess

_FEWEST_PAIRS = 4 * PLACEMENTS


class _CannotCheckError(Exception):
    """The fault is not the export's. The message says whose it is."""


class _JobFailedError(Exception):
    pass


@dataclass(frozen=True)
class _Objection:
    pick: Pick
    cause: str
    is_only_slower: bool = False


def hold_back_failures(session: Session, format_name: str, say: Callable[[str], None]) -> list[str]:
    """Gives each winner that fails its baseline back, in memory only, and returns warnings.

    A pin is the operator's decision, so one that is slower stays. Raises if a pin does not work.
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
                warnings += _settle(session, name, environment)
    except _CannotCheckError as error:
        warnings.append(f"{stack_exports.UNCHECKED}: {error}")
    return warnings


def _environment_like(session: Session) -> Environment:
    recorded = session.run.environment
    assert recorded is not None
    device = recorded.devices[0].as_its_node_has_it
    try:
        here = probe_runner.detect("cpu" if recorded.kind == "cpu" else str(device.index))
        here, _ = stacks.with_stack(here, recorded.stack)
    except RocmtuneError as error:
        raise _CannotCheckError(first_line(str(error))) from None
    if differences := recorded.differences(here):
        raise _CannotCheckError(f"this is not the setup that was tuned ({'; '.join(differences)})")
    # The export links to the modules in that folder, and only the operator may name code to run.
    folders = {found.facts.get("built_in") or "" for found in session.discoveries.values()}
    if other := folders - {"", os.environ.get(JIT_VARIABLE)}:
        raise _CannotCheckError(f"it was tuned with {JIT_VARIABLE}={min(other)}")
    return here


def _settle(session: Session, name: str, environment: Environment) -> Iterator[str]:
    """Once a winner is left out, its counts can get another's entry, so those are tried in turn."""
    tried: set[tuple[int, int]] = set()
    with tempfile.TemporaryDirectory(prefix="rocmtune-export-") as folder:
        while objections := _objections(session, name, environment, Path(folder), tried):
            for objection in objections:
                yield _heed(session, objection)


def _heed(session: Session, objection: _Objection) -> str:
    pick, baseline = objection.pick, objection.pick.standing.baseline
    assert pick.winner is not None
    if pick.winner.pinned and objection.is_only_slower:
        return f"the pin of {pick.target.name} is exported, though {objection.cause}"
    if pick.winner.pinned or baseline is None:
        raise RocmtuneError(
            f"nothing is exported: trial {pick.winner.id} of {pick.target.name} fails in a new "
            f"process ({objection.cause}); prune it, and export again"
        )
    for trial in session.trials_of(pick.target):
        if not trial.is_baseline:
            session.absorb(replace(trial, pruned=True))
    return f"{pick.target.name} is left out: {objection.cause}"


def _objections(
    session: Session, name: str, environment: Environment, folder: Path, tried: set[tuple[int, int]]
) -> list[_Objection]:
    """`tried` gathers each target's id with each token count, so that none is tried twice."""
    with tempfile.TemporaryDirectory(dir=folder) as output, contextlib.ExitStack() as cleanup:
        deployment = stack_exports.deployment_of(session, name, Path(output))
        for path, text in deployment.files.items():
            files.make_folder(path.parent)
            files.write_atomically(path, text)
        comparison = _Comparison(session, environment, deployment.activation)
        cleanup.callback(comparison.close)
        found = []
        for pick in picks_of(session, *stack_exports.consumers_of(name)):
            if (others := deployment.reach.get(pick.target.id)) is None:
                continue
            counts = [token_ranges.token_count_of(pick), *others()]
            counts = [count for count in counts if (pick.target.id, count) not in tried]
            tried |= {(pick.target.id, count) for count in counts}
            # TunableOp's entry is for exactly the shape that was confirmed.
            if counts and (objection := comparison.of(pick, counts, name != "tunableop")):
                found.append(objection)
        return found


class _Process:
    """A worker that is started again, with its activation, after a job has failed in it."""

    def __init__(self, session: Session, activating: Job | None = None) -> None:
        self._settings, self._activating = session.settings, activating
        self._child: WorkerProcess | None = None

    def run(self, job: Job) -> Any:
        if self._child is None:
            self._child = WorkerProcess([], self._settings.start_timeout_s)
            try:
                if self._activating:
                    self.run(self._activating)
            except _JobFailedError as error:
                raise _CannotCheckError(f"it cannot be activated here ({error})") from None
        ending = self._child.run_to_the_end(job, self._settings.library_timeout_s)
        if isinstance(ending, Done):
            return ending.value
        self.close()
        raise _JobFailedError(first_line(ending.text))

    def close(self) -> None:
        if self._child:
            self._child.kill()
            self._child = None


class _Comparison:
    def __init__(self, session: Session, environment: Environment, lines: Sequence[str]) -> None:
        self._environment, self._settings = environment, session.settings
        self._checking = functools.partial(
            CheckDeploymentJob, environment=environment, settings=session.settings
        )
        self._today = _Process(session)
        self._exported = _Process(session, self._checking([], lines))
        self._alpha = verdict.alpha_for(session.settings, len(session.targets))

    def close(self) -> None:
        self._today.close()
        self._exported.close()

    def of(self, pick: Pick, counts: Sequence[int], is_timed: bool) -> _Objection | None:
        assert pick.winner is not None
        family, spec = registry.routed(pick.target, pick.discovery)
        count = token_ranges.token_count_of(pick)
        bundle = schedule.bundle_for(self._settings, pick.time_us_of(pick.winner) or 1)
        job = LayerSampleJob(family, spec, count, bundle, self._environment, self._settings)
        # If today's layer cannot run, as on a GPU that a server fills, no winner is to blame.
        self._sample_of_today(job)
        try:
            deployed = Deployed(pick.target, pick.discovery, pick.winner)
            result = self._exported.run(self._checking([deployed], []))[pick.winner.id]
            if isinstance(result, str):
                self._exported.close()
                return _Objection(pick, first_line(result))
            slowest = (1.0, count)
            for count in counts if is_timed else ():
                slowest = min(slowest, (self._speedup(replace(job, token_count=count)), count))
        except _JobFailedError as error:
            return _Objection(pick, f"the stack's layer fails with it at M={count}: {error}")
        if slowest[0] == 1:
            return None
        cause = f"the stack's layer takes {1 / slowest[0]:.2f}× as long with it at M={slowest[1]}"
        return _Objection(pick, cause, is_only_slower=True)

    def _sample_of_today(self, job: LayerSampleJob) -> Any:
        try:
            return self._today.run(job)
        except _JobFailedError as error:
            raise _CannotCheckError(f"the stack's layer does not run here ({error})") from None

    def _speedup(self, job: LayerSampleJob) -> float:
        """1, unless the export is shown to be slower."""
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
