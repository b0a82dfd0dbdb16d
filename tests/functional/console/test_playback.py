"""The console plays sessions back: the samples, and a run of `optimize` that was watched live."""

import copy
import shutil
import subprocess
import sys
import time
from pathlib import Path

import pytest
from support.commands import ROCMTUNE, wait_for
from support.consoles import PROGRAM, OnATerminal, opened, screen_text, until
from support.servers import faulty_run

from rocmtune.core.playback.recording import Recording
from rocmtune.core.session import store
from rocmtune.sample_sessions import recorded_sessions
from rocmtune.tui.app import Console
from rocmtune.tui.preferences import Preferences
from rocmtune.tui.screens.base import Play

SAMPLES = {folder.name: folder for folder in recorded_sessions()}
KERNELS, SERVER = SAMPLES["transformer-nvidia-h200"], SAMPLES["smollm2-135m-llama-cpp-cpu"]
ONLY_KEYS_MOVE_IT = Preferences(refresh_s=3600)


def playing(folder):
    return Console(Play(folder), preferences=ONLY_KEYS_MOVE_IT)


async def step_until(pilot, condition):
    """Goes through the recording without a key for each step, and then presses the last one."""
    screen = pilot.app.screen
    while not condition(screen.session):
        assert not screen.player.has_ended
        screen.player.step(screen.recording, 1)
        screen.recording.go_to(screen.player.time_of_day)
    await pilot.press("comma", "full_stop")


async def test_a_servers_recording_steps_both_ways_and_keeps_its_future_back():
    async with opened(app := playing(SERVER), size=(160, 50)) as pilot:
        await until(pilot, "playing at 20x")
        assert "RECORDING of 20" in screen_text(app) and "0s of 13m42s" in screen_text(app)
        await pilot.press("p", "right_square_bracket")
        await until(pilot, "paused at 50x")
        await pilot.press("left_square_bracket", "left_square_bracket")
        await until(pilot, "paused at 10x")

        await step_until(pilot, lambda session: session.launches)
        await until(pilot, "shows a launch's log once")
        assert "3.62" not in screen_text(app)
        await step_until(pilot, lambda session: session.launches[1].state == "complete")
        await until(pilot, "3.62")
        await pilot.press("comma", "comma")
        await until(pilot, lambda: "3.62" not in screen_text(app))

        await step_until(pilot, lambda session: session.state == "finished")
        await until(pilot, "13m42s of 13m42s")
        # What is selected and compared is gone once the recording starts again.
        await pilot.press("c", "down", "space", "3", "right", "p")
        await until(pilot, " 0s of 13m42s")
        assert "3.62" not in screen_text(app)


@pytest.mark.parametrize("folder", SAMPLES.values(), ids=SAMPLES)
async def test_a_recording_that_starts_again_shows_nothing_of_its_end(folder):
    async with opened(app := playing(folder), size=(200, 50)) as pilot:
        await until(pilot, "RECORDING")
        await pilot.press("P")
        await pilot.pause()
        at_first = screen_text(app)
        app.screen.player.time_of_day = app.screen.player.timeline.end
        await pilot.press("full_stop")
        await until(pilot, " ended ")
        await pilot.press("P")
        await pilot.pause()
        assert screen_text(app) == at_first


async def test_a_key_plays_a_session_and_no_key_changes_it(tmp_path):
    folder = shutil.copytree(KERNELS, tmp_path / "copy")
    app = Console(store.load(folder), preferences=ONLY_KEYS_MOVE_IT)
    async with opened(app, notifications=True) as pilot:
        await pilot.press("P")
        await until(pilot, "RECORDING")
        await step_until(pilot, lambda session: session.trials)
        [trial] = [each for each in app.screen.session.trials.values() if each.id == 1]
        await pilot.press("enter")
        assert len(store.measurements_in(app.screen.session, trial.id)) == 1
        assert sum(each.trial_id == trial.id for each in store.measurements_of(folder)) > 1
        assert "RECORDING of" in screen_text(app)
        await pilot.press("escape")
        for key in "hxbRrzute":
            app.clear_notifications()
            await until(pilot, lambda: "This is a recording" not in screen_text(app))
            await pilot.press(key)
            await until(pilot, "This is a recording")
        app.clear_notifications()
        await pilot.press("question_mark")
        await until(pilot, "Play faster")
        assert "Prune" not in screen_text(app)
        await pilot.press("escape", "q")
        await until(pilot, lambda: "RECORDING" not in screen_text(app))
        assert app.screen.session.state == "finished"
    assert [path.name for path in folder.iterdir()] == ["session.db"]
    assert (folder / "session.db").read_bytes() == (KERNELS / "session.db").read_bytes()


