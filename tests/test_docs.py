"""The commands that the docs show: all are parsed, and those that need nothing more are run."""

import re
import shlex
import shutil
from pathlib import Path

import pytest
from consoles import OnATerminal
from support import QUICK, wait_for

from rocmtune.cli.console import console
from rocmtune.cli.main import rocmtune
from rocmtune.tui import keys

ROOT = Path(__file__).parent.parent
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
# These have tests of their own, or need a GPU, a serving stack, a cluster or somebody's account.
ONLY_PARSED = re.compile(
    r"rocmtune (optimize|verify|profile|probe|collect|calibrate|notify|configs|prune)"
    r"|--ray|--selftest|--run-file|--command|HuggingFace|runs/(model|llama|misses|compiled|night|ops|first)"
    r"|rocmtune-tui (path|rms_norm|\S+\.\w)"
)
STAND_INS = {
    r"org/model|meta-llama/\S+?(?=$| )|/models/llama|path/to/config\.json": "config.json",
    r"trace\.json\.gz": "trace.json",
    r"landscape\.csv\.gz": "landscape.csv",
    r"models/": ".",
    r"runs/(before|after)": "runs/demo",
}


def commands_in(page):
    for block in re.findall(r"```sh\n(.*?)```", page.read_text(), re.DOTALL):
        for line in re.split(r"\n| && ", block.replace("\\\n", " ")):
            if line.startswith("rocmtune"):
                yield re.sub(r" +(#|>) .*", "", line)


def words_of(command):
    return shlex.split(re.sub(r" \[(--[^]]*)\]", r" \1", command))


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_the_commands_parse_and_run(page, cli):
    shutil.copytree(ROOT / "tests" / "inputs", ".", dirs_exist_ok=True)
    Path("run.toml").unlink()
    for command in commands_in(page):
        program, *words = words_of(command)
        parser = rocmtune if program == "rocmtune" else console
        if parser is rocmtune and not words[0].startswith("-"):
            parser = rocmtune.commands[words.pop(0)]
        parser.make_parser(parser.context_class(parser, **parser.context_settings)).parse_args(
            words
        )
        if ONLY_PARSED.search(command):
            continue
        for placeholder, stand_in in STAND_INS.items():
            command = re.sub(placeholder, stand_in, command)
        program, *words = words_of(command)
        if program == "rocmtune-tui":
            shown = OnATerminal(*words)
            wait_for(lambda shown=shown: b"leave" in shown.shown, timeout_s=30)
            shown.close()
        else:
            is_tuning = words[0] == "tune" and "--dry-run" not in words
            cli(*words, *[*QUICK, "--trials", 2, "--set", "confirm_rounds=1"] * is_tuning)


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
    source = "".join(path.read_text() for path in ROOT.glob("tests/test_*.py"))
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
