"""This module reads a session's store in the background, which takes seconds for 100,000 trials."""

import asyncio
import gc
from collections.abc import Callable
from pathlib import Path
from typing import TypeVar

from textual.app import ComposeResult
from textual.screen import Screen
from textual.widgets import Static

from rocmtune.core.errors import RocmtuneError
from rocmtune.core.io.display import printable
from rocmtune.core.session import database

_READ_IN_AN_INSTANT_BYTES = 4 << 20

_Read = TypeVar("_Read")


def is_slow_to_read(folder: Path) -> bool:
    files = folder.glob(f"{database.FILE_NAME}*")
    return sum(file.stat().st_size for file in files) > _READ_IN_AN_INSTANT_BYTES


class LoadingScreen(Screen[_Read | RocmtuneError]):
    """This screen stands in while a session is read, and ends with what was read or the error."""

    def __init__(self, folder: Path, read: Callable[[Path], _Read]) -> None:
        super().__init__()
        self._folder, self._reader = folder, read

    def compose(self) -> ComposeResult:
        text = printable(f"\nrocmtune is reading {self._folder} ...")
        yield Static(text, id="welcome", markup=False)

    def on_mount(self) -> None:
        self.call_after_refresh(self.run_worker, self._read())

    async def _read(self) -> None:
        gc.disable()  # Every record stays, so a search for garbage would only slow the reading.
        read: _Read | RocmtuneError
        try:
            read = await asyncio.to_thread(self._reader, self._folder)
            # A full collection would walk every trial again, and hold up a key for 300 ms.
            gc.freeze()
        except RocmtuneError as error:
            read = error
        finally:
            gc.enable()
        if self.is_running:
            self.dismiss(read)
