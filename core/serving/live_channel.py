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

from rocmtune.core import plug_in
from rocmtune.core.plug_in import files
from rocmtune.core.session import places
from rocmtune.core.session.settings import Value

# A capture of graphs can keep the interpreter from the plug-in's thread for seconds.
_REPLY_TIMEOUT_S = 30.0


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

    def __init__(self, framework: str) -> None:
        self._allow_list, parent = files.ALLOW_LISTS[framework], places.runtime_folder()
        for left in parent.glob("live-*-*"):
            # An engine that was killed could not remove its own.
            if not psutil.pid_exists(int(left.name.split("-")[1])):
                shutil.rmtree(left, ignore_errors=True)
        self.folder = Path(tempfile.mkdtemp(prefix=f"live-{os.getpid()}-", dir=parent))
        for path, text in files.texts_in(self.folder, with_live_changes=True).items():
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_text(text)

    def variables(self, env: Mapping[str, str]) -> dict[str, str]:
        """Returns the variables that must change for a server with `env` to load the plug-in."""
        # It comes first, as an export's copy of the plug-in has no live changes.
        path = filter(None, [str(self.folder), env.get("PYTHONPATH")])
        found = {"PYTHONPATH": os.pathsep.join(path), plug_in.CHANNEL_VARIABLE: str(self.folder)}
        if self._allow_list in env:
            found[self._allow_list] = files.allowing(env[self._allow_list])
        return found

    def read(self, replicas: int = 1) -> LiveSettings:
        """Returns what can change, once the server's steps have been seen to keep to its limits."""
        replies = self._ask("scheduler", {})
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
        replies = self._ask("scheduler", {"set": values})
        if any(reply.get("is_busy") for reply in replies):
            return False
        for flag, value in values.items():
            if {r["values"][flag] for r in replies if flag in r["values"]} != {value}:
                raise ChannelError(f"it did not take {flag}={value}")
        return True

    def ask_for_tables(self, variables: Mapping[str, str | None]) -> None:
        """Has an idle server read its tables under these variables, and capture its graphs anew."""
        self._ask("tables", {"variables": variables})

    def has_taken_the_tables(self) -> bool:
        replies = self._ask("tables", {})
        if failure := next((reply["failure"] for reply in replies if reply["failure"]), None):
            raise ChannelError(f"it could not take other tables ({failure})")
        return not any(reply["is_working"] for reply in replies)

    def watch_the_routing(self, *, is_on: bool) -> list[list[int]]:
        """Starts or stops the sampling of experts, and returns the first rank's samples so far."""
        samples: list[list[int]] = self._ask("routing", {"is_watching": is_on})[0]["samples"]
        return samples

    def close(self) -> None:
        shutil.rmtree(self.folder, ignore_errors=True)

    def _ask(self, topic: str, request: Mapping[str, object]) -> list[dict[str, Any]]:
        replies = []
        for path in sorted(self.folder.glob(f"{topic}-*.sock")):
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
