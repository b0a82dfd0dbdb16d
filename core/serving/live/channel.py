"""Puts the plug-in into one launch, and talks to it. Only the owner can open its folder."""

import json
import os
import shutil
import socket
import tempfile
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import psutil

from rocmtune.core.serving.adapters.adapter import PlugIn
from rocmtune.core.session import places
from rocmtune.core.session.settings import Value

_NAME = "rocmtune_live"
_REPLY_TIMEOUT_S = 5.0


class ChannelError(Exception):
    """A running server cannot be trusted to take a change, so trials need launches."""


@dataclass(frozen=True)
class LiveSettings:
    """These are the settings that a running server can change, by their flags."""

    values: Mapping[str, float]
    ceilings: Mapping[str, float]
    """The server's buffers hold no more than this of a setting."""


class Channel:
    """A channel is the engine's end of the plug-in in one server."""

    def __init__(self, plug_in: PlugIn) -> None:
        self._plug_in, parent = plug_in, places.runtime_folder()
        for left in parent.glob("live-*-*"):
            # An engine that was killed could not remove its own.
            if not psutil.pid_exists(int(left.name.split("-")[1])):
                shutil.rmtree(left, ignore_errors=True)
        self.folder = Path(tempfile.mkdtemp(prefix=f"live-{os.getpid()}-", dir=parent))
        shutil.copyfile(Path(__file__).with_name("plug_in.py"), self.folder / f"{_NAME}.py")
        metadata = self.folder / f"{_NAME}-1.dist-info"
        metadata.mkdir()
        (metadata / "METADATA").write_text(f"Metadata-Version: 2.1\nName: {_NAME}\nVersion: 1\n")
        entry_point = f"[{plug_in.group}]\n{_NAME} = {_NAME}:{plug_in.function}\n"
        (metadata / "entry_points.txt").write_text(entry_point)

    def variables(self, env: Mapping[str, str]) -> dict[str, str]:
        """Returns the variables that must change for a server with `env` to load the plug-in."""
        path = filter(None, [env.get("PYTHONPATH"), str(self.folder)])
        found = {"PYTHONPATH": os.pathsep.join(path)}
        if allowed := env.get(self._plug_in.allow_list):
            found[self._plug_in.allow_list] = f"{allowed},{_NAME}"
        return found

    def read(self, replicas: int = 1) -> LiveSettings:
        """Returns what can change, once the server's steps have been seen to keep to its limits."""
        replies = self._ask({})
        if len(replies) < replicas:
            raise ChannelError(f"only {len(replies)} of its {replicas} replicas have the plug-in")
        if not any(reply["peaks"] for reply in replies):
            raise ChannelError("the plug-in has seen none of its steps")
        values: dict[str, float] = {}
        for reply in replies:
            for flag, value in reply["values"].items():
                if values.setdefault(flag, value) != value:
                    raise ChannelError(f"its ranks disagree on {flag}")
                if (peak := reply["peaks"].get(flag, 0)) > value:
                    raise ChannelError(f"a step used {peak} though {flag} was {value}")
        return LiveSettings(values, {f: v for r in replies for f, v in r["ceilings"].items()})

    def write(self, values: Mapping[str, Value]) -> bool:
        """Changes settings and reads them back. Returns False while requests are still running."""
        replies = self._ask({"set": values})
        if any(reply.get("is_busy") for reply in replies):
            return False
        for flag, value in values.items():
            if {r["values"][flag] for r in replies if flag in r["values"]} != {value}:
                raise ChannelError(f"it did not take {flag}={value}")
        return True

    def close(self) -> None:
        shutil.rmtree(self.folder, ignore_errors=True)

    def _ask(self, request: Mapping[str, object]) -> list[dict[str, Any]]:
        replies = []
        for path in sorted(self.folder.glob("*.sock")):
            try:
                with socket.socket(socket.AF_UNIX) as connection:
                    connection.settimeout(_REPLY_TIMEOUT_S)
                    connection.connect(str(path))
                    connection.sendall(json.dumps(request).encode() + b"\n")
                    with connection.makefile("rb") as lines:
                        replies.append(json.loads(lines.readline()))
            except (OSError, ValueError) as error:
                raise ChannelError(f"the plug-in does not answer ({error})") from None
            if "error" in replies[-1]:
                raise ChannelError(f"the plug-in failed with {replies[-1]['error']}")
        if not replies:
            raise ChannelError("it has not loaded the plug-in")
        return replies
