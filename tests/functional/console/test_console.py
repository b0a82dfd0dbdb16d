"""The console, by pressing keys against a real engine."""

from dataclasses import replace
from pathlib import Path

import pytest
from support.commands import QUICK, our_processes, rows_of, wait_for
from support.consoles import SETTINGS, OnATerminal, opened, start, until
from support.sessions import add_trial, amd_environment, new_session
from support.traces import Kineto

from rocmtune.core.client.new_session import TuneRequest
from rocmtune.core.engine import steering
from rocmtune.core.engine.launch import launch
from rocmtune.core.session import places
from rocmtune.core.session.records import Device, Reading
from rocmtune.sample_sessions import recorded_sessions
from rocmtune.tui.app import Console

SLOW = [f"ms-{10 + i / 100}" for i in range(10)]


async def test_pause_prune_pin_undo_and_export_while_tuning(cli, faults):
    runs = faults(*SLOW[:5], "gate", *SLOW[5:])
    app = start(cli, "4,32,64", "8,32,64")
    async with opened(app, notifications=True) as pilot:
        await until(pilot, lambda: runs("ran-gate"))
        await pilot.press("p")
        await until(pilot, "PAUSED")
        assert cli.load().state == "paused"
        await until(pilot, "% busy")
        for part in ("Telemetry", "Queue", "Candidates of 4x32x64", "Details", "Events", "q leave"):
            await until(pilot, part)

        await pilot.press("j")
        pruned = app.screen.trial.id
        await pilot.press("x", "j")
        pinned = app.screen.trial.id
        await pilot.press("b", "j", "x", "z", "2", "j", "h")
        await until(pilot, lambda: cli.load().targets[2].paused)
        trials = cli.load().trials.values()
        assert [t.id for t in trials if t.pruned] == [pruned]
        assert [t.id for t in trials if t.pinned] == [pinned]

        await pilot.press("x", "r", *"mood=1", "enter")
        await until(pilot, "no candidate has a parameter 'mood'")
        await pilot.press("ctrl+u", *f"mode={SLOW[-1]}", "enter")
        await until(pilot, "pruned the region")
        cli.open_gate()
        await pilot.press("p")
        await until(pilot, "FINISHED")
        assert SLOW[-1] not in cli.by_mode()

        await pilot.press("e", "enter")
        await until(pilot, "wrote")
        (row,) = rows_of(Path("best.csv").read_text())
        assert (row["trial"], row["pinned"], row["verdict"]) == (str(pinned), "True", "slower")
        await pilot.press("q")
    assert app.return_value == cli.session


@pytest.mark.parametrize(("key", "state"), [("enter", "running"), ("s", "stopped")])
async def test_leaving_asks_whether_to_keep_tuning(cli, faults, key, state):
    faults("hang")
    app = start(cli)
    async with opened(app) as pilot:
        await pilot.press("question_mark")
        await until(pilot, "Prune or restore the selection")
        await pilot.press("escape", "q")
        await until(pilot, "Keep tuning after you leave?")
        await pilot.press("escape", "q", key)
        await until(pilot, lambda: app.return_value)
    assert cli.load().state == state
    steering.stop(cli.session)


async def test_failure_text_is_shown_as_text_and_a_failure_cannot_be_pinned(cli, faults):
    faults("raises")
    app = start(cli)
    async with opened(app, notifications=True) as pilot:
        await until(pilot, "FINISHED")
        await pilot.press("G", "b")
        await until(pilot, "cannot be pinned")
        await pilot.press("enter")
        await until(pilot, "=HYPERLINK(1) [/opt/rocm/lib] [bold]\ufffd[2J")
        await until(pilot, "Traceback")
    assert not cli.by_mode()["raises"].pinned


async def test_the_cursor_stays_on_its_trial_when_the_ranking_changes(cli):
    writer = new_session(cli.session)
    for time_us in (30, 20, 10):
        add_trial(writer, time_us)
    app = Console(cli.load())
    async with opened(app) as pilot:
        await pilot.press("j")
        add_trial(writer, 5)
        writer.close()
        await until(pilot, "5.00 us")
        await pilot.press("x")
        await until(pilot, "pruned")
    assert [trial.id for trial in cli.load().trials.values() if trial.pruned] == [2]


