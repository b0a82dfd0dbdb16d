"""Helpers that start the console, in this process or on a terminal of its own."""

import asyncio
import contextlib
import os
import subprocess
import sys
import threading
import time

from textual import events

from rocmtune.core.client.new_session import TuneRequest
from rocmtune.core.engine.launch import launch
from rocmtune.tui.app import Console

PROGRAM = [sys.executable, "-c", "from rocmtune.cli.console import main; main()"]
SIZE = (80, 24)
SETTINGS = {"device": "cpu", "cache": "warm", "sampler": "grid", "warmup_ms": 0}


@contextlib.asynccontextmanager
async def opened(app, **options):
    """Textual's pilot does not wait for an action that awaits a command; this one does."""
    async with app.run_test(**{"size": SIZE} | options) as pilot:
        press = pilot.press

        async def catch_up():
            is_done = asyncio.Event()
            app.call_later(is_done.set)
            await until(
                pilot, lambda: (is_done.is_set() and not app.is_handling_a_key) or app._exit
            )

        async def press_and_catch_up(*keys):
            await press(*keys)
            await catch_up()

        pilot.press = press_and_catch_up
        yield pilot
        await catch_up()


def type_without_waiting(app, *keys):
    for key in keys:
        app.post_message(events.Key(key, key if len(key) == 1 else None))


def screen_text(app):
    return "\n".join(strip.text for strip in app.screen._compositor.render_strips())


async def until(pilot, condition):
    deadline = time.monotonic() + 90
    while not (condition in screen_text(pilot.app) if isinstance(condition, str) else condition()):
        assert time.monotonic() < deadline, screen_text(pilot.app)
        await asyncio.sleep(0.05)


def start(cli, *shapes):
    launch(TuneRequest([str(cli.shapes(*shapes))], cli.session, overrides=SETTINGS))
    return Console(cli.load())


class OnATerminal:
    """It is not the console's controlling terminal, so closing it sends no SIGHUP."""

    def __init__(self, *arguments, program=PROGRAM, **variables):
        self.terminal, theirs = os.openpty()
        self.shown, self._is_open = b"", True
        self.process = subprocess.Popen(
            [*program, *map(str, arguments)],
            start_new_session=True,
            env=os.environ | variables,
            **dict.fromkeys(("stdin", "stdout", "stderr"), theirs),
        )
        os.close(theirs)
        os.set_blocking(self.terminal, False)
        self._reader = threading.Thread(target=self._read, daemon=True)
        self._reader.start()

    def _read(self):
        while self._is_open:
            time.sleep(0.02)
            with contextlib.suppress(OSError):
                self.shown += os.read(self.terminal, 1 << 16)

    def close(self):
        self._is_open = False
        self._reader.join()
        os.close(self.terminal)
        self.process.wait()
