"""A server's session in the console, by pressing keys."""

import re
from pathlib import Path

from support.commands import rows_of
from support.consoles import opened, screen_text, until
from support.servers import faulty_run
from support.sessions import add_trial, new_session
from support.simulated_server import simulate

from rocmtune.core.client.new_session import TuneRequest
from rocmtune.core.engine.launch import launch
from rocmtune.core.session import store
from rocmtune.tui.app import Console


async def test_points_are_picked_compared_edited_and_exported(tmp_path):
    folder = tmp_path / "session"
    simulate(folder, tables={"limits": {"tpot_mean_ms": 20}}, trials=6).close()
    app = Console(store.load(folder))
    async with opened(app, notifications=True) as pilot:
        # The screen is too narrow for the whole of this title.
        pareto = app.screen.panels["pareto"]
        await until(pilot, lambda: "Pareto: tok/s/GPU against tok/s/user" in pareto.border_title)
        winner = app.screen.trial.id
        await until(pilot, lambda: re.search(rf"trial {winner} is \S+x faster", screen_text(app)))
        await until(pilot, f"Trial {winner} against the baseline")
        await until(pilot, f"trial {winner}, 64 streams:")
        await pilot.press("3", "right")
        await until(pilot, lambda: f"trial {winner}, 64 streams:" not in screen_text(app))
        await pilot.press("left")
        await until(pilot, f"trial {winner}, 64 streams:")
        await pilot.press("a")
        await until(pilot, lambda: "tok/s/GPU against TPOT mean ms" in pareto.border_title)

        await pilot.press("2", "g", "c", "j")
        other = app.screen.trial.id
        await until(pilot, f"Trial {other} against trial {winner}")
        await pilot.press("b", "e", "enter")
        await until(pilot, Path("serve.sh").exists)
        assert f"trial {other} of" in Path("serve.sh").read_text()
        await until(pilot, lambda: any("not proven" in n.message for n in app._notifications))

        await pilot.press("m", "shift+tab", *"tp=3", "enter")
        await until(pilot, "do not divide by tp=3")
        await pilot.press("ctrl+u", *"X_Y=[b]", "enter")
        await until(pilot, "queued trial")
    *_, edited = store.load(folder).trials.values()
    assert edited.params == store.load(folder).trials[other].params | {"X_Y": "[b]"}


async def test_the_log_is_live_and_a_prune_ends_the_server(cli):
    path = faulty_run(space='"--fault" = ["gate"]')
    launch(TuneRequest([str(path)], cli.session, overrides={"device": "cpu"}))
    app = Console(cli.load())
    async with opened(app, size=(170, 45)) as pilot:
        await until(pilot, Path("at-gate").exists)
        await until(pilot, "Server log: trial 2, launch 2, live")
        await until(pilot, "starting [/opt/rocm]")
        await pilot.press("j", "x")
        await until(pilot, "FINISHED")
    assert cli.load().launches[2].state == "cancelled"


async def test_a_kernel_session_has_the_same_scatter_for_time_against_error(cli):
    writer = new_session(cli.session)
    for time_us, error in [(30, 0.001), (10, 0.004), (20, 0.002), (25, 0.003)]:
        add_trial(writer, time_us, error=error, is_baseline=time_us == 30)
    writer.close()
    app = Console(cli.load())
    async with opened(app) as pilot:
        await pilot.press("7")
        await until(pilot, "Pareto: time in us against largest error")
        await pilot.press("left")
        await until(pilot, "trial 4: time in us 25,")
        await pilot.press("x", "a")
        await until(pilot, "against workspace bytes")
    assert cli.load().trials[4].pruned
    front = rows_of(cli("export", cli.session, "--format", "front").stdout)
    assert [row["trial"] for row in front] == ["2", "3", "1"]
