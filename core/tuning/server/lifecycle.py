"""Takes one server from its start to its end, in the same way for every framework.

Each method that waits is a generator, which yields whenever the engine should get on with other
things. `Cancelled` is thrown into it, and `end` must be run whatever happened.
"""

import json
import math
import time
from collections.abc import Callable, Generator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import TypeVar, cast

from rocmtune.core import secrets
from rocmtune.core.errors import InputError, RocmtuneError
from rocmtune.core.hardware.host import visible_devices
from rocmtune.core.io.display import duration_text
from rocmtune.core.serving import diagnosis, drop_in, log_signs, logs, private_home
from rocmtune.core.serving.accuracy.jobs import ScoreJob
from rocmtune.core.serving.accuracy.scorer import Scorer
from rocmtune.core.serving.adapters.adapter import number
from rocmtune.core.serving.command import LOOPBACK, Invocation, ServerCommand
from rocmtune.core.serving.diagnosis import Cause
from rocmtune.core.serving.live_channel import Channel, ChannelError, LiveSettings
from rocmtune.core.serving.load import agreement
from rocmtune.core.serving.load.client_process import PRELOADED_MODULES, ClientJob
from rocmtune.core.serving.load.jobs import (
    AnswersJob,
    Endpoint,
    LoadJob,
    LoadReport,
    ReadyJob,
    RequestJob,
    WarmUpJob,
)
from rocmtune.core.serving.process import BuildWatch, ServerProcess
from rocmtune.core.session import points
from rocmtune.core.session.records import Answer, Device, Params
from rocmtune.core.session.state import Session
from rocmtune.core.session.store import Writer
from rocmtune.core.tuning.server.gpu_sensors import GpuSensors
from rocmtune.core.workers.process import Died, Done, WorkerProcess

T = TypeVar("T")
Steps = Generator[None, None, T]
"""Steps are work that yields to the engine whenever it waits, and returns a result at its end."""

_NO_DEADLINE_S = 10 * 365 * 86400.0
_SILENCE_AFTER_A_FAULT_S = 60.0
_LAST_WORDS_S = 1.0
_LONGEST_WAIT_FOR_A_READING_S = 5.0
_LONGEST_WAIT_FOR_IDLENESS_S = 30.0
_RELEASE_WAIT_WHEN_STOPPING_S = 15.0
_FALL_THAT_COUNTS_BYTES = 64 << 20
_CLIENT_DEATHS_FORGIVEN = 2
# Outside graphs, a GPU's libraries choose a kernel and take memory at each new size of a step. That
# slows a short load, and most for the server with the fewest graphs, which is usually the baseline.
_SETTLING_S = 5.0


class LaunchError(Exception):
    """A launch has failed, and `cause` is the kind of its failure."""

    def __init__(self, text: str, cause: Cause = "other") -> None:
        super().__init__(text)
        self.cause = cause


def pause_for(duration_s: float) -> Steps[None]:
    until = time.monotonic() + duration_s
    while time.monotonic() < until:
        yield


def device_mask(session: Session, devices: Sequence[Device]) -> dict[str, str]:
    """Returns the variables that let a server see only these devices."""
    assert session.run.environment is not None
    if (kind := session.run.environment.kind) != "cpu":
        return visible_devices([device.index for device in devices], kind)
    # Figures that are labelled as the CPU's must not come from a GPU that happens to be there.
    hidden = dict.fromkeys(("HIP_VISIBLE_DEVICES", "CUDA_VISIBLE_DEVICES"), "-1")
    return hidden if session.settings.device == "cpu" else {}


