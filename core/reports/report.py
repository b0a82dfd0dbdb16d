"""A session as one web page that needs nothing else, and as a summary for a pull request."""

import base64
import html
import shlex
import time
from dataclasses import dataclass
from importlib import resources
from string import Template

from rocmtune.core import __version__
from rocmtune.core.backends import stack_exports
from rocmtune.core.errors import InputError
from rocmtune.core.io import markdown
from rocmtune.core.io.display import duration_text, printable, roof_text
from rocmtune.core.planning import exports as plans
from rocmtune.core.planning import scatter as forecasts
from rocmtune.core.planning import wording as forecast_wording
from rocmtune.core.profiles import headroom
from rocmtune.core.reports import tables
from rocmtune.core.serving import reports, script
from rocmtune.core.serving.command import ServerCommand
from rocmtune.core.serving.scatter import Scatter, scatter_of
from rocmtune.core.session import database, ranking, store
from rocmtune.core.session.optimization import KERNELS_FOLDER
from rocmtune.core.session.ranking import Standings
from rocmtune.core.session.records import Target, describe
from rocmtune.core.session.state import Session
from rocmtune.core.session.summary import hardware_text, stack_text, summarise
from rocmtune.core.tuning.optimize import changes, wording
from rocmtune.core.tuning.server import budget

_ROWS_IN_A_SUMMARY = 20
_WHAT_A_VERDICT_IS = "A verdict is on the best rival. Unless that is faster, the baseline stays."


@dataclass(frozen=True)
class _Section:
    title: str
    content: str | tables.Rows | Scatter | list[headroom.QueueEntry]
    """Markdown, a table, or what a figure is drawn from."""
    is_in_the_summary: bool = True


def as_markdown(session: Session) -> str:
    parts = [f"## {markdown.plain(_title(session))}"]
    for section in filter(lambda each: each.is_in_the_summary, _sections(session)):
        parts += [f"### {section.title}"] * bool(section.title)
        parts.append(_text_of(section.content, _ROWS_IN_A_SUMMARY))
    return "\n\n".join(parts) + "\n"


def as_html(session: Session) -> str:
    from markdown_it import MarkdownIt

    from rocmtune.core.reports import figures

    renderer = MarkdownIt("commonmark", {"html": False}).enable("table")
    parts = []
    for section in _sections(session):
        content, title = section.content, html.escape(section.title)
        if isinstance(content, Scatter):
            body = _image(figures.pareto(content), title)
        elif isinstance(content, list) and not (content and isinstance(content[0], list)):
            body = _image(figures.roofline(content), title)  # type: ignore[arg-type]
        else:
            body = renderer.render(_text_of(content, None))
        parts += [f"<h2>{title}</h2>" * bool(title), body] * bool(body)
    page = Template(resources.files(__package__).joinpath("page.html").read_text())
    return page.substitute(title=html.escape(printable(_title(session))), body="\n".join(parts))


def _image(svg: str | None, title: str) -> str:
    data = base64.b64encode(svg.encode()).decode() if svg else None
    return f'<img alt="{title}" src="data:image/svg+xml;base64,{data}">' if data else ""


def _text_of(content: object, most_rows: int | None) -> str:
    if isinstance(content, str):
        return content
    assert isinstance(content, list)
    left_out = len(content) - 1 - most_rows if most_rows else 0
    more = f"\n\nThe full report has {left_out} more." if left_out > 0 else ""
    return markdown.table(content[: most_rows and most_rows + 1]) + more


def _title(session: Session) -> str:
    target = session.server_target
    return f"rocmtune: {target.name if target else ', '.join(session.run.inputs)}"


def _sections(session: Session) -> list[_Section]:
    target = session.server_target
    if session.forecast and session.settings.evaluation == "model":
        return _of_a_forecast(session)
    if target is None:
        found = _of_kernels(session)
    else:
        found = _of_phases(session, target) if session.phases else _of_a_server(session, target)
    if session.state != "finished":
        found.insert(0, _Section("", f"**The session is {session.state}, so this is not final.**"))
    return [*found, _Section("Environment", markdown.bullets(_environment(session)))]


def _of_kernels(session: Session) -> list[_Section]:
    standings = Standings(session)
    summary, entries = summarise(session, standings), headroom.entries(session, standings)
    lines = [summary.verdict_text(), summary.progress_text()]
    lines += filter(None, [headroom.projection_text(session, standings)])
    listed = [standings.of(entry.target) for entry in entries if entry.target]
    winners = [
        [each.target.name, trial.provider, describe(trial.params)]
        for each in listed
        if (trial := each.replacement)
    ]
    found = [
        _Section("", markdown.bullets(lines)),
        _Section("Verdicts", tables.of_targets(session, standings)),
        _Section("", _WHAT_A_VERDICT_IS),
        _Section("Roofline", entries, False),
    ]
    if winners:
        found.append(_Section("Winners", [["target", "provider", "parameters"], *winners], False))
    searched = [each for each in listed if len(each.ranked) > 1]
    if leading := max(searched, key=lambda each: each.confirmed_speedup, default=None):
        title = f"Pareto front of {printable(leading.target.name)}"
        found.append(_Section(title, scatter_of(session, leading), False))
    folder = shlex.quote(session.folder.resolve().name)
    if not winners:
        how = "Nothing is confirmed faster or pinned, so there is nothing to apply."
    elif stack_exports.names_for(session):
        how = markdown.code(
            f"rocmtune export {folder} --format stack -o tuned\n. tuned/activate.sh"
        )
    else:
        how = markdown.code(f"rocmtune export {folder} -o best.csv")
        how += '\n\nThen call `rocmtune.core.api.load_kernels("best.csv")` or `load_config`.'
    return [*found, _Section("How to apply", how)]


