"""This module lays out the lines on top of a session: its state, its gain, and what comes next."""

import textwrap

from rich.cells import cell_len
from textual.geometry import Size

from rocmtune.core.io.display import first_line
from rocmtune.core.session.state import Session
from rocmtune.core.tuning.view import Remark, View
from rocmtune.tui.text import Piece, Tone, badge, bar, ending_of, tone_of

TALL_ROWS = 36
_LABEL_WIDTH, _SHARE_FOR_THE_BAR = 10, 1 / 8
_MOST_LINES_OF_A_REMARK = 3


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
    if screen.height < TALL_ROWS:
        remarks = [_remark_line(each.label, each.text, each) for each in texts.remarks[:1]]
    else:
        remarks = [line for each in texts.remarks for line in _wrapped(each, screen.width)]
    return [title, result, progress, *remarks]


def _wrapped(remark: Remark, width: int) -> list[list[Piece]]:
    room = max(width - _LABEL_WIDTH - 1, _LABEL_WIDTH)
    lines = textwrap.wrap(remark.text, room, max_lines=_MOST_LINES_OF_A_REMARK, placeholder=" …")
    return [_remark_line("" if at else remark.label, line, remark) for at, line in enumerate(lines)]


def _remark_line(label: str, text: str, remark: Remark) -> list[Piece]:
    tone: Tone = "warning" if remark.is_a_warning else "plain"
    return [(f" {label} ".ljust(_LABEL_WIDTH), "faint"), (text, tone)]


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
