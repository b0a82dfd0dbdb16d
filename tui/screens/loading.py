"""This module reads a session's store in the background, which takes seconds for 100,000 trials."""

import asyncio
import gc
from pathlib import Path

from textual.app import ComposeResult
from textual.screen import Screen
from textual.widgets import Static

from rocmtune.core.errors import RocmtuneError
from rocmtune.core.io.display import printable
from rocmtune.core.session import database, store
from rocmtune.core.session.state import Session

_READ_IN_AN_INSTANT_BYTES = 4 << 20


def is_slow_to_read(folder: Path) -> bool:
    files = folder.glob(f"{database.FILE_NAME}*")
    return sum(file.stat().st_size for file in files) > _READ_IN_AN_INSTANT_BYTES


class LoadingScreen(Screen[Session | RocmtuneError]):
    """This screen stands in while a session is read, and ends with the session or the error."""

    def __init__(self, folder: Path) -> None:
        super().__init__()
        self._folder = folder

    def compose(self) -> ComposeResult:
        text = printable(f"\nrocmtune is reading {self._folder} ...")
        yield Static(text, id="welcome", markup=False)

    def on_mount(self) -> None:
        self.call_after_refresh(self.run_worker, self._read())

    async def _read(self) -> None:
        gc.disable()  # Every record stays, so a search for garbage would only slow the reading.
        read: Session | RocmtuneError
        try:
            read = await asyncio.to_thread(store.load, self._folder)
            # A full collection would walk every trial again, and hold up a key for 300 ms.
            gc.freeze()
        except RocmtuneError as error:
            read = error
        finally:
            gc.enable()
        if self.is_running:
            self.dismiss(read)
