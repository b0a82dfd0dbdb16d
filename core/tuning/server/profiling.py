"""Records a running server's profile, and has the baseline's first launch give a short one.

That one costs no launch. It shows where the GPUs' time goes before any setting is tried.
"""

import shutil
import time
from collections.abc import Mapping
from pathlib import Path
from typing import cast

from rocmtune.core.errors import RocmtuneError
from rocmtune.core.io.display import first_line
from rocmtune.core.serving.adapters.adapter import Profiler
from rocmtune.core.serving.command import ServerCommand
from rocmtune.core.serving.load.jobs import ProfileJob
from rocmtune.core.session import points
from rocmtune.core.session.records import Launch, Params, Trial
from rocmtune.core.session.state import Session
from rocmtune.core.session.store import Writer
from rocmtune.core.tuning.server import baseline_reading, profile_outputs
from rocmtune.core.tuning.server.lifecycle import LaunchError, Server, Steps
from rocmtune.core.tuning.server.profile_outputs import GatherJob, ProfileOutputs
from rocmtune.core.workers.process import Done, WorkerProcess

BASELINE_FOLDER = "baseline-profile"
# The servers answer once they have written, but a rank may be a little behind.
_LONGEST_WAIT_FOR_A_FILE_S = 3
_LONGEST_STEP_S = 600.0


def profilers_for(command: ServerCommand, params: Params) -> list[Profiler]:
    """Returns the ways to turn a server's profiler on, the best first.

    Recording the captures of graphs can add minutes to a start, and hundreds of megabytes. It is
    done only where the model cannot give their kernels' shapes.
    """
    every = list(command.adapter.profilers)
    light = [each for each in every if not each.records_captures]
    return light if light and profile_outputs.served_model(command, params) else every


def record(
    server: Server,
    load: float,
    request: Mapping[str, object] | None,
    raw: Path,
    least_s: float,
    longest_s: float | None = None,
) -> Steps[str | None]:
    """Records a load into the folder `raw`, and returns what went wrong, if anything did."""
    job = ProfileJob(server.load_job(load), request, least_s, server.admin_key)
    problem = cast(str | None, (yield from server.ask(job, longest_s, "while it was profiled")))
    deadline = time.monotonic() + _LONGEST_WAIT_FOR_A_FILE_S
    while not problem and not any(raw.rglob("*.json*")) and time.monotonic() < deadline:
        yield
    return problem


class BaselineProfile:
    """This profile is taken after all else in a launch, since a profiler leaves a server slower."""

    def __init__(self, writer: Writer, command: ServerCommand, profiler: Profiler) -> None:
        self._writer, self._command, self._profiler = writer, command, profiler
        self._folder = writer.session.folder.absolute() / BASELINE_FOLDER
        self._raw = self._folder / profile_outputs.RAW_FOLDER
        self._reader: WorkerProcess | None = None
        self._load = 0.0

    @classmethod
    def if_due(
        cls, writer: Writer, command: ServerCommand, trial: Trial
    ) -> "BaselineProfile | None":
        """Returns the profile that this trial's next launch is to take, if it is to take one."""
        if not _is_due(writer.session, trial):
            return None
        light = [each for each in command.adapter.profilers if not each.records_captures]
        return cls(writer, command, light[0]) if light else None

    def settings(self) -> Params:
        """Returns what turns the server's profiler on, which then waits to be started."""
        shutil.rmtree(self._folder, ignore_errors=True)
        self._raw.mkdir(parents=True)
        return dict(self._profiler.settings(str(self._raw)))

    def record(self, server: Server, launch: Launch, log: Path) -> Steps[None]:
        """Records the load that tells most, and starts to read the trace as the server ends."""
        session = self._writer.session
        assert session.server_target is not None
        if (point := baseline_reading.telling_point(session.server_target, [launch])) is None:
            return
        self._load, settings = point.load, session.settings
        try:
            problem = yield from record(
                *(server, point.load, self._profiler.request, self._raw, settings.profile_s),
                longest_s=_LONGEST_STEP_S + launch.wall_s,
            )
        except (LaunchError, RocmtuneError) as error:
            problem = str(error)
        if problem:
            self._give_up(problem)
            return
        self._reader = WorkerProcess([], settings.start_timeout_s)
        job = GatherJob.of(self._command, {}, self._folder, log, self._profiler.capture_folder)
        self._reader.submit(job, _LONGEST_STEP_S)

    def add_to(self, launch: Launch) -> Steps[None]:
        """Waits for the trace to be read, and gives that load the shares of the GPUs' time."""
        if self._reader is None:
            return
        while (ending := self._reader.poll()) is None:
            yield
        if not isinstance(ending, Done):
            self._give_up(ending.text)
        elif (found := cast(ProfileOutputs, ending.value)).profile is None:
            self._give_up(found.notes[0])
        else:
            [result] = [each for each in launch.results if each.load == self._load][-1:]
            result.metrics.update(found.time_shares)
            self._writer.save(found.profile, launch)

    def close(self) -> None:
        if self._reader:
            self._reader.kill()

    def _give_up(self, problem: str) -> None:
        self._writer.log(f"the baseline has no profile: {first_line(problem)}", "warning")


def counting_settings(session: Session, command: ServerCommand, trial: Trial) -> Params:
    """Returns what makes the server count its queue and its steps, if this launch is diagnosed."""
    flag, listed = command.adapter.counters_flag, command.run.listed_flags
    is_known = flag and (flag in listed or not listed)
    return {flag: True} if flag and is_known and _is_diagnosed(session, trial) else {}


def _is_diagnosed(session: Session, trial: Trial) -> bool:
    """Returns whether the trial's next launch is the baseline's first, in a search.

    It is False after any failure, which the settings that observe the server may have caused.
    """
    has_been_tried = any(e.failure or e.state == "complete" for e in session.launches_of(trial))
    return trial.is_baseline and bool(points.run_of(session).searched) and not has_been_tried


def _is_due(session: Session, trial: Trial) -> bool:
    environment = session.run.environment
    assert environment is not None
    return _is_diagnosed(session, trial) and session.profile is None and environment.kind != "cpu"
