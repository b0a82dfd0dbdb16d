"""Turns the end of a job into records, and decides whose fault a failure is."""

from collections import Counter

from rocmtune.core.errors import RocmtuneError
from rocmtune.core.io.display import first_line
from rocmtune.core.measure.reported_times import OWN_TIMER
from rocmtune.core.measure.results import JobResult, Report
from rocmtune.core.search import verdict
from rocmtune.core.session.records import Device, FailureKind, Measurement, Target, Trial
from rocmtune.core.session.state import Session
from rocmtune.core.session.store import Writer
from rocmtune.core.session.summary import verdict_text
from rocmtune.core.tuning.kernels import repeats
from rocmtune.core.tuning.kernels.failure_streaks import Breakdown, FailureStreaks, machine_fault_in
from rocmtune.core.tuning.kernels.planner import TimingStep
from rocmtune.core.workers.executor import Devices
from rocmtune.core.workers.jobs import Failure
from rocmtune.core.workers.process import Died, Ending, Raised

_FAILED_STARTS_ALLOWED = 3
# The system may kill a new candidate for the memory that it takes, so that one fails after these.
_OUTSIDE_KILLS_FORGIVEN = 2
# A trial that has run before is not to blame, but after these the session stops.
_OUTSIDE_KILLS_ENDURED = 5


def alpha_of(session: Session) -> float:
    """Returns the risk of a false verdict that each confirmation of this session may take."""
    return verdict.alpha_for(session.settings, len(session.targets))


def _was_timed_in_a_gpus_worker(session: Session, report: Report) -> bool:
    """Returns whether one GPU process took all samples. A command starts a process for each."""
    environment = session.run.environment
    is_a_command = report.conditions.get("timer") == OWN_TIMER
    return environment is not None and environment.kind != "cpu" and not is_a_command


