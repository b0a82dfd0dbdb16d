"""Sets two server trials side by side: the settings in which they differ, and their figures."""

import shlex
from dataclasses import dataclass

from rocmtune.core.io.display import number_text
from rocmtune.core.serving import argv
from rocmtune.core.serving.command import Invocation, ServerCommand
from rocmtune.core.session import points
from rocmtune.core.session.points import Point
from rocmtune.core.session.records import Params, Trial
from rocmtune.core.session.state import Session
from rocmtune.core.tuning.server import descriptions

_FIGURES = (
    *("tok_s_per_gpu", "tok_s_per_user", "ttft_mean_ms", "ttft_p99_ms", "tpot_mean_ms"),
    *("tpot_p99_ms", "itl_p99_ms", "e2e_mean_ms", "output_tok_s", "total_tok_s_per_gpu"),
    *("goodput_req_s", "tokens_per_joule", "prefix_hit_rate", "draft_acceptance_rate"),
)


@dataclass(frozen=True)
class ComparisonLine:
    """A line holds one setting or metric of both trials."""

    label: str
    ours: str
    theirs: str
    change: float | None = None
    is_better: bool | None = None
    """This is None for a change that is within the noise."""


def point_at(session: Session, trial: Trial, load: float | None) -> Point | None:
    """Returns a trial's point at this load, or failing that, at its best load."""
    found = (point for point in points.points_of(session, trial) if point.load == load)
    return next(found, None) or points.shown_point_of(session, trial)


def compare(
    session: Session, ours: Trial, theirs: Trial, load: float | None
) -> list[ComparisonLine]:
    target = session.targets[ours.target_id]
    run = points.server_of(target)
    command, lines = ServerCommand(run), []
    if ours.origin == theirs.origin == "measured":
        for name in ours.params | theirs.params:
            a, b = (t.params.get(name, command.baseline_value(name)) for t in (ours, theirs))
            if a != b:
                lossy = any(command.lossy_changes({name: value}) for value in (a, b))
                label = f"{command.label(name)} LOSSY" if lossy else command.label(name)
                lines.append(ComparisonLine(label, command.shown(name, a), command.shown(name, b)))
    mine, other = point_at(session, ours, load), point_at(session, theirs, load)
    verdict = session.verdicts.get(ours.id) if ours.state == "complete" else None
    if verdict and theirs.is_baseline and load in (None, verdict.load):
        mine, other = points.compared_points(session, verdict) or (mine, other)
    if mine is None:
        return lines
    lines.append(ComparisonLine("load", f"{mine.load:g}", f"{other.load:g}" if other else ""))
    step = points.smallest_step(session, target)
    for metric in dict.fromkeys([*reversed(points.axes_of(run)), *run.limits_ms, *_FIGURES]):
        value, base = mine.metrics.get(metric), other.metrics.get(metric) if other else None
        if value is None and base is None:
            continue
        change = value / base - 1 if value is not None and base else None
        is_better = None
        if change is not None and abs(change) > step:
            is_better = (change > 0) == points.is_maximized(metric)
        figures = number_text(value), number_text(base)
        lines.append(
            ComparisonLine(descriptions.label_of(session, metric), *figures, change, is_better)
        )
    return [
        *lines,
        ComparisonLine("launches", str(mine.launches), str(other.launches) if other else ""),
    ]


def command_diff(command: ServerCommand, params: Params) -> list[str]:
    """Returns the lines of a diff from the operator's command to the one with these settings.

    Each variable, and each flag with its values, is a line. Lines that stay are joined into one.
    """
    before, after = (_parts_of(command.deployed(each)) for each in ({}, params))
    return [
        f"  {' '.join(part for part in after if part in before)}",
        *(f"- {part}" for part in before if part not in after),
        *(f"+ {part}" for part in after if part not in before),
    ]


def _parts_of(invocation: Invocation) -> list[str]:
    parts = [f"{name}={shlex.quote(value)}" for name, value in invocation.env.items()]
    for index, word in enumerate(invocation.argv):
        if index == 0 or argv.is_flag(word):
            parts.append(shlex.quote(word))
        else:
            parts[-1] += f" {shlex.quote(word)}"
    return parts