class Server:
    """A server is one launch of a trial's command, with the process that sends it requests.

    `ServerPool.launch` makes one.
    """

    def __init__(
        self,
        writer: Writer,
        params: Params,
        devices: Sequence[Device],
        log: Path,
        ports: Sequence[int],
        channel: Channel | None = None,
        instruments: Params | None = None,
    ) -> None:
        """`instruments` are settings that only observe the server, such as a profiler's."""
        self._writer, self._session, self._params, self.log = writer, writer.session, params, log
        assert self._session.server_target is not None
        self._target = self._session.server_target
        self._run = points.server_of(self._target)
        self._command = command = ServerCommand(self._run)
        command.reread_config_file()
        self._request = json.loads(secrets.revealed(json.dumps(self._run.traffic.request)))
        assert self._session.run.environment is not None
        self._is_on_gpus = self._session.run.environment.kind != "cpu"
        self.gpus = len(devices)
        """Its figures per GPU are divided by this number."""
        self.sensors = GpuSensors(self._session, devices)
        self.ports = self.port, spare_port = ports
        measured = command.measured(params | (instruments or {}), self.port, spare_port)
        self.argv = measured.argv
        self.admin_key = measured.env.get(command.adapter.admin_key_variable or "")
        self._channel = channel
        env = measured.env | device_mask(self._session, devices)
        env |= channel.variables(env) if channel else {}
        invocation = Invocation(private_home.wrapped(command, params, measured.argv), env)
        self.process = ServerProcess(invocation, self._run.folder, log)
        self.client: WorkerProcess | None = None
        self._endpoint: Endpoint | None = None
        self._log_start = 0
        self._warm_loads: set[float] = set()
        self.has_built = False
        """It built kernels during its latest job."""

    def wait_for_a_token(self) -> Steps[Endpoint]:
        """Returns once the server answers, and is known to hold as much as the baseline does."""
        settings = self._session.settings
        url = f"http://{LOOPBACK}:{self.port}"
        job = ReadyJob(url, self._run, settings.launch_timeout_s, self._request)
        found = yield from self.ask(job, settings.launch_timeout_s, "to give a first token")
        if isinstance(found, str):
            raise self._failure(found)
        if address := self.process.exposed_address(self.port):
            raise InputError(
                f"the server listens on {address}, where other machines could reach it and disturb "
                "it; make its command take {host}"
            )
        graph_tokens = log_signs.graph_tokens(self.log)
        self._endpoint = replace(cast(Endpoint, found), graph_tokens=graph_tokens)
        self._log_start = logs.size_of(self.log)
        capacities = self._endpoint.capacities
        if self._is_the_baseline:
            drop_in.check_the_load_fits(self._run, capacities.get("context"))
            self._note_capacities(capacities)
        elif lost := drop_in.lost_context(self._command, self._params, capacities):
            raise LaunchError(lost, "capacity")
        if self.gpus > 1 and self.sensors.knows_memory:
            yield from self._count_gpus()
        return self._endpoint

    @property
    def _is_the_baseline(self) -> bool:
        return not self._command.changes(self._params)

    def _note_capacities(self, reported: Mapping[str, int]) -> None:
        run = points.server_of(self._target)
        if reported.keys() - run.capacities.keys():
            capacities = {**reported, **run.capacities}
            self._target.server = run.model_copy(update={"capacities": capacities})
            self._writer.save(self._target)

    def _count_gpus(self) -> Steps[None]:
        """Checks the count of GPUs against the sensors, as a figure per GPU depends on it."""
        asked_at = time.time()
        while not self.sensors.has_read_since(asked_at):
            if time.time() - asked_at > _LONGEST_WAIT_FOR_A_READING_S:
                return
            yield
        if (used := self.sensors.gpus_in_use()) is None:
            return
        if self._command.gpus_needed(self._params) is None:
            if self._is_the_baseline:
                self._note_capacities({"gpus": used})
            # A candidate earns nothing for a GPU of the baseline's that it leaves idle.
            self.gpus = max(used, points.server_of(self._target).capacities.get("gpus", self.gpus))
        elif used < self.gpus:
            raise LaunchError(
                f"its command reads as {self.gpus} GPUs, but the server fills only {used}; write "
                "the parallel sizes that it really has as flags",
                "layout",
            )

    @property
    def endpoint(self) -> Endpoint:
        assert self._endpoint is not None
        return self._endpoint

    def live_settings(self) -> LiveSettings:
        """Returns what can change as it runs. Raises ChannelError unless its steps kept to that."""
        assert self._channel is not None
        return self._channel.read(int(number(self._command.by_role(self._params), "dp")))

    def change(self, values: Params) -> Steps[None]:
        """Changes settings once the server is idle, or raises ChannelError."""
        assert self._channel is not None
        give_up_at = time.monotonic() + _LONGEST_WAIT_FOR_IDLENESS_S
        while not self._channel.write(values):
            if time.monotonic() > give_up_at:
                raise ChannelError("it is still running requests")
            yield
        # Other limits give steps of other sizes, which may need kernels that have yet to be built.
        self._warm_loads.clear()

    @property
    def has_a_channel(self) -> bool:
        return self._channel is not None

    def take_tables(self, variables: Mapping[str, str | None]) -> Steps[None]:
        """Has the server read its tables again under these variables, or raises ChannelError."""
        assert self._channel is not None
        give_up_at = time.monotonic() + self._session.settings.launch_timeout_s
        yield from pause_for(_LAST_WORDS_S)  # Its last request may not quite have ended.
        self._channel.ask_for_tables(variables)
        while not self._channel.has_taken_the_tables():
            if time.monotonic() > give_up_at:
                raise ChannelError("it has not captured its graphs again in time")
            yield from pause_for(_LAST_WORDS_S)
        self._warm_loads.clear()

    def sample_the_routing(self, load: float) -> Steps[list[list[int]]]:
        """Returns what the plug-in sees of the experts during a load, or raises ChannelError."""
        assert self._channel is not None
        self._channel.watch_the_routing(is_on=True)
        job = replace(self.load_job(load), is_warm=True, most_requests=math.ceil(2 * load))
        yield from self.ask(job, None, "while its routing was sampled")
        return self._channel.watch_the_routing(is_on=False)

    def load_job(self, load: float) -> LoadJob:
        assert self._endpoint is not None
        settings = self._session.settings
        return LoadJob(
            self._endpoint, self._run, load, self.gpus, settings.seed, settings.request_timeout_s
        )

    def measure(
        self, load: float, longest_s: float | None = None, most_requests: int | None = None
    ) -> Steps[LoadReport]:
        """Warms the server up at a load, and measures it. Raises LaunchError for bad replies.

        `longest_s` does not cover the warm-up, in which a server may build kernels.
        """
        at, job = self._run.traffic.load_text(load), self.load_job(load)
        rejection = None
        if load not in self._warm_loads:
            self._warm_loads.add(load)
            settings = self._session.settings
            patient = replace(job, silence_s=settings.library_timeout_s)
            warm_up = WarmUpJob(patient, _SETTLING_S if self._is_on_gpus else 0.0)
            rejection = yield from self.ask(
                warm_up, settings.launch_timeout_s, f"to warm up at {at}"
            )
        if not rejection:
            job = replace(job, is_warm=True, most_requests=most_requests)
            measuring = self.ask(job, longest_s, f"at {at}", "slow")
            report = cast(LoadReport, (yield from measuring))
            if not (rejection := report.rejection_reason):
                return report
        yield from pause_for(_LAST_WORDS_S)
        raise self._failure(f"at {at}, {self.process.exit_text or rejection}")

    def answer(self, loads: Sequence[float]) -> Steps[dict[int, list[Answer]]]:
        """Asks the fixed prompts at the batch sizes of these loads."""
        answers = {}
        for streams in agreement.batch_sizes(self._run.traffic, loads):
            found = yield from self.ask(AnswersJob(self.load_job(streams)), None, "when asked")
            if isinstance(found, str):
                yield from pause_for(_LAST_WORDS_S)
                raise self._failure(f"a request for its answers failed: {found}")
            answers[streams] = cast(list[Answer], found)
        return answers

    def end(self, is_stopping: Callable[[], bool]) -> Steps[str | None]:
        """Ends the server, and returns what is wrong if its GPU memory has not come back.

        A driver can take minutes to reclaim a large model's, so the wait lasts while it falls.
        """
        self._drop_client()
        self.process.ask_to_end()
        while self.process.exit_text is None:
            yield
        self.process.close()
        ended_at = fell_at = time.time()
        least_bytes = math.inf
        while self.sensors.knows_memory and (held := self.sensors.memory_still_held(ended_at)):
            taken_bytes = sum(self.sensors.memory_taken_bytes().values())
            if taken_bytes < least_bytes - _FALL_THAT_COUNTS_BYTES:
                least_bytes, fell_at = taken_bytes, time.time()
            if is_stopping() and time.time() - ended_at > _RELEASE_WAIT_WHEN_STOPPING_S:
                return None
            if time.time() - fell_at > self._session.settings.release_timeout_s:
                return held
            yield
        return None

    def close(self) -> None:
        """Kills whatever is left of the server and its client, without waiting for its memory."""
        self._drop_client()
        self.process.close()

    def _drop_client(self) -> None:
        if self.client:
            self.client.kill()
            self.client = None

    def ask(
        self,
        job: RequestJob | ScoreJob,
        longest_s: float | None,
        doing: str,
        if_overdue: Cause = "timeout",
    ) -> Steps[object]:
        """Runs a job against the server. Time in which it builds kernels is not counted."""
        started_at, longest_build_s = time.monotonic(), self._session.settings.library_timeout_s
        builds = BuildWatch(self.process, self.log, logs.size_of(self.log) if self._endpoint else 0)
        watch, deaths = _LogWatch(self.log, self._log_start), 0
        while True:
            if self.client is None:
                self.client = WorkerProcess(
                    PRELOADED_MODULES, self._session.settings.start_timeout_s
                )
            if not self.client.is_working:
                runnable = Scorer(job) if isinstance(job, ScoreJob) else ClientJob(job)
                self.client.submit(runnable, _NO_DEADLINE_S)
            yield
            self.sensors.collect()
            builds.look()
            self.has_built = builds.building_s > 0
            ending = self.client.poll()
            if isinstance(ending, Done):
                if isinstance(ending.value, InputError):
                    raise ending.value
                return ending.value
            if ending is not None:
                self._drop_client()
                deaths += 1
                if not isinstance(ending, Died) or deaths > _CLIENT_DEATHS_FORGIVEN:
                    text = ending.text
                    raise RocmtuneError(f"the load generator failed: {text}")
            if exit_text := self.process.exit_text:
                when = doing if self._endpoint else "before its first token"
                raise self._failure(f"it {exit_text} {when}")
            if not (self._endpoint or builds.is_building) and watch.hangs_after_a_fault():
                raise self._failure("it hangs before its first token")
            taken_s = time.monotonic() - started_at - min(builds.building_s, longest_build_s)
            if longest_s is not None and taken_s > longest_s:
                raise LaunchError(f"it took over {duration_text(longest_s)} {doing}", if_overdue)

    def _failure(self, symptom: str) -> LaunchError:
        found = diagnosis.diagnose(logs.read(self.log, self._log_start))
        if found and found.is_recognised:
            lacks_memory = found.cause in ("no room", "out of memory", "occupied")
            if lacks_memory and (occupation := self.sensors.occupation()):
                return LaunchError(f"{occupation}\n{found.text}\n{symptom}", "occupied")
            return LaunchError(f"{found.text}\n{symptom}", found.cause)
        if self.process.was_killed:
            return LaunchError(symptom, "killed")
        if self.process.exit_text is None:
            return LaunchError(symptom, "replies")
        return LaunchError(f"{symptom}: {found.text}" if found else symptom)


class _LogWatch:
    """A log watch notices silence after a fault, as a server may wait for a dead worker."""

    def __init__(self, log: Path, start: int) -> None:
        self._log, self._start = log, start
        self._size, self._quiet_from = 0, time.monotonic()

    def hangs_after_a_fault(self) -> bool:
        size, now = logs.size_of(self._log), time.monotonic()
        if size != self._size:
            self._size, self._quiet_from = size, now
        if now - self._quiet_from < _SILENCE_AFTER_A_FAULT_S:
            return False
        self._quiet_from = now
        found = diagnosis.diagnose(logs.read(self._log, self._start, most_bytes=1 << 14))
        return found is not None and found.is_recognised
