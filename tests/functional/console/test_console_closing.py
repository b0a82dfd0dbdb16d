"""Work that ends after its screen has closed, or while another screen is about to open."""

import asyncio
import threading
from pathlib import Path

import pytest
from support.consoles import SIZE, screen_text, type_without_waiting, until
from support.sessions import add_trial, new_session
from support.simulated_server import simulate

from rocmtune.core.engine import steering
from rocmtune.core.errors import InputError
from rocmtune.core.reports import export_formats
from rocmtune.core.session import store
from rocmtune.tui.app import Console
from rocmtune.tui.screens import command_output
from rocmtune.tui.screens.server import ServerScreen
from rocmtune.tui.widgets.canvas import Canvas
from rocmtune.tui.widgets.panel import TextPanel


class HeldUp:
    """Stands in for a function, and returns its result only when told to."""

    def __init__(self, monkeypatch, module, name):
        self._function = getattr(module, name)
        self.has_started, self.may_end = threading.Event(), threading.Event()
        monkeypatch.setattr(module, name, self)

    def __call__(self, *arguments, **options):
        self.has_started.set()
        assert self.may_end.wait(60)
        return self._function(*arguments, **options)


@pytest.fixture
def session(cli):
    writer = new_session(cli.session)
    add_trial(writer, 1500, is_baseline=True)
    add_trial(writer, 900, params={"block_m": 16})
    writer.close()
    return cli.load()


async def test_a_command_may_be_answered_after_the_console_has_closed(cli, session, monkeypatch):
    sending = HeldUp(monkeypatch, steering, "send")
    app = Console(session)

    async def answer_once_closed(screen):
        while screen.children:
            await asyncio.sleep(0.01)
        sending.may_end.set()

    async with app.run_test(size=SIZE) as pilot:
        await until(pilot, "baseline (")
        type_without_waiting(app, "x")
        await until(pilot, sending.has_started.is_set)
        answering = asyncio.create_task(answer_once_closed(app.screen))
    await answering
    assert [trial.pruned for trial in cli.load().trials.values()] == [False, True]


async def test_the_console_may_be_quit_while_a_form_is_at_work(session, monkeypatch):
    writing = HeldUp(monkeypatch, export_formats, "write")
    app = Console(session)
    async with app.run_test(size=SIZE) as pilot:
        await until(pilot, "baseline (")
        await pilot.press("e")
        await until(pilot, lambda: app.screen.is_modal and app.focused)
        type_without_waiting(app, "enter")
        await until(pilot, writing.has_started.is_set)
        type_without_waiting(app, *"more", "ctrl+q")
        await until(pilot, lambda: app._exit)
        asyncio.get_running_loop().call_later(0.2, writing.may_end.set)
    assert Path("best.csv").exists()


async def test_a_command_may_print_while_its_screen_closes(monkeypatch):
    async def close_slowly(_panel):
        await asyncio.sleep(0.3)

    monkeypatch.setattr(TextPanel, "on_unmount", close_slowly, raising=False)
    chatter = "import time\nwhile True: print('more', flush=True); time.sleep(0.02)"
    monkeypatch.setattr(command_output, "_PROGRAM", chatter)
    app = Console()
    async with app.run_test(size=SIZE) as pilot:
        await app.push_screen(screen := command_output.OutputScreen([]))
        await until(pilot, "more")
        await pilot.press("q")
        await until(pilot, lambda: not screen.children)
        await until(pilot, "This machine")


async def test_a_failure_waits_for_an_open_form_to_close(session, monkeypatch):
    looks = []

    def refuse(_session):
        looks.append(None)
        raise InputError("the store is gone")

    app = Console(session)
    async with app.run_test(size=SIZE) as pilot:
        await until(pilot, "baseline (")
        await pilot.press("e")
        await until(pilot, lambda: app.screen.is_modal)
        form = app.screen
        monkeypatch.setattr(store, "refresh", refuse)
        await until(pilot, lambda: len(looks) > 1)
        assert app.screen is form
        assert "the store is gone" not in screen_text(app)
        await pilot.press("escape")
        await until(pilot, "the store is gone")


async def test_a_screen_can_be_left_while_its_plot_is_being_set_up(tmp_path, monkeypatch):
    simulate(tmp_path / "session", trials=3).close()
    session = store.load(tmp_path / "session")
    app = Console(session)
    async with app.run_test(size=SIZE) as pilot:
        await until(pilot, lambda: app.screen.query("Canvas Grid"))
        first, make, left = app.screen, Canvas.__init__, []

        def make_and_leave(canvas):
            make(canvas)
            left.append(app.screen.remove())

        monkeypatch.setattr(Canvas, "__init__", make_and_leave)
        app.push_screen(ServerScreen(session))
        await until(pilot, lambda: left)
        await app.pop_screen()
        await pilot.pause()
        assert app.screen is first and app.is_running
