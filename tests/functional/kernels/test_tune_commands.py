"""What `shapes`, `tune` and `replay` do with presets, broken machines and idle parameters."""

import gzip
import itertools
import json
from pathlib import Path

from support.commands import rows_of
from support.readers import names

from rocmtune.core.api import load_config


def test_the_shapes_command_prints_a_list_that_it_can_read_again(cli):
    printed = cli("shapes", "demo", "demo").stdout
    assert printed.startswith("family,M,N,K,dtype")
    assert len(rows_of(printed)) == 8
    assert names(printed)[:2] == ["1x960x576 bf16", "1x576x576 bf16"]


def test_replay_reports_each_shape_and_never_a_failure_as_best(cli):
    lines = ["M,N,K,tile,kind,time_ms,time_std_ms,compile_ms,status"]
    for m, tile, kind in itertools.product((1, 2), (16, 32, 64), ("x", "y")):
        outcome = ",,5,compile_failed" if tile == 64 else f"{m + 1 / tile + (kind == 'x')},0,5,ok"
        lines.append(f"{m},8,8,{tile},{kind},{outcome}")
    Path("small.csv.gz").write_bytes(gzip.compress("\n".join(lines).encode()))
    found = json.loads(cli("replay", "small.csv.gz", "--trials", 99, "--seed", 1, "--json").stdout)
    assert [(each["shape"], each["trials"], each["best"]) for each in found] == [
        ([m, 8, 8], 6, {"tile": 32, "kind": "y"}) for m in (1, 2)
    ]


def test_a_preset_sets_the_budget_and_a_flag_overrides_it(cli):
    cli.tune(cli.shapes(), "--preset", "quick", "--trials", 2)
    settings = cli.load().settings
    assert (settings.trials, settings.finalists, settings.sampler) == (2, 3, "model")


def test_the_command_stops_with_the_diagnosis_and_the_same_one_carries_on(cli):
    script = "[ {t} = 8 -a ! -e mended ] && touch broken; [ -e broken ] && exit 7; echo {t}"
    Path("mine.py").write_text(
        "from rocmtune.core.api import TimedCommand\n"
        f"c = TimedCommand(command=['sh', '-c', {script!r}], space={{'t': [9, 8, 7, 6, 5, 4]}})"
    )
    stopped = cli.tune("mine.py", "--sampler", "grid", code=1)
    assert "tuning stopped after 3 failed trials: the baseline" in stopped.stderr
    assert cli.status()["state"] == "stopped"
    Path("broken").rename("mended")
    cli.tune("mine.py", "--sampler", "grid")
    assert [row["state"] for row in cli.export("trials")] == ["complete"] * 6
    assert load_config(cli.session, "c") == {"t": 4}


def test_tuning_warns_of_a_variable_that_the_command_ignores(cli):
    Path("mine.py").write_text(
        "from rocmtune.core.api import TimedCommand\n"
        "c = TimedCommand(command=['sh', '-c', 'echo ${TILE}00'], env={'TILE': '{tile}', "
        "'INDEKS': '{index}'}, space={'tile': [2, 1], 'index': [0, 1, 2]})"
    )
    said = cli.tune("mine.py").stderr
    assert said.count("seems to have no effect") == 1
    assert "warning: `index` seems to have no effect on c" in said
