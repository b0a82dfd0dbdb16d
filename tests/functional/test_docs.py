"""The manual's links, names and examples of code."""

import re
from pathlib import Path

import pytest
from support.paths import PAGES, ROOT

from rocmtune.cli.main import rocmtune
from rocmtune.tui import keys


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_every_link_leads_somewhere(page):
    for name, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / name if name else page
        assert target.exists()
        if anchor:
            titles = re.findall(r"^#+ (.*)", target.read_text(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", t.lower()).replace(" ", "-") for t in titles]


def test_every_command_and_key_is_in_the_manual():
    commands, screens = ((ROOT / "docs" / n).read_text() for n in ("commands.md", "console.md"))
    assert not [name for name in rocmtune.list_commands(None) if name not in commands]
    names = {each.id for each in keys.bindings_in(*keys.SCREENS, keys.TABLE, keys.PLOT) if each.id}
    assert not [name for name in names if f"`{name}`" not in screens]


def test_every_failure_mode_names_a_test_that_exists():
    source = "".join(path.read_text() for path in ROOT.glob("tests/**/test_*.py"))
    named = re.findall(r"`(test_\w+)`", (ROOT / "docs" / "reliability.md").read_text())
    assert len(named) >= 22
    assert not [name for name in named if f"def {name}(" not in source]


@pytest.mark.parametrize(
    ("typed", "offered"), [("rocmtune rep", "report"), ("rocmtune tune --pre", "--preset")]
)
def test_the_shell_completes(cli, monkeypatch, typed, offered):
    monkeypatch.setenv("_ROCMTUNE_COMPLETE", "bash_complete")
    monkeypatch.setenv("COMP_WORDS", typed)
    monkeypatch.setenv("COMP_CWORD", str(typed.count(" ")))
    assert f"plain,{offered}" in cli().stdout.split()


def test_the_manuals_provider_is_tuned(cli, monkeypatch):
    page = (ROOT / "docs" / "extending.md").read_text()
    Path("by_rows.py").write_text(re.search(r"```python\n(.*?)```", page, re.DOTALL)[1])
    monkeypatch.setenv("PYTHONPATH", str(Path.cwd()))
    monkeypatch.setenv("ROCMTUNE_PLUGIN", "by_rows")
    cli.tune(cli.shapes(), "--set", "finalists=1", "--set", "confirm_rounds=1")
    states = [row["state"] for row in cli.export("trials") if row["provider"] == "by_rows"]
    assert states == ["complete"] * 2
