"""`--help` lists every command once, in a whole sentence that fits 80 columns."""

import click
import pytest
from click.testing import CliRunner

from rocmtune.cli.main import rocmtune

GROUPS = [name for name, each in rocmtune.commands.items() if isinstance(each, click.Group)]


@pytest.mark.parametrize("words", [[], *([name] for name in GROUPS)], ids=str)
def test_each_command_has_one_whole_line(words):
    group = rocmtune.commands[words[0]] if words else rocmtune
    # Click leaves the last two columns of a terminal free.
    text = CliRunner().invoke(rocmtune, [*words, "--help"], terminal_width=78).output
    sections = text.partition("Show this message and exit.\n\n")[2].split("\n\n")
    rows = [line.split(maxsplit=1) for each in sections for line in each.splitlines()[1:]]
    assert sorted(name for name, _ in rows) == sorted(group.commands)
    assert all(summary.endswith(".") and "..." not in summary for _, summary in rows)
    assert words or len(sections) > 3
