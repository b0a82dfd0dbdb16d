"""Carries out one launch: starts a trial's server, sweeps its loads, ends it, and records it."""

import contextlib
from collections.abc import Callable, Iterator

from rocmtune.core.errors import InputError, RocmtuneError
from rocmtune.core.io.display import first_line
from rocmtune.core.serving import logs
from rocmtune.core.serving.command import ServerCommand
from rocmtune.core.serving.live_channel import ChannelError
from rocmtune.core.serving.load import load_search, load_warnings
from rocmtune.core.serving.load.jobs import LoadReport
from rocmtune.core.session import points
from rocmtune.core.session.records import Launch, Measurement, Trial
from rocmtune.core.session.store import Writer
from rocmtune.core.tuning.server import (
    answer_checks,
    early_stopping,
    gate_checks,
    live_trials,
    scoring,
)
from rocmtune.core.tuning.server.lifecycle import LaunchError, Server, Steps
from rocmtune.core.tuning.server.live_trials import Host
from rocmtune.core.tuning.server.passes import Passes
from rocmtune.core.tuning.server.planner import LaunchStep
from rocmtune.core.tuning.server.pool import ServerPool
from rocmtune.core.tuning.server.profiling import BaselineProfile, counting_settings
from rocmtune.core.tuning.server.recorder import LaunchRecorder
from rocmtune.core.workers.executor import Devices
from rocmtune.core.workers.jobs import Cancelled

_LOG_LINES_STORED = 40
# Neighbours share ports, cores and the host's memory, but no GPU.
_OWN_FAULTS = ("no room", "out of memory", "fault", "capacity")


