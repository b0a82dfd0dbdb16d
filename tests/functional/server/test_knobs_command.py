"""`rocmtune knobs`, as a user runs it."""

import json
from pathlib import Path


def test_the_command_lists_a_catalogue_with_a_users_additions(cli):
    Path("mine.toml").write_text('[[knob]]\nname = "MY_QUANTISER"\nvalues = [1]\nwhy = "[b]ours"\n')
    listed = json.loads(
        cli("knobs", "--framework", "sglang", "--knobs", "mine.toml", "--json").stdout
    )
    lossy = {entry["name"]: entry["lossy"] for entry in listed}
    assert lossy["--kv-cache-dtype"] is lossy["MY_QUANTISER"] is True
    assert lossy["--page-size"] is lossy["SGLANG_USE_AITER"] is False
    assert "MY_QUANTISER: 1  LOSSY\n    [b]ours" in cli("knobs", "--knobs", "mine.toml").stdout
    assert "absent.toml" in cli("knobs", "--knobs", "absent.toml", code=2).stderr