@pytest.mark.parametrize("loss", ["closed terminal", "kill -9"])
def test_losing_the_console_leaves_the_engine_and_the_same_command_attaches(cli, faults, loss):
    runs = faults("hang")

    def open_console():
        console = OnATerminal(cli.shapes(), *QUICK)
        wait_for(lambda: b"Candidates" in console.shown)
        return console

    console = open_console()
    wait_for(lambda: runs("ran-hang"))
    (cli.session,) = places.recent_sessions()
    engine_pid = cli.load().engine_pid
    if loss == "kill -9":
        console.process.kill()
    console.close()

    console = open_console()
    assert (places.recent_sessions(), cli.load().engine_pid) == ([cli.session], engine_pid)
    console.close()
    cli("stop", cli.session)
    wait_for(lambda: not our_processes())


async def test_a_sample_opens_as_a_copy_and_names_its_hardware():
    recorded = {folder: (folder / "session.db").read_bytes() for folder in recorded_sessions()}
    app = Console()
    async with opened(app) as pilot:
        await pilot.press("3", "G", "enter", "r")
        await until(pilot, "FINISHED")
        await until(pilot, "NVIDIA H")
        await pilot.press("j", "b")
        await until(pilot, "pinned")
    assert recorded == {folder: (folder / "session.db").read_bytes() for folder in recorded}


async def test_a_profile_shows_its_queue_and_a_roofline_that_shares_the_selection(cli):
    trace = Kineto().linear(4, 32, 64, {"gemm": 20}).op("aten::silu", [[64, 64]], {"[/silu]": 30})
    trace.op("my::op", [], {"[bold]mystery": 50})
    path = trace.write(cli.folder / "trace.json")
    launch(TuneRequest([str(path)], cli.session, overrides=SETTINGS | {"trials": 2}))
    app = Console(cli.load())
    async with opened(app, notifications=True) as pilot:
        await until(pilot, "20% is tunable")
        await until(pilot, "FINISHED")
        await pilot.press("2", "g", "x")
        await until(pilot, "nothing can tune this row")
        await until(pilot, "[bold]mystery")
        app.clear_notifications()
        await pilot.press("6", "j", "plus")
        await until(pilot, "silu 64x64 bf16 30.00 us, at 0% of the bandwidth roof (vendor's peak)")
        await until(pilot, "roof of MI300X: 1307 TFLOP/s bf16 (vendor's peak), 5.30 TB/s")
        await pilot.press("escape")
        await until(pilot, ">    silu 64x64 bf16")


async def test_a_trace_with_nothing_to_tune_still_opens(cli):
    path = (
        Kineto().op("c10d::allreduce", [], {"ncclDevKernel": 50}).write(cli.folder / "trace.json")
    )
    launch(TuneRequest([str(path)], cli.session, overrides=SETTINGS))
    app = Console(cli.load())
    async with opened(app, size=(200, 50)) as pilot:
        await until(pilot, "FINISHED")
        await pilot.press("b", "r", "escape", "6", "j", "enter")
        await until(pilot, "rocmtune has no other kernel to try for it")


async def test_eight_gpus_fit_a_small_screen(cli):
    environment = replace(amd_environment(), devices=tuple(map(Device, range(8))))
    writer = new_session(cli.session, environment=environment)
    for index in range(8):
        metrics = {"utilisation_percent": 90.0 + index, "power_w": 700.0, "power_cap_w": 750.0}
        trouble = {"disturbance": "foreign load"} if index == 1 else {}
        writer.save(
            Reading(device=index, name=f"GPU {index}", source="test", metrics=metrics, **trouble)
        )
    writer.close()
    app = Console(cli.load())
    async with opened(app) as pilot:
        await until(pilot, "7: 97% 700W N/A°C")
        for part in ("0: 90%", "1! 91%", "Events"):
            await until(pilot, part)
        await pilot.press("1", "f")
        await until(pilot, "97% busy")
        for part in ("700/750 W", "foreign load"):
            await until(pilot, part)
