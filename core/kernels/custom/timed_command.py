"""A user's `TimedCommand`. Each sample is one run of it, and the time that it prints."""

import contextlib
import json
import math
import os
import random
import re
import subprocess
import tempfile
import time
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

import psutil

from rocmtune.core.hardware.visibility import visible_devices
from rocmtune.core.measure import schedule
from rocmtune.core.measure.contracts import CandidateError
from rocmtune.core.measure.jobs import Heartbeat, JobResult, Report
from rocmtune.core.session.records import Device, Environment, Params, Stage
from rocmtune.core.session.settings import Settings

FAMILY = "command"
_GROUPED = re.compile(r"[1-9]\d{0,2}(,\d{3})+(\.\d+)?")
_POLL_S = 0.1
_OUTPUT_READ_BYTES = 1 << 20
_OUTPUT_SHOWN = 1000


@dataclass(frozen=True)
class CommandJob:
    spec: Params
    stage: Stage
    entrants: Mapping[int, Params]
    """By trial; the baseline's are empty."""
    settings: Settings
    environment: Environment
    devices: tuple[Device, ...]
    fewest_pairs: int
    repeat: int

    def run(self, heartbeat: Heartbeat) -> JobResult:
        counts = {
            "coarse": 1,
            "precise": self.settings.runs or self.settings.precise_min_samples,
            "confirm": self.fewest_pairs * 3**self.repeat,
        }
        reports = [Report(trial_id, conditions={"timer": "its own"}) for trial_id in self.entrants]
        order, started_at = random.Random(self.settings.seed), time.monotonic()
        for _ in range(counts[self.stage]):
            for report in order.sample(reports, len(reports)):
                try:
                    if not report.failure:
                        report.executions += 1
                        report.samples.append(
                            self._time_us(self.entrants[report.trial_id], heartbeat)
                        )
                except CandidateError as error:
                    report.failure = error.failure
        for report in reports:
            report.metrics = schedule.summarise(report.samples) if report.samples else {}
        runs = sum(report.executions for report in reports)
        return JobResult(reports, (time.monotonic() - started_at) / runs)

    def _time_us(self, params: Params, heartbeat: Heartbeat) -> float:
        command = json.loads(str(self.spec["_command"]))
        values = json.loads(str(self.spec["shape"])) | (
            params or json.loads(str(self.spec["baseline"]))
        )

        def filled(text: str) -> str:
            return re.sub(r"\{(\w+)\}", lambda match: str(values.get(match[1], match[0])), text)

        env = os.environ | {name: filled(text) for name, text in command["env"].items()}
        if self.environment.kind != "cpu":
            env |= visible_devices([device.index for device in self.devices], self.environment.kind)
        output = self._output_of([filled(word) for word in command["words"]], env, heartbeat)
        found = ["nothing", *re.findall(command["pattern"], output)][-1]
        try:
            number = float(found.replace(",", "") if _GROUPED.fullmatch(found) else found)
        except ValueError:
            number = math.nan
        if not 0 < number < math.inf:
            cause = f"it printed no time above 0; the pattern found {found[:40]}"
            raise CandidateError("error", f"{cause}\n{output[-_OUTPUT_SHOWN:]}")
        return number * float(command["unit_us"])

    def _output_of(self, words: list[str], env: dict[str, str], heartbeat: Heartbeat) -> str:
        folder, deadline = (
            Path(str(self.spec["_file"])).parent,
            time.monotonic() + self.settings.run_timeout_s,
        )
        with tempfile.TemporaryFile() as out, tempfile.TemporaryFile() as errors:
            try:
                process = psutil.Popen(
                    words, cwd=folder, env=env, stdin=subprocess.DEVNULL, stdout=out, stderr=errors
                )
            except OSError as error:
                raise CandidateError("error", f"cannot run {words[0]}: {error.strerror}") from None
            try:
                while (code := _exit_code(process)) is None:
                    heartbeat()
                    if time.monotonic() > deadline:
                        raise CandidateError(
                            "timeout", f"it ran for over {self.settings.run_timeout_s:g} s"
                        )
            finally:
                _end(process)
            for file in (out, errors):
                file.seek(max(0, file.seek(0, os.SEEK_END) - _OUTPUT_READ_BYTES))
            printed, complaints = (file.read().decode(errors="replace") for file in (out, errors))
        if code:
            raise CandidateError(
                "crash", f"it exited with status {code}\n{(printed + complaints)[-_OUTPUT_SHOWN:]}"
            )
        return printed if printed.strip() else complaints


def _exit_code(process: psutil.Popen) -> int | None:
    try:
        return process.wait(_POLL_S) or 0
    except psutil.TimeoutExpired:
        return None


def _end(process: psutil.Popen) -> None:
    if process.is_running():
        for each in [*process.children(recursive=True), process]:
            with contextlib.suppress(psutil.Error):
                each.kill()
        process.wait()
