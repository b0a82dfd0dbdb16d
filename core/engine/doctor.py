"""What can be tuned on this machine, and a self-test that takes each family the whole way."""

import dataclasses
import importlib.util
import shutil
import time
from dataclasses import dataclass
from pathlib import Path
from typing import cast

from rocmtune.core import __version__
from rocmtune.core.engine import client
from rocmtune.core.engine.commands import Control
from rocmtune.core.engine.launch import TuneRequest, launch
from rocmtune.core.errors import RocmtuneError
from rocmtune.core.formats import exports
from rocmtune.core.formats.display import first_line
from rocmtune.core.formats.kernel_names import targets_named
from rocmtune.core.hardware.architectures import fp8_names
from rocmtune.core.kernels import registry
from rocmtune.core.kernels.checking_winners import CheckWinnersJob
from rocmtune.core.measure.child import Child, Died, Done
from rocmtune.core.serving.adapters import ADAPTERS
from rocmtune.core.session import ranking, store
from rocmtune.core.session.records import Environment, Target
from rocmtune.core.session.state import Session

REPORT_FORMAT_VERSION = 1
# Small, and with sizes that leave tiles partly empty.
SHAPES = {
    "gemm, 16 bits": "gemm:M=19,N=264,K=520,bias=true",
    "gemm, fp8": "gemm:M=19,N=272,K=528,dtype=fp8,bias=true",
    "gemm, int8": "gemm:M=19,N=272,K=528,dtype=int8,bias=true",
    "batched_gemm": "batched_gemm:B=3,M=19,N=72,K=136",
    "rms_norm": "rms_norm:M=19,N=1000",
    "softmax": "softmax:M=19,N=1000,dtype=fp16",
    "moe": "moe:M=19,N=80,K=144,E=5,topk=2",
}
_SETTINGS = {"trials": 4, "confirm_rounds": 1, "confirm_ms": 50, "cache": "warm"}
_POLL_S = 0.2


@dataclass(frozen=True)
class Offer:
    subject: str
    provider: str
    why_not: str | None


@dataclass(frozen=True)
class Outcome:
    subject: str
    provider: str | None
    problem: str | None
    error: float | None = None


def offers(environment: Environment) -> list[Offer]:
    found = []
    for subject, name in SHAPES.items():
        [target] = targets_named(name)
        available = registry.spaces(target.family, target.spec, environment)
        for provider in registry.family(target.family).providers:
            why_not = (
                None if provider.name in available else _why_not(provider.name, target, environment)
            )
            found.append(Offer(subject, provider.name, why_not))
    for adapter in ADAPTERS.values():
        if program := adapter.program:
            module = program[2].partition(".")[0] if program[1] == "-m" else None
            is_there = importlib.util.find_spec(module) if module else shutil.which(program[0])
            missing = f"this Python has no {module}" if module else f"{program[0]} is not on PATH"
            found.append(Offer("server", adapter.name, None if is_there else missing))
    return found


def _why_not(provider: str, target: Target, environment: Environment) -> str:
    if provider == "cpu":
        return "it needs --device cpu"
    if environment.kind == "cpu":
        return "it needs a GPU"
    if target.spec["dtype"] == "fp8" and not fp8_names(environment.arch):
        return f"{environment.arch} has no fp8 instructions"
    return "Triton is not installed"


def self_test(
    environment: Environment, device: str, folder: Path
) -> tuple[list[Outcome], dict[str, object]]:
    """Tunes, pins each leader, exports, and checks the export in a new process."""
    subjects = list(
        dict.fromkeys(
            o.subject for o in offers(environment) if o.subject in SHAPES and not o.why_not
        )
    )
    if not subjects:
        raise RocmtuneError("no provider is available, so there is nothing to test")
    session = _tuned([SHAPES[subject] for subject in subjects], device, folder / "session")
    for target in session.targets.values():
        if leader := ranking.standing(session, target).challenger:
            client.send(session.folder, Control("pin", leader.id))
    store.refresh(session)
    exports.export(session, "best", folder / "best.csv")
    checked = _checked(
        CheckWinnersJob(folder / "best.csv", environment, session.settings.tolerance_eps), session
    )
    targets = zip(subjects, session.targets.values(), strict=True)
    outcomes = [_outcome(session, subject, target, checked) for subject, target in targets]
    report = {
        "format_version": REPORT_FORMAT_VERSION,
        "rocmtune": __version__,
        "environment": dataclasses.asdict(
            dataclasses.replace(environment, devices=(), other_devices=())
        ),
        "offers": [dataclasses.asdict(offer) for offer in offers(environment)],
        "outcomes": [dataclasses.asdict(outcome) for outcome in outcomes],
        "failures": [
            {"target": session.targets[t.target_id].name, "params": t.params, "failure": t.failure}
            for t in session.trials.values()
            if t.failure
        ],
        "telemetry": {r[-1].source: sorted(r[-1].metrics) for r in session.readings.values() if r},
        "warnings": [event.text for event in session.events if event.level != "info"],
    }
    return outcomes, report


def _tuned(names: list[str], device: str, folder: Path) -> Session:
    launch(TuneRequest(names, folder, overrides={**_SETTINGS, "device": device}))
    try:
        while store.peek(folder).engine_pid is not None:
            time.sleep(_POLL_S)
    finally:
        client.stop(folder)
    return store.load(folder)


def _checked(job: CheckWinnersJob, session: Session) -> dict[int, float | str]:
    child = Child([], session.settings.start_timeout_s)
    try:
        ending = child.run_to_the_end(job, session.settings.compile_timeout_s)
    finally:
        child.kill()
    if isinstance(ending, Done):
        return cast(dict[int, float | str], ending.value)
    return dict.fromkeys(
        session.trials, ending.failure.text if isinstance(ending, Died) else ending.text
    )


def _outcome(
    session: Session, subject: str, target: Target, checked: dict[int, float | str]
) -> Outcome:
    leader = ranking.standing(session, target).challenger
    failures = [
        target.failure,
        session.run.failure,
        *(t.failure for t in session.trials_of(target)),
    ]
    problem = next(filter(None, failures), None)
    result = checked.get(leader.id) if leader else None
    if isinstance(result, float) and problem is None and leader:
        return Outcome(subject, leader.provider, None, result)
    return Outcome(
        subject,
        leader.provider if leader else None,
        first_line(problem or str(result or "nothing was tuned")),
    )
