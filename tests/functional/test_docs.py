"""Runs the commands of the README and of Getting started, and the manual's other examples."""

import json
import os
import re
import shlex
import shutil
import sys
from pathlib import Path

import pytest
from support import installed_aiter
from support.commands import QUICK, ROCMTUNE, end_our_processes, wait_for
from support.consoles import PROGRAM, OnATerminal
from support.estimates import TINY
from support.manual import DOCS, PAGES, blocks_in, commands_in, words_of
from support.paths import INPUTS, ROOT
from support.servers import FAULTY

# These take minutes, and the tests of the self-test and of traces run them.
ONLY_PARSED = ("--selftest", "rocmtune probe")
STAND_INS = {
    r"(vllm serve) \S+ -tp 8": r"\1 ./model",
    r"org/model|path/to/model": "model",
    r"path/to/config\.json": "model/config.json",
    r"path/to/": "",
    r"--tp 8": "--tp 1",
    r"M=16,2048,N=8192": "M=64,N=64",
    r"trace\.json\.gz": "trace.json",
    r"-- python ": f"-- {sys.executable} ",
    r"--session runs/(model|first)": r"\g<0> --stack atom",
}
KERNELS_IN_A_HURRY = [*QUICK, "--trials", 2, "--set", "confirm_rounds=1", "--tokens", 4]
SERVERS_IN_A_HURRY = [
    *("--device", "cpu", "--isl", 8, "--osl", 2, "--concurrency", 1),
    *("--set", "trials=2", "--set", "baseline_repeats=1", "--set", "confirm_pairs=3"),
    *("--set", "confirm_rounds=1", "--set", "profile_s=0.1"),
]


def in_a_hurry(program, words):
    if any(word.startswith("sample_sessions/") or word == "--console" for word in words[:3]):
        return []
    if "run.toml" in words:
        return SERVERS_IN_A_HURRY
    if words[:1] == ["tune"] or (program == "rocmtune-tui" and words):
        return KERNELS_IN_A_HURRY
    return []


@pytest.fixture
def clone():
    """Copies the folders that the manual names, so that no command touches the recordings."""
    for name in ("examples", "sample_sessions"):
        shutil.copytree(ROOT / name, name)


@pytest.fixture
def readers_machine(clone, monkeypatch, tmp_path):
    """Has small stand-ins for the reader's files, and for vLLM and AITER."""
    shutil.copytree(INPUTS, ".", dirs_exist_ok=True)
    Path("run.toml").unlink()
    Path("model").mkdir()
    Path("model/config.json").write_text(json.dumps(TINY))
    installed_aiter.install("stand_in", tmp_path / "site", monkeypatch)
    Path("bin").mkdir()
    Path("bin/vllm").write_text(
        f'#!/bin/sh\nshift\ncase $1 in -*) ;; *) shift ;; esac\nexec {shlex.join(FAULTY)} "$@"\n'
    )
    Path("bin/vllm").chmod(0o755)
    monkeypatch.setenv("PATH", f"{tmp_path / 'bin'}{os.pathsep}{os.environ['PATH']}")


def show_in_the_console(program, words):
    terminal = OnATerminal(*words, program=ROCMTUNE if program == "rocmtune" else PROGRAM)
    try:
        awaited = b"FINISHED" if "--session" in words else b"leave"
        wait_for(lambda: awaited in terminal.shown or terminal.process.poll() is not None)
        assert awaited in terminal.shown, terminal.shown[-2000:]
    finally:
        terminal.close()
    end_our_processes()


@pytest.mark.parametrize(
    "page", [ROOT / "README.md", DOCS / "getting-started.md"], ids=lambda page: page.name
)
def test_the_commands_run_in_order(page, cli, readers_machine):
    commands = [each for each in commands_in(page) if not any(t in each for t in ONLY_PARSED)]
    assert commands
    for command in commands:
        for placeholder, stand_in in STAND_INS.items():
            command = re.sub(placeholder, stand_in, command)
        program, *words = words_of(command)
        words += in_a_hurry(program, words)
        if program == "rocmtune-tui" or "--console" in words:
            show_in_the_console(program, words)
        else:
            cli(*words)


def test_the_output_that_is_shown_for_the_samples_is_what_they_print(cli, clone):
    examples = [block.split("\n", 1) for page in PAGES for block in blocks_in(page, "console")]
    of_samples = [(typed, shown) for typed, shown in examples if "sample_sessions/" in typed]
    assert of_samples
    for typed, shown in of_samples:
        printed = cli(*words_of(typed.removeprefix("$ rocmtune "))).stdout
        # A line of three dots stands for lines that are left out.
        pattern = r"(.*\n)+".join(map(re.escape, re.split(r"(?m)^\.\.\.\n", shown)))
        assert re.fullmatch(pattern, printed), printed


@pytest.mark.parametrize(
    ("typed", "offered"), [("rocmtune rep", "report"), ("rocmtune tune --pre", "--preset")]
)
def test_the_shell_completes(cli, monkeypatch, typed, offered):
    monkeypatch.setenv("_ROCMTUNE_COMPLETE", "bash_complete")
    monkeypatch.setenv("COMP_WORDS", typed)
    monkeypatch.setenv("COMP_CWORD", str(typed.count(" ")))
    assert f"plain,{offered}" in cli().stdout.split()


def test_the_manuals_provider_is_tuned(cli, monkeypatch):
    Path("by_rows.py").write_text(blocks_in(DOCS / "development.md", "python")[0])
    monkeypatch.setenv("PYTHONPATH", str(Path.cwd()), prepend=":")
    monkeypatch.setenv("ROCMTUNE_PLUGIN", "by_rows")
    cli.tune(cli.shapes(), "--set", "finalists=1", "--set", "confirm_rounds=1")
    states = [row["state"] for row in cli.export("trials") if row["provider"] == "by_rows"]
    assert states == ["complete"] * 2
