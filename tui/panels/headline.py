"""The lines on top: what is running, how far it is, and what has been gained."""

from textual.widgets import Static

from rocmtune.core.formats.display import duration_text, first_line
from rocmtune.core.session.state import Session
from rocmtune.core.session.summary import Summary, hardware_text
from rocmtune.tui.text import Piece, styled, tone_of


class Headline(Static):
    DEFAULT_CSS = "Headline { text-wrap: nowrap; text-overflow: ellipsis; }"

    def show(self, session: Session, summary: Summary, projection: str | None) -> None:
        run = session.run
        self.styles.height = 3 if projection else 2
        clock = duration_text(run.elapsed_s)
        if session.settings.time_s:
            clock += f" of {duration_text(session.settings.time_s)}"
        progress = summary.progress_text()
        cache = ", warm cache" if session.settings.cache == "warm" else ""
        self.update(
            styled(
                self.app.current_theme,
                (f" {session.state.upper()} ", tone_of(session.state)),
                (f" {progress}, {clock}  ", "plain"),
                (f"{hardware_text(run.environment)}{cache}", "strong"),
                (f"  {', '.join(run.inputs)}\n ", "faint"),
                *_notice(session),
                (summary.verdict_text(), "plain"),
                (f"\n {projection}" if projection else "", "plain"),
            ),
            layout=False,
        )


def _notice(session: Session) -> list[Piece]:
    run = session.run
    if problem := run.failure or run.refusal:
        return [(f"{first_line(problem)}  ", "error")]
    if session.state == "paused":
        return [("p resumes.  ", "warning")]
    if session.state == "stopped":
        hints = {
            None: "The engine is gone; p restarts it.",
            "held": f"h resumes {session.paused_work()}.",
        }
        return [(f"{hints.get(run.ending, 'p carries on.')}  ", "warning")]
    return []
