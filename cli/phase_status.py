"""The status of a session with phases, as tables for people and as JSON for scripts."""

import dataclasses

from rocmtune.cli import tables
from rocmtune.core.io.display import duration_text, shortened
from rocmtune.core.reports.tables import of_changes, of_phases, of_profile
from rocmtune.core.serving.reports import sides_of
from rocmtune.core.session.state import Session
from rocmtune.core.session.summary import hardware_text
from rocmtune.core.tuning.optimize import changes, wording

_WIDEST_CELL = 110


def as_json(session: Session) -> dict[str, object]:
    verify = session.phases.get("verify")
    fields = ("name", "state", "spent_s", "budget_s", "note")
    return {
        "outcome": wording.outcome_text(session),
        "is_proven_faster": wording.verdict_of(session) is not None,
        "verdict": verify and verify.verdict and dataclasses.asdict(verify.verdict),
        "projected_gain": wording.projected_gain(session),
        "phases": [
            {name: getattr(each, name) for name in fields} for each in session.phases.values()
        ],
        "changes": [dataclasses.asdict(each) for each in changes.in_play(session)],
    }


def as_text(session: Session) -> str:
    blocks = [_table(of_phases(session))]
    if changes.in_play(session):
        blocks.append(_table(of_changes(session)))
    elif session.profile and "verify" not in session.phases:
        blocks.append(_table(of_profile(session.profile)))
    run, target = session.run, session.server_target
    closing = [
        f"{session.state} on {hardware_text(run.environment)}: {target and target.name}, "
        f"{duration_text(run.elapsed_s)}",
        wording.end_text(session) if session.engine_pid else None,
        *sides_of(session, wording.verdict_of(session)),
        wording.outcome_text(session) if "verify" in session.phases else None,
        wording.shortage_text(session),
        run.failure or run.refusal,
    ]
    return "\n\n".join([*blocks, "\n".join(filter(None, closing))])


def _table(rows: list[list[str]]) -> str:
    cells = [[shortened(cell, _WIDEST_CELL) for cell in row] for row in rows]
    return "\n".join(tables.as_table(cells))