def _of_a_server(session: Session, target: Target) -> list[_Section]:
    standing = ranking.leaderboard_of(session, target)
    lines = [
        reports.outcome_text(session, standing),
        *reports.sides_of(session, standing.verdict),
        budget.noise_text(session, target),
    ]
    found = [_Section("", markdown.bullets(lines)), *_of_the_search(session, target)]
    if standing.replacement:
        how = markdown.code(script.script_of(session, target, standing.replacement))
    else:
        how = "Nothing is proven faster or pinned, so keep the command that you run today."
    return [*found, _Section("How to apply", how)]


def _of_the_search(session: Session, target: Target) -> list[_Section]:
    standing = ranking.leaderboard_of(session, target)
    scatter = forecasts.with_forecast(scatter_of(session, standing), session.forecast)
    trials = _Section("Trials", tables.of_server_trials(session, standing), not session.phases)
    return [trials, _Section("Pareto front", scatter, False)] * bool(session.trials)


def _of_phases(session: Session, target: Target) -> list[_Section]:
    lines = [
        wording.outcome_text(session),
        *reports.sides_of(session, wording.verdict_of(session)),
        wording.shortage_text(session),
    ]
    found = [_Section("", markdown.bullets(lines))]
    if changes.in_play(session):
        found.append(_Section("Changes", tables.of_changes(session)))
    found += [
        _Section("Phases", tables.of_phases(session)),
        *_of_the_search(session, target),
    ]
    if database.is_session(folder := session.folder / KERNELS_FOLDER):
        inner = _of_kernels(store.load(folder))[1:-1]
        found += [
            _Section(each.title and f"Kernels: {each.title}", each.content, False) for each in inner
        ]
    elif profile := session.profile:
        found.append(
            _Section("Profile", tables.of_profile(profile), "verify" not in session.phases)
        )
        found.append(_Section("Roofline", headroom.profiled_entries(profile), False))
    if wording.verdict_of(session):
        name = shlex.quote(session.folder.resolve().name)
        export = f"rocmtune export {name} --format bundle -o bundle"
        found.append(_Section("How to apply", markdown.code(f"{export}\nbundle/serve.sh")))
    return found


def _of_a_forecast(session: Session) -> list[_Section]:
    forecast = session.forecast
    assert forecast is not None
    lines = [forecast_wording.heading(forecast), forecast_wording.outcome_text(forecast)]
    found = [
        _Section("", f"**Modelled, not measured.**\n\n{markdown.bullets(lines + forecast.notes)}"),
        _Section("Options", tables.of_options(forecast)),
        _Section("Pareto front", forecasts.scatter_of(forecast, (None, None), 1), False),
    ]
    try:
        return [*found, _Section("How to launch", markdown.code(plans.script_of(forecast)))]
    except InputError:
        return found


def _environment(session: Session) -> list[str | None]:
    run, environment, settings = session.run, session.run.environment, session.settings
    lines: list[str | None] = [hardware_text(environment) + stack_text(environment)]
    if environment:
        versions = environment.toolchain | environment.stack_setup
        lines.append(", ".join(f"{name} {value}" for name, value in versions.items()))
        lines.append(environment.partition and f"partition {environment.partition}")
    if (target := session.server_target) and (server := target.server):
        command = ServerCommand(server)
        ran = [*session.launches.values(), *session.checks.values()]
        version = next((each.version for each in ran if each.version), None)  # type: ignore[attr-defined]
        lines += [
            version and f"{command.adapter.title} {version}",
            f"baseline: {command.deployed({}).as_text()}" if server.command else None,
            f"load: {server.traffic.text}",
            server.limits_text and f"limits: {server.limits_text}",
        ]
    else:
        lines += [roof_text(run.roof) if run.roof else None, f"{settings.cache} cache"]
    day = time.strftime("%Y-%m-%d", time.gmtime(run.created_at))
    return [
        *lines,
        f"a gain is confirmed if it exceeds {settings.margin:.0%}, at {settings.confidence:.0%} "
        "confidence; ~ marks one that is not",
        f"begun {day} by {run.created_by}, {duration_text(run.elapsed_s)} of tuning; "
        f"reported by rocmtune {__version__}",
    ]
