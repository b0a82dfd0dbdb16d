"""Answers the engine's requests, each a line of JSON, on Unix sockets in the channel's folder."""

import contextlib
import json
import os
import socket
import threading
from collections.abc import Callable
from pathlib import Path
from typing import Any

from .. import CHANNEL_VARIABLE

Answering = Callable[[dict[str, Any]], dict[str, object]]


def listen(topic: str, answer: Answering) -> None:
    """Starts to answer requests on a topic. Every rank that has the topic listens for itself."""
    listener = socket.socket(socket.AF_UNIX)
    name = f"{topic}-{os.getpid()}-{listener.fileno()}.sock"
    listener.bind(str(Path(os.environ[CHANNEL_VARIABLE], name)))
    listener.listen()
    # The thread sleeps in `accept`, so it takes no time from a step.
    threading.Thread(target=_serve, args=(listener, answer), daemon=True).start()


def _serve(listener: socket.socket, answer: Answering) -> None:
    while True:
        connection, _ = listener.accept()
        with contextlib.suppress(OSError), connection, connection.makefile("rb") as lines:
            try:
                reply = answer(json.loads(lines.readline()))
            except Exception as error:  # A release may differ in any way.
                reply = {"error": f"{type(error).__name__}: {error}"}
            connection.sendall(json.dumps(reply).encode() + b"\n")
