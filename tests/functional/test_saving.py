"""No command destroys a file that the user wrote, or writes one under a misleading name."""

import os
import sys
from pathlib import Path

import pytest
from support.consoles import opened, until
from support.paths import INPUTS
from support.servers import server_session
from support.sessions import add_trial, new_session

from rocmtune.tui.app import Console

TABLE = INPUTS / "bf16_tuned_gemm.csv"
PLAN = ["plan", "--model", INPUTS / "config.json", "--system", "mi300x", "--gpus", 1]


@pytest.fixture
def sessions():
    kernels = new_session(Path("kernels"))
    add_trial(kernels, 12, 12, is_baseline=True)
    server = server_session(Path("server"), {"server": {"command": "vllm serve org/model"}})
    baseline = server.session.trials[1]
    baseline.state = "complete"
    server.save(baseline)
    kernels.close(), server.close()


def contents(pattern="*"):
    return {
        path.name: path.read_text(errors="replace")
        for path in Path().glob(pattern)
        if path.is_file()
    }


@pytest.mark.parametrize(
    "command",
    [
        ["export", "kernels", "-o", "out.csv"],
        ["export", "server", "--format", "script", "-o", "out.sh"],
        ["export", "kernels", "--format", "optuna", "-o", "out.db"],
        ["report", "kernels", "-o", "out.md"],
        ["report", "kernels", "-o", "out.html"],
        ["configs", "merge", TABLE, "-o", "out.csv"],
        ["init", "--from-command", "vllm serve org/model", "-o", "out.toml"],
        [*PLAN, "--script", "out.sh"],
        [*PLAN, "-o", "out.csv"],
        [*PLAN, "--run-file", "out.toml"],
    ],
    ids=lambda command: f"{command[0]}-{command[-1]}",
)
def test_a_users_file_is_kept_and_repeating_the_command_changes_nothing(cli, sessions, command):
    name = command[-1]
    Path(name).write_text("mine")
    assert f"{name}.1.bak" in cli(*command).stderr
    after = contents("out*")
    assert after.keys() == {name, f"{name}.1.bak"}
    assert after[f"{name}.1.bak"] == "mine" != after[name]
    assert ".bak" not in cli(*command).stderr
    assert contents("out*") == after


@pytest.mark.parametrize(
    "command",
    [
        ["export", "server", "--format", "script", "-o", "out.csv"],
        ["export", "server", "--format", "script", "-o", "out.CSV"],
        ["export", "kernels", "--format", "trials", "-o", "out.sh"],
        ["export", "kernels", "--format", "html", "-o", "out.md"],
        ["export", "kernels", "--format", "optuna", "-o", "out.csv"],
        ["export", "kernels", "-o", "out.xlsx"],
        ["configs", "merge", TABLE, "-o", "out.json"],
        ["profile", "-o", "out.csv", "--", sys.executable, "-c", "pass"],
        [*PLAN, "-o", "out.txt", "--script", "out.csv"],
    ],
)
def test_a_name_that_promises_another_format_is_refused(cli, sessions, command):
    assert "end the name in" in cli(*command, code=2).stderr
    assert not contents("out*")


def test_without_a_format_the_name_chooses_it(cli, sessions):
    for name in ("out.sh", "out.html", "out.csv", "out.txt"):
        cli("export", "server", "-o", name)
    found = contents("out*")
    assert found["out.sh"].startswith("#!") and os.access("out.sh", os.X_OK)
    assert "<html" in found["out.html"]
    assert found["out.csv"] == found["out.txt"] == cli("export", "server").stdout


async def test_the_console_writes_a_table_to_a_csv_name_and_keeps_what_was_there(cli, sessions):
    Path("r.csv").write_text("mine")
    cli.session = Path("server")
    async with opened(Console(cli.load())) as pilot:
        await pilot.press("e", *"r.csv", "enter")
        await until(pilot, lambda: contents().get("r.csv", "mine") != "mine")
    assert "trial" in contents()["r.csv"].splitlines()[0].split(",")
    assert contents()["r.csv.1.bak"] == "mine"


@pytest.mark.parametrize("name", ["session.db", "session.db-wal", "engine.lock"])
def test_no_command_writes_over_a_store(cli, sessions, name):
    Path("link").symlink_to(f"kernels/{name}")
    assert "part of a session" in cli("configs", "merge", TABLE, "-o", "link", code=2).stderr
