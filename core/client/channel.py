"""The engine's Unix socket, which only its owner can use. A connection carries one command."""

import contextlib
import socket
from collections.abc import Callable
from pathlib import Path

from pydantic import ValidationError

from rocmtune.core.client.commands import COMMANDS, REPLIES, Command, CommandReply
from rocmtune.core.errors import RocmtuneError
from rocmtune.core.session import places

# A client sends its whole command at once, so one that does not must not hold up the tuning.
_READ_TIMEOUT_S = 2
_REPLY_TIMEOUT_S = 60


class Listener:
    """A listener is the engine's end of the socket.

    Only the holder of the session's lock makes one, so a socket that is already there is stale.
    """

    def __init__(self, folder: Path) -> None:
        self._path = places.socket_path(folder)
        self._path.unlink(missing_ok=True)
        self._socket = socket.socket(socket.AF_UNIX)
        self._socket.bind(str(self._path))
        self._path.chmod(0o600)
        self._socket.listen()
        self._socket.setblocking(False)

    def fileno(self) -> int:
        return self._socket.fileno()

    def serve_waiting(self, handle: Callable[[Command], CommandReply]) -> None:
        while True:
            try:
                connection, _ = self._socket.accept()
            except BlockingIOError:
                return
            with connection, contextlib.suppress(OSError), connection.makefile("rb") as lines:
                connection.settimeout(_READ_TIMEOUT_S)
                try:
                    command = COMMANDS.validate_json(lines.readline())
                except ValidationError:
                    reply = CommandReply("the engine does not know that command; is it older?", 1)
                else:
                    reply = handle(command)
                connection.sendall(REPLIES.dump_json(reply) + b"\n")

    def close(self) -> None:
        self._path.unlink(missing_ok=True)
        self._socket.close()


def ask(folder: Path, command: Command) -> CommandReply | None:
    """Returns the engine's reply, or None if the engine is starting, leaving or gone."""
    with socket.socket(socket.AF_UNIX) as connection, connection.makefile("rb") as lines:
        connection.settimeout(_REPLY_TIMEOUT_S)
        try:
            connection.connect(str(places.socket_path(folder)))
            connection.sendall(COMMANDS.dump_json(command) + b"\n")
            line = lines.readline()
        except TimeoutError:
            raise RocmtuneError(f"the engine of {folder} does not answer") from None
        except OSError:
            return None
    return REPLIES.validate_json(line) if line else None
