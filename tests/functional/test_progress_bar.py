"""Long commands draw a bar on a terminal, and leave there only what a pipe gets."""

import re
from pathlib import Path

from support.caching_server import CachingServer
from support.commands import QUICK, ROCMTUNE, wait_for
from support.consoles import OnATerminal
from support.traces import Kineto


def on_a_terminal(*arguments, last, **variables):
    usual = {"TERM": "xterm-256color", "COLUMNS": "80"}
    terminal = OnATerminal(*arguments, program=ROCMTUNE, **usual | variables)
    assert terminal.process.wait() == 0
    wait_for(lambda: last.encode() in terminal.shown)
    terminal.close()
    return terminal.shown.decode()


def what_stays(shown):
    """Returns the lines that a terminal holds after it has moved up and erased as it was told."""
    lines = [""]
    for piece in re.split(r"(\x1b\[[0-9;?]*[A-Za-z]|\n)", shown.replace("\r", "")):
        if piece == "\n":
            lines.append("")
        elif piece == "\x1b[1A":
            lines.pop()
        elif piece == "\x1b[2K":
            lines[-1] = ""
        elif not piece.startswith("\x1b"):
            lines[-1] += piece
    return "\n".join(lines)


def ranks():
    for rank in range(2):
        Kineto().linear(64, 512, 512, {"gemm": 9.0}).write(Path(f"[red]rank{rank}.json.gz"))
    return sorted(Path().glob("*.json.gz"))


def test_reading_a_trace_has_a_bar_that_leaves_nothing_behind(cli):
    piped = cli("queue", ranks()[0])
    shown = on_a_terminal("queue", ranks()[0], last=piped.stdout[-5:-1] + "\r\n")
    assert "Reading [red]rank0.json.gz" in shown and "0%" in shown
    assert what_stays(shown) == piped.stdout and not piped.stderr
    assert shown.rindex("\x1b[?25h") > shown.rindex("\x1b[?25l")


def test_a_terminal_that_cannot_redraw_gets_no_bar():
    assert "\x1b" not in on_a_terminal("queue", *ranks(), last="priority", TERM="dumb")


def test_a_session_has_a_bar_with_its_time_left_under_its_events(cli, faults):
    faults("ms-1", "gate")
    arguments = "tune", cli.shapes(), "--session", cli.session, *QUICK, "--time", "1h"
    terminal = OnATerminal(*arguments, program=ROCMTUNE, TERM="xterm-256color", COLUMNS="80")
    wait_for(lambda: re.search(rb"\d%  \d+s, (about|at most) \w+ left", terminal.shown))
    assert b"0/1 targets" in terminal.shown
    cli("pause", cli.session)
    wait_for(lambda: b"Paused" in terminal.shown)
    cli("resume", cli.session)
    cli.open_gate()
    wait_for(lambda: b"export the winners" in terminal.shown)
    terminal.close()
    stays = what_stays(terminal.shown.decode())
    assert "━" not in stays and " left" not in stays
    assert all(f"{event.text}\n" in stays for event in cli.load().events)


def test_a_bench_counts_its_requests():
    with CachingServer() as server:
        load = "--concurrency", "2", "--requests", "4"
        shown = on_a_terminal("bench", "--url", server.url, *load, last="on average")
    assert re.search(r"At 2 streams: \d of 4 requests", shown)
    assert "sending 4 requests at 2 streams\n" in what_stays(shown)
    assert "of 4 requests" not in what_stays(shown)
