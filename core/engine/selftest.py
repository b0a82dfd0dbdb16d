"""The self-test, which tunes, exports, loads and checks one small shape with each provider."""

import dataclasses
import itertools
import os
import time
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import cast
from unittest import mock

from rocmtune.core import __version__
from rocmtune.core.backends import stack_exports
from rocmtune.core.backends.backend import Availability
from rocmtune.core.backends.load_check import ExportedWinner, LoadCheckJob
from rocmtune.core.client.commands import Control
from rocmtune.core.client.new_session import TuneRequest
from rocmtune.core.engine import steering
from rocmtune.core.engine.availability import providers_in
from rocmtune.core.engine.launch import launch
from rocmtune.core.errors import RocmtuneError
from rocmtune.core.io.display import first_line
from rocmtune.core.kernels.runtime.winner_check import CheckWinnersJob
from rocmtune.core.reports import export_formats
from rocmtune.core.session import ranking, store
from rocmtune.core.session.records import Environment, Target, Trial
from rocmtune.core.session.settings import BUILT_IN_STACK
from rocmtune.core.session.state import Session
from rocmtune.core.workers.jobs import Job
from rocmtune.core.workers.process import Done, WorkerProcess

REPORT_FORMAT_VERSION = 1
_SETTINGS = {
    "finalists": 1,
    "precise_ms": 10,
    "confirm_rounds": 1,
    "confirm_ms": 10,
    "cache": "warm",
    "retune": True,
}
# AITER needs enough trials for each libtype to have a turn.
_TRIALS = {"atom": 7}
_MOST_ROUNDS = 3
# These decide which provider gets a stack's MoE layers, so each test sets them for itself.
_AITER_SWITCHES = ("VLLM_ROCM_USE_AITER", "SGLANG_USE_AITER")
_POLL_S = 0.2


@dataclass(frozen=True)
class SelftestResult:
    """A result says what went wrong with one provider, or else how large its error was."""

    subject: str
    provider: str | None
    problem: str | None
    error: float | None = None


def self_test(
    environment: Environment, device: str, stack: str, folder: Path
) -> tuple[list[SelftestResult], dict[str, object]]:
    """Tests one stack's available providers, or all with `auto`. Returns results and a report."""
    known = providers_in(environment)
    chosen = [
        row for row in known if row.sample and not row.why_not and stack in ("auto", row.stack)
    ]
    if not chosen:
        raise RocmtuneError("no provider is available, so there is nothing to test")
    outcomes, sessions = [], []
    for (name, is_on), group in itertools.groupby(chosen, lambda row: (row.stack, row.needs_aiter)):
        with mock.patch.dict(os.environ, dict.fromkeys(_AITER_SWITCHES, str(int(is_on)))):
            session, found = _test(list(group), device, folder / (name + "-aiter" * is_on))
        sessions.append(session)
        outcomes += found
    readings = [r[-1] for session in sessions for r in session.readings.values() if r]
    report = {
        "format_version": REPORT_FORMAT_VERSION,
        "rocmtune": __version__,
        "environment": dataclasses.asdict(
            dataclasses.replace(environment, devices=(), other_devices=(), stack_setup={})
        ),
        "libraries": {
            name: version
            for session in sessions
            if session.run.environment
            for name, version in session.run.environment.stack_setup.items()
            if name.islower()
        },
        "offers": [
            {"subject": row.subject, "provider": row.provider, "why_not": row.why_not}
            for row in known
        ],
        "outcomes": [dataclasses.asdict(outcome) for outcome in outcomes],
        "failures": [
            {"target": session.targets[t.target_id].name, "params": t.params, "failure": t.failure}
            for session in sessions
            for t in session.trials.values()
            if t.failure
        ],
        "failed_targets": {
            t.name: t.failure for s in sessions for t in s.targets.values() if t.failure
        },
        "notes": [found.note for session in sessions for found in session.discoveries.values()],
        "telemetry": {reading.source: sorted(reading.metrics) for reading in readings},
        "warnings": [e.text for session in sessions for e in session.events if e.level != "info"],
    }
    return outcomes, report


