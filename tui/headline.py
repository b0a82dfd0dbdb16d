"""This module lays out the lines on top of a session: its state, its gain, and what comes next."""

from rich.cells import cell_len
from textual.geometry import Size

from rocmtune.core.io.display import first_line
from rocmtune.core.session.state import Session
from rocmtune.core.tuning.view import Remark, View
from rocmtune.tui.text import Piece, badge, bar, ending_of, tone_of

TALL_ROWS = 36
_LABEL_WIDTH, _SHARE_FOR_THE_BAR = 10, 1 / 8


def headline_lines(view: View, badges: list[Piece], screen: Size) -> list[list[Piece]]:
    """Returns the lines. A short screen has room for only the first remark."""
    session, texts = view.session, view.headline()
    if texts.gain:
        badges = [*badges, (" ", "plain"), badge(texts.gain, "success")]
    room = screen.width - sum(cell_len(text) for text, _ in badges) - cell_len(texts.hardware) - 4
    room = max(room, 1)
    title: list[Piece] = [*badges, (f" {ending_of(texts.subject, room):<{room}}  ", "strong")]
    title.append((texts.hardware, "plain"))

    result: list[Piece] = [(" ", "plain"), *_notice(session)]
    result.append((texts.outcome, tone_of(texts.verdict)))

    done = 1.0 if session.state == "finished" else view.progress()
    picture = "" if done is None else f" {bar(done, int(screen.width * _SHARE_FOR_THE_BAR))}"
    progress: list[Piece] = [(picture, tone_of(session.state)), (f" {texts.progress}", "plain")]
    return [
        title,
        result,
        progress,
        *map(_remark_line, texts.remarks[: 1 if screen.height < TALL_ROWS else None]),
    ]


def _remark_line(remark: Remark) -> list[Piece]:
    label = f" {remark.label} ".ljust(_LABEL_WIDTH)
    return [(label, "faint"), (remark.text, "warning" if remark.is_a_warning else "plain")]


def _notice(session: Session) -> list[Piece]:
    run = session.run
    if problem := run.failure or run.refusal:
        return [(f"{first_line(problem)}  ", "error")]
    if session.played_at:
        return []
    if session.state == "paused":
        return [("p resumes.  ", "warning")]
    if session.state == "stopped":
        if run.ending == "held":
            return [(f"h resumes {session.paused_work()}.  ", "warning")]
        hint = "p carries on." if run.ending else "The engine is gone; p restarts it."
        return [(f"{hint}  ", "warning")]
    return []
