"""Renders the sections of a session's view as a web page, or as a Markdown summary."""

import base64
import html
from importlib import resources
from string import Template

from rocmtune.core.io import markdown
from rocmtune.core.io.display import printable
from rocmtune.core.session.scatter import Scatter
from rocmtune.core.session.state import Session
from rocmtune.core.tuning.modes import view_of
from rocmtune.core.tuning.view import Roofline, Rows, View

_ROWS_IN_A_SUMMARY = 20


def as_markdown(session: Session) -> str:
    """Returns a summary for a pull request, which has no figures and cuts long tables short."""
    view = view_of(session)
    parts = [f"## {markdown.plain(_title(view))}"]
    for section in view.sections():
        if section.is_in_the_summary and isinstance(section.content, str | list):
            if section.title:
                parts.append(f"### {section.title}")
            parts.append(_text_of(section.content, _ROWS_IN_A_SUMMARY))
    return "\n\n".join(parts) + "\n"


def as_html(session: Session) -> str:
    """Returns the whole report as one web page, which needs no other file."""
    from markdown_it import MarkdownIt

    from rocmtune.core.reports import figures

    view, parts = view_of(session), []
    renderer = MarkdownIt("commonmark", {"html": False}).enable("table")
    for section in view.sections():
        content, title = section.content, html.escape(section.title)
        if isinstance(content, Scatter):
            body = _image(figures.pareto(content), title)
        elif isinstance(content, Roofline):
            body = _image(figures.roofline(content.entries), title)
        else:
            body = renderer.render(_text_of(content, None))
        if body:
            parts += [f"<h2>{title}</h2>" if title else "", body]
    page = Template(resources.files(__package__).joinpath("page.html").read_text())
    return page.substitute(title=html.escape(printable(_title(view))), body="\n".join(parts))


def _image(svg: str | None, title: str) -> str:
    data = base64.b64encode(svg.encode()).decode() if svg else None
    return f'<img alt="{title}" src="data:image/svg+xml;base64,{data}">' if data else ""


def _text_of(content: str | Rows, most_rows: int | None) -> str:
    if isinstance(content, str):
        return content
    left_out = len(content) - 1 - most_rows if most_rows else 0
    more = f"\n\nThe full report has {left_out} more." if left_out > 0 else ""
    return markdown.table(content[: most_rows and most_rows + 1]) + more


def _title(view: View) -> str:
    return f"rocmtune: {view.subject()}"
