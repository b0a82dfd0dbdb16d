"""Reads every page of the manual: its links resolve, its commands parse, and it omits no name."""

import re

import click
import pytest
from support.manual import DOCS, PAGES, anchors_of, commands_in, words_of
from support.paths import ROOT

from rocmtune.cli.console import console
from rocmtune.cli.main import rocmtune
from rocmtune.core.session.settings import Settings
from rocmtune.tui import keys

every_page = pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)


def commands_under(command, name="rocmtune"):
    yield name, command
    for child in getattr(command, "commands", {}).values():
        yield from commands_under(child, f"{name} {child.name}")


@every_page
def test_every_link_leads_somewhere(page):
    for name, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / name if name else page
        assert target.exists(), name
        assert not anchor or anchors_of(target).count(anchor) == 1, f"{name}#{anchor}"


@every_page
def test_every_path_of_the_repository_exists(page):
    folders = "benchmarks|cli|core|docs|examples|sample_sessions|scripts|src|tests|themes|tui"
    paths = re.findall(rf"(?<![\w/.])((?:{folders})/[\w./-]*[\w/])", page.read_text())
    assert not [path for path in paths if not (ROOT / path).exists()]


@every_page
def test_every_command_parses(page):
    for command in commands_in(page):
        program, *words = words_of(command)
        parser = rocmtune if program == "rocmtune" else console
        while isinstance(parser, click.Group) and not words[0].startswith("-"):
            parser = parser.commands[words.pop(0)]
        context = parser.context_class(parser, **parser.context_settings)
        parser.make_parser(context).parse_args(words)


def test_the_readme_lists_every_page():
    linked = set(re.findall(r"^\| \[.*?\]\(docs/(.*?)\)", (ROOT / "README.md").read_text(), re.M))
    assert linked == {page.name for page in DOCS.glob("*.md")}


def test_the_source_cites_only_pages_that_exist():
    files = [path for name in ("cli", "core", "tui") for path in (ROOT / name).rglob("*.py")]
    cited = {name for path in files for name in re.findall(r"docs/([\w-]+\.md)", path.read_text())}
    assert cited <= {page.name for page in DOCS.glob("*.md")}


def test_every_command_and_flag_is_in_the_manual():
    reference = (DOCS / "reference.md").read_text()
    listed = "|".join(re.findall(r"`rocmtune ([a-z\\|]+)", reference)).replace("\\", "")
    assert set(rocmtune.commands) <= set(listed.split("|"))

    mentioned = set(re.findall(r"--?[a-z-]+", "".join(page.read_text() for page in PAGES)))
    assert not [
        f"{name} {option.opts[-1]}"
        for name, command in [*commands_under(rocmtune), ("rocmtune-tui", console)]
        for option in command.params
        if isinstance(option, click.Option)
        and mentioned.isdisjoint(option.opts + option.secondary_opts)
    ]


@pytest.mark.parametrize("name", rocmtune.commands["configs"].commands)
def test_a_table_commands_row_has_all_of_its_flags(name):
    (row,) = re.findall(rf"^\| `{name} .*?`", (DOCS / "reference.md").read_text(), re.M)
    options = rocmtune.commands["configs"].commands[name].params
    flags = {option.opts[0] for option in options if isinstance(option, click.Option)}
    # The paragraph under the table gives --family once, for all of them.
    assert set(re.findall(r"(?<= |\[)--?[a-z-]+", row)) == flags - {"--family"}


def test_every_setting_is_listed_with_its_default():
    section = (DOCS / "reference.md").read_text().split("## Settings")[1].split("\n## ")[0]
    assert dict(re.findall(r"^\| `(\w+)` \| (\S+) \|", section, re.M)) == {
        name: "none" if field.default is None else str(field.default)
        for name, field in Settings.model_fields.items()
    }


def test_every_key_is_in_the_manual():
    page = (DOCS / "console.md").read_text()
    names = {each.id for each in keys.bindings_in(*keys.SCREENS, keys.TABLE, keys.PLOT) if each.id}
    assert not [name for name in names if f"`{name}`" not in page]


def test_every_failure_mode_names_a_test_that_exists():
    source = "".join(path.read_text() for path in ROOT.glob("tests/**/test_*.py"))
    named = re.findall(r"`(test_\w+)`", (DOCS / "development.md").read_text())
    assert len(named) >= 22
    assert not [name for name in named if f"def {name}(" not in source]
