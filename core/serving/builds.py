"""Notices when a server is building kernels, which is no part of how fast it serves."""

import re
import time
from pathlib import Path

from rocmtune.core.serving import logs
from rocmtune.core.serving.process import ServerProcess

_COMPILER = re.compile(
    r"(amd)?clang.*|hipcc.*|nvcc|cicc|ptxas|cc1(plus)?|(ld\.)?lld|ninja|c?make|g?cc|[gc]\+\+"
)
# AITER writes these around each module that it builds at its first use.
_MARK = re.compile(r"\b(start|finish) build ")
_LOOK_EVERY_S = 0.5


class BuildWatch:
    """Adds up the time, from now on, in which a compiler runs or the log shows a build."""

    def __init__(self, process: ServerProcess, log: Path, log_start: int) -> None:
        self._process, self._log, self._read_to = process, log, log_start
        self._looked_at, self._open_builds = time.monotonic(), 0
        self.is_building = False
        self.building_s = 0.0

    def look(self) -> None:
        now = time.monotonic()
        if now - self._looked_at < _LOOK_EVERY_S:
            return
        size = logs.size_of(self._log)
        marks = _MARK.findall(logs.read(self._log, self._read_to)) if size > self._read_to else []
        self._read_to = size
        self._open_builds = max(0, self._open_builds + marks.count("start") - marks.count("finish"))
        self.is_building = bool(self._open_builds or marks) or any(
            map(_COMPILER.fullmatch, self._process.program_names())
        )
        self.building_s += now - self._looked_at if self.is_building else 0
        self._looked_at = now
