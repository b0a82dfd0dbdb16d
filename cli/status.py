"""A session's status, as a table for people and as JSON for scripts."""

import dataclasses
from collections import Counter

from rocmtune.cli import phase_status, server_status, tables
from rocmtune.core.io.display import duration_text
from rocmtune.core.profiles import headroom
from rocmtune.core.reports import outlook
from rocmtune.core.reports.tables import of_targets
from rocmtune.core.session import rules
from rocmtune.core.session.ranking import Standings
from rocmtune.core.session.state import Session
from rocmtune.core.session.summary import hardware_text, stack_text, summarise


def as_json(session: Session) -> dict[str, object]:
    run, standings = session.run, Standings(session)
    return {
        "state": session.state,
        "engine_pid": session.engine_pid,
        "session": str(session.folder.resolve()),
        "failure": run.failure,
        "last_refusal": run.refusal,
        "elapsed_s": round(run.elapsed_s, 3),
        "left_s": outlook.left_s(session, outlook.progress_of(session, standings)),
        **dataclasses.asdict(summarise(session, standings)),
        "saving_per_step_us": headroom.saving_per_step_us(session, standings),
        "trial_states": Counter(map(session.trial_status, session.trials.values())),
        "rules": [rules.as_text(r.conditions) for r in session.rules.values() if r.pruned],
        "environment": dataclasses.asdict(run.environment) if run.environment else None,
        "roof": dataclasses.asdict(run.roof) if run.roof else None,
        "settings": session.settings.model_dump(),
        "server": server_status.as_json(session, server)
        if (server := session.server_target)
        else None,
        "optimization": phase_status.as_json(session) if session.phases else None,
    }


def as_text(session: Session) -> str:
    if session.phases:
        return phase_status.as_text(session)
    if server := session.server_target:
        return server_status.as_text(session, server)
    run, standings = session.run, Standings(session)
    summary = summarise(session, standings)
    closing = [
        f"{session.state} on {hardware_text(run.environment)}{stack_text(run.environment)}: "
        f"{summary.progress_text()}, {duration_text(run.elapsed_s)}",
        summary.verdict_text(),
        headroom.projection_text(session, standings),
        run.failure,
        run.refusal and f"its last start was refused: {run.refusal}",
    ]
    return "\n".join([*tables.as_table(of_targets(session, standings)), "", *filter(None, closing)])
