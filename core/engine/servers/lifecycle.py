"""One server from its start to its end, the same for every framework.

Each method that waits is a generator, which yields whenever the engine should get on with other
things. `Cancelled` is thrown into it, and `end` must be run whatever happened.
"""

import time
from collections.abc import Callable, Generator, Sequence
from pathlib import Path
from typing import TypeVar, cast

from rocmtune.core.engine.servers.sensing import Senses
from rocmtune.core.errors import InputError, RocmtuneError
from rocmtune.core.formats.display import duration_text
from rocmtune.core.hardware.visibility import visible_devices
from rocmtune.core.measure.child import Child, Died, Done
from rocmtune.core.serving import diagnosis, logs
from rocmtune.core.serving.command import LOOPBACK, Invocation, ServerCommand
from rocmtune.core.serving.diagnosis import Cause
from rocmtune.core.serving.jobs import ClientJob, Endpoint, LoadJob, LoadReport, ReadyJob
from rocmtune.core.serving.process import ServerProcess
from rocmtune.core.session.records import Device, LoadResult, Params
from rocmtune.core.session.state import Session

T = TypeVar("T")
Steps = Generator[None, None, T]

_NO_DEADLINE_S = 10 * 365 * 86400.0
_SILENCE_AFTER_A_FAULT_S = 60.0
_LAST_WORDS_S = 1.0
_CLIENT_DEATHS_FORGIVEN = 2
_CLIENT_MODULES = ["rocmtune.core.serving.readiness", "rocmtune.core.serving.load_generator"]


class LaunchError(Exception):
    def __init__(self, text: str, cause: Cause | str = "other") -> None:
        super().__init__(text)
        self.cause = cause


class OverdueError(LaunchError):
    def __init__(self, text: str) -> None:
        super().__init__(text, "timeout")


def pause_for(duration_s: float) -> Steps[None]:
    until = time.monotonic() + duration_s
    while time.monotonic() < until:
        yield


def device_mask(session: Session, devices: Sequence[Device]) -> dict[str, str]:
    assert session.run.environment is not None
    if (kind := session.run.environment.kind) != "cpu":
        return visible_devices([device.index for device in devices], kind)
    # Figures that are labelled as the CPU's must not come from a GPU that happens to be there.
    hidden = dict.fromkeys(("HIP_VISIBLE_DEVICES", "CUDA_VISIBLE_DEVICES"), "-1")
    return hidden if session.settings.device == "cpu" else {}


class Server:
    def __init__(
        self,
        session: Session,
        command: ServerCommand,
        params: Params,
        devices: Sequence[Device],
        log: Path,
        ports: Sequence[int],
    ) -> None:
        self._session, self._run, self._log = session, command.run, log
        self.gpus = len(devices)
        self.senses = Senses(session, devices)
        self.ports = self.port, spare_port = ports
        measured = command.measured(params, self.port, spare_port)
        self.argv = measured.argv
        invocation = Invocation(measured.argv, measured.env | device_mask(session, devices))
        self.process = ServerProcess(invocation, command.run.folder, log)
        self.client: Child | None = None
        self._endpoint: Endpoint | None = None
        self._log_start = 0

    def wait_for_a_token(self, longest_s: float | None = None) -> Steps[Endpoint]:
        settings = self._session.settings
        job = ReadyJob(f"http://{LOOPBACK}:{self.port}", self._run, settings.request_timeout_s)
        longest_s = longest_s or settings.launch_timeout_s
        found = yield from self.ask(job, longest_s, "to give a first token")
        if isinstance(found, str):
            raise self._failure(found)
        if address := self.process.exposed_address(self.port):
            raise InputError(
                f"the server listens on {address}, where other machines could reach it and disturb "
                "it; make its command take {host}"
            )
        self._endpoint, self._log_start = cast(Endpoint, found), logs.size_of(self._log)
        return self._endpoint

    def load_job(self, load: float) -> LoadJob:
        assert self._endpoint is not None
        settings = self._session.settings
        return LoadJob(
            self._endpoint, self._run, load, self.gpus, settings.seed, settings.request_timeout_s
        )

    def measure(self, load: float, longest_s: float | None = None) -> Steps[LoadReport]:
        at = self._run.traffic.load_text(load)
        report = cast(LoadReport, (yield from self.ask(self.load_job(load), longest_s, f"at {at}")))
        if report.objection:
            yield from pause_for(_LAST_WORDS_S)
            raise self._failure(f"at {at}, {self.process.exit_text or report.objection}")
        return report

    def measure_undisturbed(
        self, load: float, longest_s: float | None, warn: Callable[[str], None]
    ) -> Steps[tuple[LoadReport, LoadResult]]:
        """Or the last attempt, flagged. The result has the power too."""
        for retakes_left in range(self._session.settings.retakes, -1, -1):
            report = yield from self.measure(load, longest_s)
            disturbance = self.senses.disturbance(report.window)
            if not disturbance or not retakes_left:
                break
            warn(disturbance)
        metrics = dict(report.metrics)
        if power_w := self.senses.power_w(report.window):
            metrics |= {"power_w": power_w, "tokens_per_joule": metrics["output_tok_s"] / power_w}
        if self._run.objective not in metrics:
            raise InputError(
                f"{self._run.objective} was not measured: a load must last a few seconds, and "
                "power needs a sensor on every GPU"
            )
        return report, LoadResult(load, metrics, disturbance)

    def end(self, longest_wait_s: Callable[[], float]) -> Steps[str | None]:
        """Returns once nothing of it is left, with what is wrong if its memory is still held."""
        self._drop_client()
        self.process.ask_to_end()
        while self.process.exit_text is None:
            yield
        self.process.close()
        ended_at = time.time()
        while self.senses.knows_memory and (held := self.senses.memory_still_held(ended_at)):
            if time.time() - ended_at > longest_wait_s():
                return held
            yield
        return None

    def close(self) -> None:
        self._drop_client()
        self.process.close()

    def _drop_client(self) -> None:
        if self.client:
            self.client.kill()
            self.client = None

    def ask(self, job: Callable[[], object], longest_s: float | None, doing: str) -> Steps[object]:
        started_at = time.monotonic()
        watch, deaths = _LogWatch(self._log, self._log_start), 0
        while True:
            if self.client is None:
                self.client = Child(_CLIENT_MODULES, self._session.settings.start_timeout_s)
            if not self.client.is_working:
                self.client.submit(ClientJob(job), _NO_DEADLINE_S)
            yield
            self.senses.collect()
            ending = self.client.poll()
            if isinstance(ending, Done):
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
            if self._endpoint is None and watch.hangs_after_a_fault():
                raise self._failure("it hangs before its first token")
            if longest_s is not None and time.monotonic() - started_at > longest_s:
                raise OverdueError(f"it took over {duration_text(longest_s)} {doing}")

    def _failure(self, symptom: str) -> LaunchError:
        found = diagnosis.diagnose(logs.read(self._log, self._log_start))
        if found and found.is_recognised:
            return LaunchError(f"{found.text}\n{symptom}", found.cause)
        if self.process.exit_text is None:
            return LaunchError(symptom, "replies")
        return LaunchError(f"{symptom}: {found.text}" if found else symptom)


class _LogWatch:
    """A server whose worker has died can wait for it for ever."""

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
