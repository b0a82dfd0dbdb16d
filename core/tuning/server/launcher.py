"""Carries out one launch: starts a trial's server, sweeps its loads, ends it, and records it."""

import contextlib
import time
from collections.abc import Iterator

from rocmtune.core.errors import InputError, RocmtuneError
from rocmtune.core.io.display import first_line
from rocmtune.core.serving import logs
from rocmtune.core.serving.load import load_search, load_warnings
from rocmtune.core.serving.load.jobs import LoadReport
from rocmtune.core.session import points
from rocmtune.core.session.records import Launch, Measurement, Target
from rocmtune.core.session.store import Writer
from rocmtune.core.tuning.server import answer_checks, early_stopping, gate_checks, scoring
from rocmtune.core.tuning.server.lifecycle import LaunchError, Server, Steps
from rocmtune.core.tuning.server.planner import LaunchStep
from rocmtune.core.tuning.server.pool import ServerPool
from rocmtune.core.tuning.server.recorder import LaunchRecorder
from rocmtune.core.workers.executor import Devices
from rocmtune.core.workers.jobs import Cancelled

_LOG_LINES_STORED = 40
# Neighbours share ports, cores and the host's memory, but no GPU.
_OWN_FAULTS = ("no room", "out of memory", "fault", "capacity")


