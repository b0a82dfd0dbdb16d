"""The user's own functions and commands, from a Python file."""

import json
import re
from pathlib import Path

import pytest
from support.commands import our_processes
from support.paths import EXAMPLES

from rocmtune.core.api import load_config
from rocmtune.core.errors import InputError
from rocmtune.core.inputs.python_file import read_definitions

FAULTY = """
import sys, torch
from rocmtune.core.api import TimedCommand, Tunable

def double(config, x):
    out = torch.empty_like(x)
    torch.mul(x[:-1], 2, out=out[:-1])
    if config["fault"] != "skips":
        out[-1] = 2 * x[-1]
    return out[:3] if config["fault"] == "short" else out

doubling = Tunable(
    space={"fault": ["none", "right", "skips", "short", "invalid"]},
    is_valid=lambda config, shape: config["fault"] != "invalid",
    inputs=lambda shape, device: [torch.randn(1000, device=device)],
    reference=lambda x: 2 * x,
    run=double,
)
indexing = Tunable(
    space={"offset": [0, 1]},
    inputs=lambda shape, device: torch.randn(8, 4096, device=device).bfloat16(),
    reference=lambda x: x.argmax(1),
    run=lambda config, x: x.argmax(1) + config["offset"],
)
printing = TimedCommand(
    command=["sh", "-c", "{script}", "{size}"],
    shapes=[{"size": 4}],
    space={"script": ["echo 1 took ${0}e-3 s", "echo 0.002", "echo 1,200.5 s",
                      "echo 1; exit 3", "echo none", "echo 0", "sleep 600; :"]},
    unit="s",
)
"""


def test_the_examples_that_need_no_gpu_are_tuned(cli):
    cli.tune(
        EXAMPLES / "cpu_function.py", EXAMPLES / "timed_command.py", "--set", "confirm_rounds=1"
    )
    rows = cli.export("trials")
    assert [row["state"] for row in rows] == ["complete"] * 12
    slow = next(row for row in rows if row["params"] == '{"method": "cdist", "rows": 16}')
    cli("pin", cli.session, slow["trial"])
    cli("export", cli.session, "-o", "best.csv")
    assert load_config("best.csv", "nearest", points=1024) == {"method": "cdist", "rows": 16}
    assert load_config("best.csv", "nearest", points=1) is None


def test_each_fault_of_a_function_or_a_command_fails_its_own_trial(cli):
    Path("mine.py").write_text(FAULTY)
    cli.tune("mine.py", "--set", "run_timeout_s=8")
    rows = {
        next(iter(json.loads(r["params"]).values()), r["target"]): r for r in cli.export("trials")
    }
    assert {name: row["failure_kind"] for name, row in rows.items()} == {
        **dict.fromkeys(["doubling", "right", "indexing", "printing size=4"], ""),
        **dict.fromkeys(["echo 0.002", "echo 1,200.5 s"], ""),
        **dict.fromkeys(["skips", "short", 1], "wrong"),
        **dict.fromkeys(["echo none", "echo 0"], "error"),
        "echo 1; exit 3": "crash",
        "sleep 600; :": "timeout",
    }
    assert (rows["printing size=4"]["time_us"], rows["echo 0.002"]["verdict"]) == (
        "4000.0",
        "faster",
    )
    assert load_config(cli.session, "printing", size=4) == {"script": "echo 0.002"}
    assert float(rows["echo 1,200.5 s"]["time_us"]) == 1200.5e6
    assert not our_processes()


def test_only_the_last_version_of_a_file_counts(cli):
    for fastest in (5, 2, 5):
        definition = f"c = TimedCommand(command=['echo', '{{t}}'], space={{'t': [9, {fastest}]}})"
        Path("mine.py").write_text(HEAD + definition)
        cli.tune("mine.py")
        assert load_config(cli.session, "c") == {"t": fastest}
    assert len(cli.export("best")) == 1
    with pytest.raises(InputError, match="no result for cc"):
        load_config(cli.session, "cc")


HEAD = "from rocmtune.core.kernels.custom.definitions import TimedCommand\n"


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("x = 1\ny = (", "mine.py, line 2: SyntaxError"),
        ("\n\nimport nothing_of_the_kind", "mine.py, line 3: ModuleNotFoundError"),
        ("x = 1", "defines no Tunable, TimedCommand or"),
        ("import os; os._exit(3)", "exited with status 3"),
        (HEAD + "t = TimedCommand(command='a {b}', space={'b': [1]})", "should be a list of words"),
        (HEAD + "t = TimedCommand(command=['a'], space={'b': [1]})", "has no {b}"),
        (HEAD + "t = TimedCommand(command=['{b}'], space={'b': [None]})", "holds None"),
    ],
)
def test_a_bad_file_is_explained(text, message):
    Path("mine.py").write_text(text)
    with pytest.raises(InputError, match=re.escape(message)):
        read_definitions("mine.py")
