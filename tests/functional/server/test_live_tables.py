"""`verify` judges a table inside a running stand-in, through the real plug-in."""

import sys
from pathlib import Path

import pytest
from support.paths import TESTS
from support.servers import noted

from rocmtune.core.session import store

SERVER = f"{sys.executable} -S {TESTS / 'support/scheduling_server.py'} --fastest 1"


def verified(cli, speed, fault="none"):
    folder = Path("tuned").absolute()
    folder.mkdir()
    (folder / "table.json").write_text(str(speed))
    (folder / "activate.sh").write_text(f"export VLLM_TUNED_CONFIG_FOLDER={folder}\n")
    Path("run.toml").write_text(
        '[server]\nframework = "vllm"\ncheck_flags = false\n'
        f"command = \"{SERVER} --fault '{fault}'\"\n"
        "[load]\ninput_tokens = 21\noutput_tokens = 4\nconcurrency = [2]\nrequests_per_stream = 1\n"
    )
    cli("verify", "run.toml", "--change", "tuned", "--session", "s", "--device", "cpu")
    session = store.load(Path("s"))
    [change] = session.changes.values()
    return session, change


def test_a_table_that_loses_in_the_running_server_costs_no_timed_launch(cli):
    session, change = verified(cli, speed=0.1)
    assert change.state == "dropped" and "in a running server it gave 0." in change.reason
    assert [check.stage for check in session.checks.values()] == ["audit", "audit"]


@pytest.mark.parametrize("fault", ["none", "captures once", "allergic"])
def test_a_good_table_is_proven_by_plain_launches_whatever_becomes_of_the_switch(cli, fault):
    session, change = verified(cli, speed=10, fault=fault)
    assert change.state == "kept" and change.verdict.outcome == "faster"
    assert [each["has_plug_in"] for each in noted("launches")].count(True) == 1
    said = [event.text for event in session.events]
    assert any("in a running server it gave" in text for text in said) == (fault == "none")