def results_in(session):
    return {
        *(("phase", p.name, p.state, p.note) for p in session.phases.values() if not p.is_open),
        *(("change", c.id) for c in session.changes.values()),
        *(("kept", c.id) for c in session.changes.values() if c.state == "kept"),
        *(("judged", c.id) for c in session.changes.values() if c.verdict),
        *(("launch", e.id) for e in session.launches.values() if e.state == "complete"),
        *(("trial", t.id, stage) for t in session.trials.values() for stage in t.results),
        *(("check", each) for each in session.checks),
    }


async def test_a_recording_of_optimize_never_knows_more_than_a_live_console_did(cli):
    faulty_run("--token-ms", "40", space='"--token-ms" = [2]')
    options = ["--session", cli.session, "--device", "cpu", "--set", "profile_s=0.05"]
    quiet = dict.fromkeys(("stdout", "stderr"), subprocess.DEVNULL)
    with subprocess.Popen([*ROCMTUNE, "optimize", "run.toml", *options], **quiet) as process:
        wait_for((cli.session / "session.db").exists)
        live, seen = cli.load(), {}
        while process.poll() is None:
            store.refresh(live)
            seen[live.revision] = results_in(live)
            time.sleep(0.02)
    end = cli.load()
    seen[end.revision] = results_in(end)
    assert ("kept", 1) in seen[end.revision]

    recording, running = Recording(cli.session), []
    at, session = recording.timeline.start, recording.session
    while at < recording.timeline.end:
        recording.go_to(at)
        assert results_in(session) <= seen[min(each for each in seen if each >= session.revision)]
        running += [copy.copy(each) for each in session.phases.values() if each.state == "running"]
        at = recording.step_from(at, 1)
    names = list(dict.fromkeys(each.name for each in running))
    assert names[:2] == ["baseline", "settings"] and "verify" in names
    assert 0 < max(e.spent_s for e in running if e.name == "verify") <= end.phases["verify"].spent_s

    # The kernels phase keeps a session of its own, which here was recorded long before.
    shutil.copytree(KERNELS, cli.session / "kernels")
    async with opened(app := playing(cli.session), size=(120, 40)) as pilot:
        await until(pilot, "RECORDING")
        await step_until(pilot, lambda session: session.current_phase.name == "settings")
        assert "proven faster:" not in screen_text(app)
        outer = app.screen
        await pilot.press("enter")
        await until(pilot, lambda: app.screen is not outer and "RECORDING of" in screen_text(app))
        await step_until(pilot, lambda session: session.state == "finished")
        await pilot.press("q")
        await until(pilot, f"{end.phases['verify'].verdict.speedup:.2f}"[:-1])
        await pilot.press("g", "down", "down", "down", "enter")
        await until(pilot, "NVIDIA H200")
        assert "RECORDING of" in screen_text(app)


def test_the_command_plays_a_sample():
    terminal = OnATerminal(KERNELS, "--play", COLUMNS="80", LINES="24")
    wait_for(lambda: b"playing at 1x" in terminal.shown)
    assert b"RECORDING" in terminal.shown
    terminal.close()


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ([], "needs one session's folder"),
        (["nowhere"], "nowhere is not a session"),
        ([KERNELS, "--trials", "3"], "takes no tuning options"),
    ],
)
def test_what_cannot_be_played_is_refused_and_starts_nothing(arguments, cause):
    result = subprocess.run([*PROGRAM, "--play", *arguments], capture_output=True, text=True)
    assert result.returncode == 2 and cause in result.stderr
    assert not Path("home").exists()


def test_the_console_starts_without_the_playback():
    check = "import sys, rocmtune.cli.console; sys.exit(any('playback' in m for m in sys.modules))"
    assert subprocess.run([sys.executable, "-c", check]).returncode == 0
