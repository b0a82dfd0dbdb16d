"""A session's status, as a table for people and as JSON for scripts."""

import dataclasses
from collections import Counter

from rocmtune.core.formats.display import duration_text, time_text
from rocmtune.core.session import rules
from rocmtune.core.session.ranking import Standing, standing
from rocmtune.core.session.records import describe
from rocmtune.core.session.state import Session
from rocmtune.core.session.summary import hardware_text, summarise, verdict_text


def as_json(session: Session) -> dict[str, object]:
    run = session.run
    return {
        "state": session.state,
        "engine_pid": session.engine_pid,
        "session": str(session.folder.resolve()),
        "failure": run.failure or run.refusal,
        "elapsed_s": round(run.elapsed_s, 3),
        **dataclasses.asdict(summarise(session)),
        "trial_states": Counter(map(session.trial_status, session.trials.values())),
        "rules": [rules.as_text(r.conditions) for r in session.rules.values() if r.pruned],
        "environment": dataclasses.asdict(run.environment) if run.environment else None,
        "settings": session.settings.model_dump(),
    }


def as_table(session: Session) -> str:
    rows = [
        ("id", "target", "state", "baseline", "best", "trial", "fastest rival against baseline")
    ]
    rows += [_row(session, standing(session, target)) for target in session.targets.values()]
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    lines = ["  ".join(map(str.ljust, row, widths)).rstrip() for row in rows]

    summary, run = summarise(session), session.run
    lines += [
        "",
        f"{session.state} on {hardware_text(run.environment)}: {summary.targets_ended} of "
        f"{summary.targets} targets, {summary.trials_run} trials, {duration_text(run.elapsed_s)}",
        summary.verdict_text(),
        *filter(None, [run.failure, run.refusal]),
    ]
    return "\n".join(lines)


def _row(session: Session, found: Standing) -> tuple[str, str, str, str, str, str, str]:
    target, baseline, best = found.target, found.baseline, found.best
    remark = verdict_text(found.verdict) if found.verdict else found.outcome or ""
    if best and best.pinned:
        remark += f"; pinned: {describe(best.params) or best.provider}"
    return (
        str(target.id),
        target.name,
        session.target_status(target),
        time_text(baseline.metrics.get("time_us") if baseline else None),
        time_text(best.metrics.get("time_us") if best else None),
        str(best.id) if best else "",
        target.failure.partition("\n")[0] if target.failure else remark,
    )
