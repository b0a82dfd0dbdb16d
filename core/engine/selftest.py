"""Takes one small shape through each provider: tune, export, load in a new process, and check."""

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
# For AITER, enough that each libtype has a turn.
_TRIALS = {"atom": 7}
# Or their MoE layers would go to AITER, which has a test of its own.
_WITHOUT_AITER = {"VLLM_ROCM_USE_AITER": "0", "SGLANG_USE_AITER": "0"}
_POLL_S = 0.2


@dataclass(frozen=True)
class SelftestResult:
    subject: str
    provider: str | None
    problem: str | None
    error: float | None = None


def self_test(
    environment: Environment, device: str, stack: str, folder: Path
) -> tuple[list[SelftestResult], dict[str, object]]:
    """Of one stack's providers, or with `auto`, of all that are available."""
    known = providers_in(environment)
    chosen = [o for o in known if o.sample and not o.why_not and stack in ("auto", o.stack)]
    if not chosen:
        raise RocmtuneError("no provider is available, so there is nothing to test")
    outcomes, sessions = [], []
    for name, group in itertools.groupby(chosen, lambda offer: offer.stack):
        with mock.patch.dict(os.environ, _WITHOUT_AITER):
            session, found = _test(list(group), device, folder / name)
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
            {"subject": o.subject, "provider": o.provider, "why_not": o.why_not} for o in known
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
        (offer, next(t for t in session.targets.values() if t.source.startswith(str(offer.sample))))
        for offer in chosen
    ]
    leaders = {target.id: _leader(session, target, offer.provider) for offer, target in cases}
    for leader in filter(None, leaders.values()):
        steering.send(session.folder, Control("pin", leader.id))
    store.refresh(session)
    checked = _checked(session, folder) if any(leaders.values()) else {}
    return session, [_outcome(session, o, t, leaders[t.id], checked) for o, t in cases]


def _tuned(chosen: Sequence[Availability], device: str, folder: Path) -> Session:
    folder.mkdir()
    names, stack = [], chosen[0].stack
    for offer in chosen:
        if offer.sample_text:
            (folder / str(offer.sample)).write_text(offer.sample_text)
        names.append(str(folder / str(offer.sample)) if offer.sample_text else str(offer.sample))
    overrides = {**_SETTINGS, "device": device, "stack": stack, "trials": _TRIALS.get(stack, 4)}
    session = launch(TuneRequest(names, folder / "session", overrides=overrides)).folder
    try:
        while store.peek(session).engine_pid is not None:
            time.sleep(_POLL_S)
    finally:
        steering.stop(session)
    return store.load(session)


def _leader(session: Session, target: Target, provider: str) -> Trial | None:
    ranked = ranking.leaderboard_of(session, target).ranked
    return next((t for t in ranked if t.provider == provider and not t.is_baseline), None)


def _checked(session: Session, folder: Path) -> dict[int, float | str]:
    """By trial, its error; or what went wrong."""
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
    child = WorkerProcess([], settings.start_timeout_s)
    try:
        ending = child.run_to_the_end(job, settings.library_timeout_s)
    finally:
        child.kill()
    if isinstance(ending, Done):
        return cast(dict[int, float | str], ending.value)
    return dict.fromkeys(session.trials, ending.text)


def _outcome(
    session: Session,
    offer: Availability,
    target: Target,
    leader: Trial | None,
    checked: dict[int, float | str],
) -> SelftestResult:
    discovery = session.discoveries.get(target.id)
    failures = [t.failure for t in session.trials_of(target) if t.provider == offer.provider]
    result = checked.get(leader.id) if leader else None
    # A library's kernel may refuse a shape, while every candidate of our own must run.
    is_ours = offer.provider != "sdpa" and discovery is None
    if isinstance(result, float) and not (is_ours and any(failures)):
        return SelftestResult(offer.subject, offer.provider, None, result)
    notes = (discovery.note or "").splitlines() if discovery else []
    causes = [target.failure, session.run.failure, session.run.refusal]
    causes += [
        result if isinstance(result, str) else None,
        *failures,
        *(line for line in notes if f"'s {offer.provider} kernels" in line),
        *notes,
    ]
    return SelftestResult(
        offer.subject, offer.provider, first_line(next(filter(None, causes), "nothing was tuned"))
    )