def _test(
    chosen: Sequence[Availability], device: str, folder: Path
) -> tuple[Session, list[SelftestResult]]:
    session = _tuned(chosen, device, folder)
    cases = [
        (row, next(t for t in session.targets.values() if t.source.startswith(str(row.sample))))
        for row in chosen
    ]
    leaders = {target.id: _leader(session, target, row.provider) for row, target in cases}
    for leader in filter(None, leaders.values()):
        steering.send(session.folder, Control("pin", leader.id))
    store.refresh(session)
    checked = _checked(session, folder) if any(leaders.values()) else {}
    return session, [_outcome(session, row, t, leaders[t.id], checked) for row, t in cases]


def _tuned(chosen: Sequence[Availability], device: str, folder: Path) -> Session:
    folder.mkdir()
    names, stack = [], chosen[0].stack
    for row in chosen:
        if row.sample_text:
            (folder / str(row.sample)).write_text(row.sample_text)
        names.append(str(folder / str(row.sample)) if row.sample_text else str(row.sample))
    overrides = {**_SETTINGS, "device": device, "stack": stack}
    # A library's kernel may refuse a shape or be wrong at it, so more trials may be needed.
    for rounds in range(1, _MOST_ROUNDS + 1):
        overrides["trials"] = rounds * _TRIALS.get(stack, 4)
        session = _run_to_its_end(TuneRequest(names, folder / "session", overrides=overrides))
        if not _has_a_provider_with_only_failures(session):
            break
    return session


def _run_to_its_end(request: TuneRequest) -> Session:
    folder = launch(request).folder
    try:
        while store.peek(folder).engine_pid is not None:
            time.sleep(_POLL_S)
    finally:
        steering.stop(folder)
    return store.load(folder)


def _has_a_provider_with_only_failures(session: Session) -> bool:
    """Returns whether some library's provider has tried candidates, and all of them failed."""
    of_libraries = [t for t in session.trials.values() if t.target_id in session.discoveries]
    failed = {(t.target_id, t.provider) for t in of_libraries if t.failure and not t.is_baseline}
    return bool(failed - {(t.target_id, t.provider) for t in of_libraries if not t.failure})


def _leader(session: Session, target: Target, provider: str) -> Trial | None:
    ranked = ranking.leaderboard_of(session, target).ranked
    return next((t for t in ranked if t.provider == provider and not t.is_baseline), None)


def _checked(session: Session, folder: Path) -> dict[int, float | str]:
    """Loads the export in a new process. Returns, by trial, its error or what went wrong."""
    environment, settings = session.run.environment, session.settings
    assert environment is not None
    job: Job
    if environment.stack == BUILT_IN_STACK:
        export_formats.write(session, "best", folder / "best.csv")
        job = CheckWinnersJob(folder / "best.csv", environment, settings.tolerance_eps)
    else:
        winners = [
            ExportedWinner(target, session.discoveries.get(target.id), winner)
            for target in session.targets.values()
            if (winner := ranking.leaderboard_of(session, target).replacement)
        ]
        export = stack_exports.export_of(session, stack_exports.EVERYTHING, folder)
        export.write_files()
        job = LoadCheckJob(winners, export.steps, environment, settings)
    worker = WorkerProcess([], settings.start_timeout_s)
    try:
        ending = worker.run_to_the_end(job, settings.library_timeout_s)
    finally:
        worker.kill()
    if isinstance(ending, Done):
        return cast(dict[int, float | str], ending.value)
    return dict.fromkeys(session.trials, ending.text)


def _outcome(
    session: Session,
    row: Availability,
    target: Target,
    leader: Trial | None,
    checked: dict[int, float | str],
) -> SelftestResult:
    discovery = session.discoveries.get(target.id)
    failures = [t.failure for t in session.trials_of(target) if t.provider == row.provider]
    result = checked.get(leader.id) if leader else None
    # A library's kernel may refuse a shape, while every candidate of our own must run.
    is_ours = row.provider != "sdpa" and discovery is None
    if isinstance(result, float) and not (is_ours and any(failures)):
        return SelftestResult(row.subject, row.provider, None, result)
    notes = (discovery.note or "").splitlines() if discovery else []
    causes = [target.failure, session.run.failure, session.run.refusal]
    causes += [
        result if isinstance(result, str) else None,
        *failures,
        *(line for line in notes if f"'s {row.provider} kernels" in line),
        *notes,
    ]
    return SelftestResult(
        row.subject, row.provider, first_line(next(filter(None, causes), "nothing was tuned"))
    )
