"""Themes, keys and poor terminals."""

import re
from pathlib import Path

import pytest
from support.commands import wait_for
from support.consoles import OnATerminal, opened, until
from support.sessions import add_trial, new_session

from rocmtune.core.errors import InputError
from rocmtune.sample_sessions import recorded_sessions
from rocmtune.tui import preferences
from rocmtune.tui.app import Console


def loaded(text):
    Path("mine.toml").write_text(text)
    return preferences.load("mine.toml")


async def test_a_file_moves_keys_and_sets_colours(cli):
    wanted = loaded(
        'theme = "light"\n[colours]\nsuccess = "#0000ff"\n[keys]\nprune = ["d", "f5"]\ndown = "J"'
    )
    writer = new_session(cli.session)
    add_trial(writer, 10), add_trial(writer, 20)
    writer.close()
    app = Console(cli.load(), preferences=wanted)
    async with opened(app) as pilot:
        await until(pilot, "d prune")
        await pilot.press("x", "J", "d", "?")
        await until(pilot, "d, f5")
    assert [trial.pruned for trial in cli.load().trials.values()] == [False, True]
    assert (app.current_theme.success, app.current_theme.dark) == ("#0000FF", False)


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ('theme = "ligth"', "light"),
        ('[keys]\nprune = "b"', "b is the key of both prune and pin"),
        ('[keys]\nprnue = "d"', "prune"),
        ('[keys]\nprune = "banana"', "is not a key"),
        ('[colours]\nerror = "loud"', "is not a colour"),
        ("refresh = 0", "refresh"),
        ("format = 2", "reads format 1"),
    ],
)
def test_a_mistake_in_the_file_is_named(text, cause):
    with pytest.raises(InputError, match=f"mine.toml.*{cause}"):
        loaded(text)


@pytest.mark.parametrize(
    ("options", "variables", "forbidden"),
    [
        (["--ascii"], {}, rb"[\x80-\xff]"),
        ([], {"NO_COLOR": "1"}, rb"[\[;](3[0-8]|4[0-8]|9[0-7])[;m]"),
        ([], {"TERM": "linux", "COLORTERM": ""}, rb"[\[;][34]8;[25];"),
    ],
)
def test_a_poor_terminal_gets_nothing_that_it_cannot_show(options, variables, forbidden):
    usual = {"TERM": "xterm-256color", "COLORTERM": "truecolor", "COLUMNS": "200", "LINES": "60"}
    console = OnATerminal(recorded_sessions()[-1], *options, **usual | variables)
    wait_for(lambda: b"not tunable  +/-" in console.shown and b"leave" in console.shown)
    console.close()
    styles = b"".join(re.findall(rb"\x1b\[[\d;]*m|[\x80-\xff]", console.shown))
    assert not re.findall(forbidden, styles)[:5]
