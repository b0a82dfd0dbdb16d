"""This module times a user's `TimedCommand`."""

import json
import math
import os
import re
import signal
import subprocess
import tempfile
import time
from dataclasses import dataclass
from pathlib import Path

import psutil

from rocmtune.core.hardware.host import visible_devices
from rocmtune.core.measure.reported_times import ReportedTimesJob
from rocmtune.core.session.records import Params
from rocmtune.core.workers import build_locks
from rocmtune.core.workers.jobs import CandidateError, Heartbeat

_GROUPED = re.compile(r"[1-9]\d{0,2}(,\d{3})+(\.\d+)?")
_POLL_S = 0.1
_OUTPUT_READ_BYTES = 1 << 20
_OUTPUT_SHOWN = 1000
_OUTSIDE_KILLS_FORGIVEN = 2


@dataclass(frozen=True)
class CommandTimer:
    """This timer runs the command once for each sample, and reads the time that it prints."""

    spec: Params

    def time_us(self, params: Params, job: ReportedTimesJob, heartbeat: Heartbeat) -> float:
        command = json.loads(str(self.spec["_command"]))
        values = json.loads(str(self.spec["shape"])) | (
            params or json.loads(str(self.spec["baseline"]))
        )

        def filled(text: str) -> str:
            return re.sub(r"\{(\w+)\}", lambda match: str(values.get(match[1], match[0])), text)

        env = os.environ | {name: filled(text) for name, text in command["env"].items()}
        if job.environment.kind != "cpu":
            env |= visible_devices([device.index for device in job.devices], job.environment.kind)
        output = self._output_of(
            [filled(word) for word in command["words"]], env, job.settings.run_timeout_s, heartbeat
        )
        found = ["nothing", *re.findall(command["pattern"], output)][-1]
        try:
            number = float(found.replace(",", "") if _GROUPED.fullmatch(found) else found)
        except ValueError:
            number = math.nan
        if not 0 < number < math.inf:
            cause = f"it printed no time above 0; the pattern found {found[:40]}"
            raise CandidateError("error", f"{cause}\n{output[-_OUTPUT_SHOWN:]}")
        return number * float(command["unit_us"])

    def _output_of(
        self, words: list[str], env: dict[str, str], timeout_s: float, heartbeat: Heartbeat
    ) -> str:
        folder = Path(str(self.spec["_file"])).parent
        for _ in range(1 + _OUTSIDE_KILLS_FORGIVEN):
            code, printed, complaints = _run(words, folder, env, timeout_s, heartbeat)
            if code not in (-signal.SIGKILL, -signal.SIGTERM):
                break
        if code:
            raise CandidateError(
                "crash", f"it exited with status {code}\n{(printed + complaints)[-_OUTPUT_SHOWN:]}"
            )
        return printed if printed.strip() else complaints


def _run(
    words: list[str], folder: Path, env: dict[str, str], timeout_s: float, heartbeat: Heartbeat
) -> tuple[int, str, str]:
    """Runs the command once, and returns its exit status, standard output and standard error."""
    started_at, deadline = time.time(), time.monotonic() + timeout_s
    with tempfile.TemporaryFile() as out, tempfile.TemporaryFile() as errors:
        try:
            process = psutil.Popen(
                words, cwd=folder, env=env, stdin=subprocess.DEVNULL, stdout=out, stderr=errors
            )
        except OSError as error:
            raise CandidateError("error", f"cannot run {words[0]}: {error.strerror}") from None
        code = None
        try:
            while (code := _exit_code(process)) is None:
                heartbeat()
                if time.monotonic() > deadline:
                    raise CandidateError("timeout", f"it ran for over {timeout_s:g} s")
        finally:
            if code is None:
                build_locks.kill_builder(process.pid, started_at, env)
                process.wait()
            elif code:
                build_locks.release_build_locks(started_at, env, [folder])
        for file in (out, errors):
            file.seek(max(0, file.seek(0, os.SEEK_END) - _OUTPUT_READ_BYTES))
        printed, complaints = (file.read().decode(errors="replace") for file in (out, errors))
    return code, printed, complaints


def _exit_code(process: psutil.Popen) -> int | None:
    try:
        return process.wait(_POLL_S) or 0
    except psutil.TimeoutExpired:
        return None