class TrialRecorder:
    """A trial recorder stores the timings, verdicts and failures of a kernel session's jobs."""

    def __init__(self, writer: Writer) -> None:
        self._writer = writer
        self._failed_starts = 0
        self._outside_kills: Counter[int] = Counter()
        self._streaks = FailureStreaks()
        self.suspects: set[int] = set()
        """The last job of these trials failed, perhaps by chance or through another trial. Each is
        next timed alone, and fails if it does so again."""
        self.breakdown: Breakdown | None = None
        """This is set once the machine is found to be at fault. The session must then stop."""

    def requeue_what_the_machine_spoilt(self) -> None:
        """Retries, on resuming, what a full GPU, a full disk or foreign load spoilt."""
        session = self._writer.session
        with self._writer.transaction():
            for trial in session.trials.values():
                if trial.state == "failed" and machine_fault_in(trial.failure or ""):
                    self._acquit(trial)
                elif trial.is_pending and trial.retries:
                    self._streaks.start_with_controls()
            for target in session.targets.values():
                trials = session.trials_of(target)
                # A session that only collects has no confirmation; its timings are its results.
                if session.settings.collect or any("confirm" in t.disturbed for t in trials):
                    for trial in (each for each in trials if each.disturbed):
                        trial.times_disturbed = dict.fromkeys(trial.disturbed, 0)
                        self._writer.save(trial)

    def control_for(self, target: Target, device: Device) -> TimingStep | None:
        """Returns the run of the baseline that a device's streak of failures calls for, if any."""
        baseline = self._writer.session.baseline_of(target)
        if baseline and baseline.state == "complete" and self._streaks.needs_a_control(device):
            return TimingStep("coarse", (baseline,), is_control=True)
        return None

    def record(
        self, target: Target, step: TimingStep, devices: Devices, ending: Ending
    ) -> list[Measurement]:
        """Stores how a job ended, and returns the measurements that it gave."""
        with self._writer.transaction():
            for trial in step.trials:
                if trial.state == "running":
                    trial.state = "queued"
                    self._writer.save(trial)
            if step.is_control:
                self._record_control(devices[0], ending)
            elif isinstance(ending, Died):
                self._record_death(target, step, devices[0], ending)
            elif isinstance(ending, Raised):
                self._record_failed_set_up(target, step, devices[0], ending)
            elif isinstance(ending.value, JobResult):
                self._failed_starts = 0
                return self._record_reports(target, step, devices, ending.value.reports)
        return []

    def fail_trial(
        self, target: Target, trial: Trial, failure: Failure, device: Device | None = None
    ) -> None:
        """Stores a trial's failure. `device` is None for a trial that failed to compile."""
        trial.state, trial.failure_kind, trial.failure = "failed", failure.kind, failure.text
        self._writer.save(trial)
        if trial.is_baseline:
            self.fail_target(target, f"the baseline failed: {failure.text}")
        else:
            headline = first_line(failure.text)
            self._writer.log(f"trial {trial.id} failed ({failure.kind}): {headline}", "warning")
        self._note(self._streaks.note_failure(device, trial, failure))

    def fail_target(self, target: Target, reason: str, kind: FailureKind = "error") -> None:
        target.state, target.failure = "failed", reason
        self._writer.save(target)
        for trial in self._writer.session.trials_of(target):
            if trial.is_baseline and trial.is_pending:
                trial.state, trial.failure_kind, trial.failure = "failed", kind, reason
                self._writer.save(trial)
        headline = first_line(reason)
        self._writer.log(f"{target.name} failed: {headline}", "error")

    def _note(self, breakdown: Breakdown | None) -> None:
        if breakdown:
            self.breakdown = breakdown
            for trial in breakdown.trials:
                self._acquit(trial)

    def _acquit(self, trial: Trial) -> None:
        """Undoes a failure that was not the trial's fault, and its target's with it."""
        if trial.state == "failed":
            trial.state = "complete" if trial.results else "queued"
            trial.failure_kind = trial.failure = None
            trial.retries += 1
        target = self._writer.session.targets[trial.target_id]
        if target.failure:
            target.state, target.failure = "queued", None
        self._writer.save(trial, target)

    def _record_control(self, device: Device, ending: Ending) -> None:
        failure = None
        if isinstance(ending, Died):
            if ending.with_its_node:
                return
            failure = ending.failure
        elif isinstance(ending, Raised):
            failure = Failure(ending.kind, ending.text)
        elif isinstance(ending.value, JobResult):
            failure = ending.value.reports[0].failure
        else:
            return  # It was cancelled.
        if failure:
            self._note(self._streaks.note_failed_control(device, failure))
        else:
            self._streaks.end_streak(device)

    def _gets_a_second_chance(self, trial: Trial, failure: Failure) -> bool:
        """Grants another try to a trial that has run before, unless its result was wrong."""
        if not trial.results or failure.kind == "wrong" or trial.id in self.suspects:
            return False
        self.suspects.add(trial.id)
        self._writer.log(
            f"trial {trial.id}, which has run before, failed and runs once more: "
            + first_line(failure.text),
            "warning",
        )
        return True

    def _record_failed_set_up(
        self, target: Target, step: TimingStep, device: Device, ending: Raised
    ) -> None:
        """Records that the inputs or the reference could not be made, which is no trial's fault."""
        failure = Failure(ending.kind, ending.text)
        baseline = self._writer.session.baseline_of(target) or step.trials[0]
        if not self._gets_a_second_chance(baseline, failure):
            self.fail_target(target, ending.text, ending.kind)
            self._note(self._streaks.note_failure(device, baseline, failure))

    def _record_death(self, target: Target, step: TimingStep, device: Device, death: Died) -> None:
        suspect = step.trials[0]
        if death.with_its_node:
            return
        if death.before_the_job:
            self._failed_starts += not death.from_outside
            if self._failed_starts >= _FAILED_STARTS_ALLOWED:
                raise RocmtuneError(f"workers cannot start: {death.failure.text}")
        elif death.from_outside and (
            suspect.results or self._outside_kills[suspect.id] < _OUTSIDE_KILLS_FORGIVEN
        ):
            self._record_outside_kill(suspect, death)
        elif len(step.trials) == 1 or (step.stage == "confirm" and suspect.id in self.suspects):
            if not self._gets_a_second_chance(suspect, death.failure):
                self.fail_trial(target, suspect, death.failure, device)
        else:
            among = "several candidates" if step.stage == "coarse" else "the finalists"
            self.suspects.update(trial.id for trial in step.trials)
            self._writer.log(f"{target.name}: a worker died among {among}", "warning")
            if step.stage == "confirm":
                # A confirmation cannot be split, so a second death would be put down to the leader.
                self._streaks.ask_for_a_control(device, suspect, death.failure)

    def _record_outside_kill(self, trial: Trial, death: Died) -> None:
        self._outside_kills[trial.id] += 1
        self._writer.log("a worker was killed from outside; its job runs again", "warning")
        if (kills := self._outside_kills[trial.id]) > _OUTSIDE_KILLS_ENDURED:
            self.breakdown = Breakdown(
                f"tuning stopped after {kills} workers in a row were killed from outside while "
                f"timing trial {trial.id}, which has run before. The machine may be short of "
                f"memory. The same command carries on. The last failure was: {death.text}",
                [],
            )

    def _record_reports(
        self, target: Target, step: TimingStep, devices: Devices, reports: list[Report]
    ) -> list[Measurement]:
        measurements = []
        session = self._writer.session
        # One side of a confirmation says nothing without the other.
        is_void = step.stage == "confirm" and any(report.failure for report in reports)
        for report in (each for each in reports if each.failure or not each.uncompiled):
            trial = session.trials[report.trial_id]
            if report.error is not None:
                trial.error = max(report.error, trial.error or 0.0)
            if report.failure:
                if not self._gets_a_second_chance(trial, report.failure):
                    self.fail_trial(target, trial, report.failure, devices[0])
            elif not is_void:
                measurements.append(self._record_timing(trial, step, devices, report))
        if step.stage == "confirm" and not is_void:
            self._record_verdict(target, step, *reports)
        return measurements

    def _record_verdict(
        self, target: Target, step: TimingStep, ours: Report, baseline: Report
    ) -> None:
        session = self._writer.session
        found = verdict.judge(
            ours.trial_id,
            ours.samples,
            baseline.samples,
            alpha=alpha_of(session),
            margin=session.settings.margin,
            repeat=step.repeat,
            maximize=target.maximize,
            placements=ours.placements,
            waits_us=ours.waits_us,
            baseline_waits_us=baseline.waits_us,
        )
        if cause := ours.disturbance or baseline.disturbance:
            found.mark_disturbed(cause)
        elif _was_timed_in_a_gpus_worker(session, ours):
            earlier = session.verdicts.get(ours.trial_id)
            repeats.hold_to_both_rounds(found, earlier, session.settings)
        self._writer.save(found)
        self._writer.log(f"{target.name}: trial {found.trial_id}: {verdict_text(found)}")

    def _record_timing(
        self, trial: Trial, step: TimingStep, devices: Devices, report: Report
    ) -> Measurement:
        self.suspects.discard(trial.id)
        del self._outside_kills[trial.id]
        self._streaks.end_streak(devices[0])
        trial.state, trial.origin = "complete", "measured"
        trial.results[step.stage] = report.metrics
        if step.stage in trial.disturbed:
            # A retake comes on top of the lifetime budget.
            trial.disturbed.remove(step.stage)
        elif step.stage != "confirm":
            trial.bundle = report.bundle
            trial.executions += report.executions
        if report.disturbance:
            trial.mark_disturbed(step.stage)
        measurement = Measurement(
            trial_id=trial.id,
            stage=step.stage,
            repeat=step.repeat,
            metrics=report.metrics,
            samples=report.samples,
            conditions=report.conditions,
            devices=[device.uuid or str(device.index) for device in devices],
            disturbance=report.disturbance,
        )
        self._writer.save(trial, measurement)
        return measurement