class Launcher:
    """A launcher carries out one launch of a search, on GPUs that its scheduler has leased."""

    def __init__(
        self,
        writer: Writer,
        recorder: LaunchRecorder,
        target: Target,
        step: LaunchStep,
        pool: ServerPool,
        devices: Devices,
    ) -> None:
        self.step, self._pool, self._devices = step, pool, devices
        self.is_ending = self.is_stopping = self.has_had_neighbours = self.must_run_alone = False
        self._writer, self._session, self._recorder = writer, writer.session, recorder
        self._target, self._run = target, points.server_of(target)
        self._measurements: list[Measurement] = []
        self._launch = Launch(
            trial_id=step.trial.id,
            stage=step.stage,
            repeat=step.repeat,
            rival_id=step.rival.id if step.rival else None,
            gpus=len(devices),
        )

    def run(self) -> Steps[None]:
        """Runs the launch to its end, and records it also if it fails or is cancelled."""
        launch, trial, folder = self._launch, self.step.trial, self._session.folder
        self._recorder.begin(launch, trial)
        started_at, log = time.monotonic(), logs.path_of(folder, launch)
        with contextlib.ExitStack() as cleanup:
            try:
                server = cleanup.enter_context(self._pool.launch(trial.params, self._devices, log))
            except RocmtuneError:
                launch.state, launch.activity = "cancelled", "ended"
                self._recorder.finish(self._target, launch, [])
                raise
            launch.command = server.argv
            problem = None
            try:
                yield from self._sweep(server)
                # Few launches answer, so that time is kept out of what a launch is said to take.
                started_at += yield from self._ask_for_answers(server)
                launch.state = "complete"
            except Cancelled:
                launch.state = "cancelled"
            except LaunchError as error:
                launch.state, launch.failure, launch.cause = "failed", str(error), error.cause
                if self.has_had_neighbours and error.cause not in _OWN_FAULTS:
                    launch.state, self.must_run_alone = "cancelled", True
                    self._writer.log(
                        f"launch {launch.id} failed beside other servers, so it runs again alone: "
                        f"{first_line(launch.failure)}",
                        "warning",
                    )
            except RocmtuneError as error:
                launch.state, problem = "cancelled", error
            # Recorded before the server is ended, so that a kill meanwhile loses no result.
            self.is_ending, launch.activity = True, "ending"
            launch.wall_s = time.monotonic() - started_at
            launch.log_tail = logs.tail(folder, launch, _LOG_LINES_STORED)
            self._recorder.finish(self._target, launch, self._measurements)
            held = yield from server.end(lambda: self.is_stopping)
        launch.memory_returned = (
            held is None if server.sensors.knows_memory and not self.is_stopping else None
        )
        launch.wall_s, launch.activity = time.monotonic() - started_at, "ended"
        self._writer.save(launch)
        if held:
            raise RocmtuneError(
                f"GPU memory has not come back after launch {launch.id}: {held}. Later launches "
                "would fail through no fault of theirs; free it, and the same command carries on"
            )
        if problem:
            raise problem

    def _ask_for_answers(self, server: Server) -> Steps[float]:
        """Asks the fixed prompts and runs the gate where they are due, and returns the seconds."""
        launch, started_at = self._launch, time.monotonic()
        if answer_checks.is_to_be_asked(self._session, self.step.trial, launch):
            launch.activity = "answering the fixed prompts"
            self._writer.save(launch)
            launch.answers = yield from server.answer(self._run.traffic.loads)
        if gate_checks.is_to_be_scored(self._session, self.step.trial, launch):
            launch.activity = "running the accuracy gate"
            self._writer.save(launch)
            baseline = gate_checks.baseline_score(self._session)
            launch.score = yield from scoring.score(self._writer, server, baseline)
        return time.monotonic() - started_at

    def _sweep(self, server: Server) -> Steps[None]:
        launch, started_at = self._launch, time.monotonic()
        self._writer.save(launch)
        endpoint = yield from server.wait_for_a_token()
        launch.start_s, launch.version = time.monotonic() - started_at, endpoint.version
        launch.gpus = server.gpus
        self._check_version()
        is_a_search = self._run.traffic.finds_its_load and launch.stage in points.SEARCH_STAGES
        for load in self._loads_of_a_search() if is_a_search else self.step.loads:
            launch.activity = f"measuring at {self._run.traffic.load_text(load)}"
            self._writer.save(launch)
            try:
                yield from self._measure(server, load)
            except LaunchError as error:
                if error.cause != "slow" or not launch.results:
                    raise
                launch.cut = f"{error}, several times the baseline's time"
            if not is_a_search and load != self.step.loads[-1]:
                launch.cut = launch.cut or self._reason_to_cut()
            if launch.cut:
                return

    def _loads_of_a_search(self) -> Iterator[float]:
        """Yields each load in the light of those before it, from the best one known so far."""
        baseline = self._session.baseline_of(self._target)
        known = (
            points.operating_point_of(self._session, trial, points.SEARCH_STAGES)
            for trial in filter(None, [self.step.trial, baseline])
        )
        start = next((point.load for point in known if point), None)
        while load := load_search.next_load(self._run, self._launch.results, start):
            yield load

    def _check_version(self) -> None:
        ran = (each for each in self._session.launches.values() if each.state == "complete")
        before, now = (
            next((each.version for each in ran if each.version), None),
            self._launch.version,
        )
        if before and now and before != now:
            raise InputError(
                f"the server was release {before} and is now {now}, so old and new results could "
                "not be compared; give --session a new folder"
            )

    @property
    def _baseline_points(self) -> list[points.Point]:
        """Returns the points to stop early by, or none if the launch is measured in any case."""
        trial, baseline = self.step.trial, self._session.baseline_of(self._target)
        is_exempt = (
            trial.is_baseline or trial.pinned or trial.by_operator or self.step.stage != "coarse"
        )
        if is_exempt or baseline is None or self._session.settings.hopeless is None:
            return []
        return points.points_of(self._session, baseline)

    def _reason_to_cut(self) -> str | None:
        hopeless, results = self._session.settings.hopeless, self._launch.results
        if hopeless is None or self.step.stage == "confirm" or self.step.trial.pinned:
            return None
        noise = points.smallest_step(self._session, self._target)
        # One slow reply can put a tail latency far out, and the baseline must show its best.
        slack = 4 * hopeless if self.step.trial.is_baseline else hopeless
        return early_stopping.past_a_limit(
            self._run, results[-1], slack
        ) or early_stopping.far_behind(self._run, results, self._baseline_points, hopeless, noise)

    def _measure(self, server: Server, load: float) -> Steps[None]:
        longest_s = early_stopping.longest_load_s(self._baseline_points, load)

        def warn(cause: str) -> None:
            self._writer.log(f"{cause} in launch {self._launch.id}; measuring again", "warning")

        baseline = self._session.baseline_of(self._target) if self._baseline_points else None
        launches = points.complete_launches(self._session, baseline) if baseline else []
        enough = early_stopping.enough_requests(launches, load)
        report, result = yield from server.measure_undisturbed(load, longest_s, warn, enough)
        metrics, disturbance = result.metrics, result.disturbance
        self._warn_of(report)
        self._launch.results.append(result)
        self._measurements.append(
            Measurement(
                trial_id=self._launch.trial_id,
                stage=self._launch.stage,
                load=load,
                repeat=self._launch.repeat,
                metrics=metrics,
                samples=[metrics[self._run.objective]],
                conditions={"launch": self._launch.id},
                devices=[device.uuid or str(device.index) for device in self._devices],
                disturbance=disturbance,
                requests=report.requests,
            )
        )

    def _warn_of(self, report: LoadReport) -> None:
        for topic, text in load_warnings.warnings_of(self._run.traffic, report).items():
            self._recorder.warn_once(topic, text)