class Launcher:
    """A launcher carries out one launch of a search, on GPUs that its scheduler has leased.

    After the launch's own trial, its server may measure others that differ only in live settings.
    Each of those has a record of its own, and `step` is the one that is being measured.
    """

    def __init__(
        self,
        writer: Writer,
        recorder: LaunchRecorder,
        step: LaunchStep,
        pool: ServerPool,
        devices: Devices,
        now: Callable[[], float],
    ) -> None:
        self._pool, self._devices, self._now = pool, devices, now
        self.is_stopping = self.has_had_neighbours = self.must_run_alone = False
        self._writer, self._session, self._recorder = writer, writer.session, recorder
        self._target = self._session.targets[step.trial.target_id]
        self._run = points.server_of(self._target)
        self._command = ServerCommand(self._run)
        self._host: Host | None = None
        self._problem: RocmtuneError | None = None
        self._may_host = (
            step.stage == "coarse"
            and live_trials.is_in_use(self._session, self._command)
            and not live_trials.needs_a_plain_launch(self._session, step.trial)
        )
        self._profile = BaselineProfile.if_due(writer, self._command, step.trial)
        self._counting = counting_settings(self._session, self._command, step.trial)
        self._turn_to(step)

    def can_take(self, trial: Trial) -> bool:
        """Returns whether its running server can be changed into this trial's."""
        return bool(self._may_host and self._host and self._host.values_for(trial.params))

    def run(self, next_in: Callable[[Host], LaunchStep | None]) -> Steps[None]:
        """Runs the launch to its end, and records it also if it fails or is cancelled.

        `next_in` gives the trial that the running server measures next, if there is one.
        """
        first, trial = self._launch, self.step.trial
        self._recorder.begin(first, trial)
        log = logs.path_of(self._session.folder, first)
        instruments = self._counting | (self._profile.settings() if self._profile else {})
        with contextlib.ExitStack() as cleanup:
            if self._profile:
                cleanup.callback(self._profile.close)
            try:
                launching = self._pool.launch(
                    trial.params,
                    self._devices,
                    log,
                    with_a_channel=self._may_host,
                    instruments=instruments,
                )
                server = cleanup.enter_context(launching)
            except RocmtuneError:
                first.state, first.activity = "cancelled", "ended"
                self._recorder.finish(self._target, first, [])
                raise
            yield from self._run_the_step(server)
            while (host := self._as_a_host(server)) and (step := next_in(host)):
                self._launch.activity = "ended"
                self._writer.save(self._launch)
                self._turn_to(step)
                self._recorder.begin(self._launch, step.trial)
                yield from self._run_the_step(server)
            self._may_host = False
            if self._profile and first.state == "complete":
                yield from self._aside(self._profile.record(server, first, log), "being profiled")
            held = yield from server.end(lambda: self.is_stopping)
            if self._profile:
                yield from self._aside(self._profile.add_to(first), "reading its profile")
                self._recorder.note_the_bottlenecks(self._target)
        launch = self._launch
        launch.memory_returned = (
            held is None if server.sensors.knows_memory and not self.is_stopping else None
        )
        launch.wall_s, launch.activity = self._now() - self._started_at, "ended"
        self._writer.save(launch)
        if held:
            raise RocmtuneError(
                f"GPU memory has not come back after launch {first.id}: {held}. Later launches "
                "would fail through no fault of theirs; free it, and the same command carries on"
            )
        if self._problem:
            raise self._problem

    def _aside(self, steps: Steps[None], activity: str) -> Steps[None]:
        """Runs steps that a recorded launch can do without, and keeps them out of its time."""
        started_at, self._launch.activity = self._now(), activity
        self._writer.save(self._launch)
        with contextlib.closing(steps):
            for _ in steps:
                if self.is_stopping or self._session.run.paused:
                    break
                yield
        self._started_at += self._now() - started_at

    def _turn_to(self, step: LaunchStep) -> None:
        self.step, self.is_ending, self._started_at = step, False, self._now()
        self._measurements: list[Measurement] = []
        self._launch = Launch(
            trial_id=step.trial.id,
            stage=step.stage,
            repeat=step.repeat,
            rival_id=step.rival.id if step.rival else None,
            gpus=len(self._devices),
            host_id=self._host.launch.id if self._host else None,
            has_plug_in=self._may_host,
        )

    def _run_the_step(self, server: Server) -> Steps[None]:
        launch = self._launch
        launch.command = server.argv
        try:
            yield from self._change(server, self._host) if self._host else self._start(server)
            yield from self._sweep(server)
            if self._host:
                server.live_settings()  # Its steps must have kept to the new limits.
            # Few launches answer, so that time is kept out of what a launch is said to take.
            asking_s = yield from self._ask_for_answers(server)
            self._started_at += asking_s
            launch.state = "complete"
        except Cancelled:
            launch.state = "cancelled"
        except (LaunchError, ChannelError) as error:
            self._note_a_failure(error)
        except RocmtuneError as error:
            launch.state, self._problem = "cancelled", error
        # Recorded before the server is ended, so that a kill meanwhile loses no result.
        self.is_ending, launch.activity = True, "ending"
        launch.wall_s = self._now() - self._started_at
        launch.log_tail = logs.tail(self._session.folder, launch, _LOG_LINES_STORED)
        self._recorder.finish(self._target, launch, self._measurements)

    def _note_a_failure(self, error: LaunchError | ChannelError) -> None:
        launch, headline = self._launch, first_line(str(error))
        launch.state, launch.failure = "cancelled", str(error)
        if self._host or isinstance(error, ChannelError):
            # The change may be to blame, and not the settings.
            self._writer.log(
                f"trial {launch.trial_id} gets a launch of its own, as it could not be measured in "
                f"the server of launch {launch.host_id}: {headline}",
                "warning",
            )
            return
        if (self._profile or self._counting) and error.cause not in _OWN_FAULTS:
            added = "profiler" if self._profile else "counters"
            self._writer.log(f"the baseline runs again without its {added}: {headline}", "warning")
            return
        launch.cause = error.cause
        if self.has_had_neighbours and error.cause not in _OWN_FAULTS:
            self.must_run_alone = True
            self._writer.log(
                f"launch {launch.id} failed beside other servers, so it runs again alone: "
                f"{headline}",
                "warning",
            )
        else:
            launch.state = "failed"

    def _as_a_host(self, server: Server) -> Host | None:
        """Returns the server as a host for more trials, if it can be trusted with them."""
        launch, trial = self._launch, self.step.trial
        if not self._may_host or launch.state != "complete" or trial.state != "complete":
            return None
        if self._host is None:
            try:
                found = server.live_settings()
            except ChannelError as error:
                text = f"each trial needs a launch, as the server cannot change live: {error}"
                self._recorder.note_once(text)
                return None
            launch.live_settings = live_trials.changeable(self._command, trial.params, found)
            self._writer.save(launch)
            self._host = Host(self._command, launch, trial.params, found)
        return self._host if self._host.launch.live_settings else None

    def _start(self, server: Server) -> Steps[None]:
        launch, started_at = self._launch, self._now()
        self._writer.save(launch)
        endpoint = yield from server.wait_for_a_token()
        launch.start_s, launch.version = self._now() - started_at, endpoint.version
        launch.gpus = server.gpus
        self._check_version()

    def _change(self, server: Server, host: Host) -> Steps[None]:
        launch = self._launch
        launch.version, launch.gpus = host.launch.version, server.gpus
        launch.activity = "changing the running server"
        self._writer.save(launch)
        yield from server.change(host.values_for(self.step.trial.params) or {})

    def _ask_for_answers(self, server: Server) -> Steps[float]:
        """Asks the fixed prompts and runs the gate where they are due, and returns the seconds."""
        launch, started_at = self._launch, self._now()
        if answer_checks.is_to_be_asked(self._session, self.step.trial, launch):
            launch.activity = "answering the fixed prompts"
            self._writer.save(launch)
            launch.answers = yield from server.answer(self._run.traffic.loads)
        if gate_checks.is_to_be_scored(self._session, self.step.trial, launch):
            launch.activity = "running the accuracy gate"
            self._writer.save(launch)
            baseline = gate_checks.baseline_score(self._session)
            launch.score = yield from scoring.score(self._writer, server, baseline)
        return self._now() - started_at

    def _sweep(self, server: Server) -> Steps[None]:
        launch = self._launch
        is_a_search = self._run.traffic.finds_its_load and launch.stage in points.SEARCH_STAGES
        for load in self._loads_of_a_search() if is_a_search else self._loads_of_the_step():
            launch.activity = f"measuring at {self._run.traffic.load_text(load)}"
            self._writer.save(launch)
            try:
                yield from self._measure(server, load)
            except LaunchError as error:
                if error.cause != "slow" or not launch.results:
                    raise
                launch.cut = f"{error}, several times the baseline's time"
                self._may_host = False  # It is still busy with that load.
                return

    def _loads_of_the_step(self) -> Iterator[float]:
        """Yields its loads until the sweep is cut, then lower ones until one meets the limits."""
        launch, loads = self._launch, self.step.loads
        for load in loads:
            yield load
            if load != loads[-1] and (reason := self._reason_to_cut()):
                launch.cut = reason
                break
        for load in self.step.lower_loads:
            if any(point.meets_limits for point in points.pooled(self._run, [launch])):
                return
            yield load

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
        passes = Passes(self._session, server, warn)
        report, result = yield from passes.measure(load, longest_s, enough)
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
