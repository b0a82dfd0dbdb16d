"""Turns the end of a job into records, and decides whose fault a dead worker is."""

from collections import Counter

from rocmtune.core.engine.executor import Devices
from rocmtune.core.engine.planner import Step
from rocmtune.core.errors import RocmtuneError
from rocmtune.core.formats.display import first_line
from rocmtune.core.hardware.other_programs import OtherPrograms
from rocmtune.core.measure.child import Died, Ending, Raised
from rocmtune.core.measure.contracts import Failure
from rocmtune.core.measure.jobs import JobResult, Report
from rocmtune.core.search import verdict
from rocmtune.core.session.records import FailureKind, Measurement, Target, Trial
from rocmtune.core.session.state import Session
from rocmtune.core.session.store import Writer
from rocmtune.core.session.summary import verdict_text

_FAILED_STARTS_ALLOWED = 3
_OUTSIDE_KILLS_FORGIVEN = 2


def alpha_of(session: Session) -> float:
    return verdict.alpha_for(session.settings, len(session.targets))


class Recorder:
    def __init__(self, writer: Writer) -> None:
        self._writer = writer
        self._failed_starts = 0
        self._others = OtherPrograms()
        self._outside_kills: Counter[int] = Counter()
        self.suspects: set[int] = set()
        """Trials that were timed together when a worker died. Each is next timed alone."""

    def record(
        self, target: Target, step: Step, devices: Devices, ending: Ending
    ) -> list[Measurement]:
        with self._writer.transaction():
            for trial in step.trials:
                if trial.state == "running":
                    trial.state = "queued"
                    self._writer.save(trial)
            if isinstance(ending, Died):
                self._record_death(target, step, ending)
            elif isinstance(ending, Raised):
                self.fail_target(target, ending.text, ending.kind)
            elif isinstance(ending.value, JobResult):
                self._failed_starts = 0
                return self._record_reports(target, step, devices, ending.value.reports)
        return []

    def fail_trial(self, target: Target, trial: Trial, failure: Failure) -> None:
        trial.state, trial.failure_kind, trial.failure = "failed", failure.kind, failure.text
        self._writer.save(trial)
        if trial.is_baseline:
            self.fail_target(target, f"the baseline failed: {failure.text}")
        else:
            headline = first_line(failure.text)
            self._writer.log(f"trial {trial.id} failed ({failure.kind}): {headline}", "warning")

    def fail_target(self, target: Target, reason: str, kind: FailureKind = "error") -> None:
        target.state, target.failure = "failed", reason
        self._writer.save(target)
        for trial in self._writer.session.trials_of(target):
            if trial.is_baseline and trial.is_pending:
                trial.state, trial.failure_kind, trial.failure = "failed", kind, reason
                self._writer.save(trial)
        headline = first_line(reason)
        self._writer.log(f"{target.name} failed: {headline}", "error")

    def _record_death(self, target: Target, step: Step, death: Died) -> None:
        suspect = step.trials[0]
        if death.with_its_node:
            return
        if death.before_the_job:
            self._failed_starts += not death.from_outside
            if self._failed_starts >= _FAILED_STARTS_ALLOWED:
                raise RocmtuneError(f"workers cannot start: {death.failure.text}")
        elif death.from_outside and self._outside_kills[suspect.id] < _OUTSIDE_KILLS_FORGIVEN:
            self._outside_kills[suspect.id] += 1
            self._writer.log("a worker was killed from outside; its job runs again", "warning")
        elif len(step.trials) == 1 or (step.stage == "confirm" and suspect.id in self.suspects):
            self.fail_trial(target, suspect, death.failure)
        else:
            among = "several candidates" if step.stage == "coarse" else "the finalists"
            self.suspects.update(trial.id for trial in step.trials)
            self._writer.log(f"{target.name}: a worker died among {among}", "warning")

    def _record_reports(
        self, target: Target, step: Step, devices: Devices, reports: list[Report]
    ) -> list[Measurement]:
        measurements = []
        session = self._writer.session
        # One side of a confirmation says nothing without the other.
        is_void = step.stage == "confirm" and any(report.failure for report in reports)
        for report in reports:
            trial = session.trials[report.trial_id]
            if report.error is not None:
                trial.error = max(report.error, trial.error or 0.0)
            if report.failure:
                self.fail_trial(target, trial, report.failure)
            elif not is_void:
                measurements.append(self._record_timing(trial, step, devices, report))
        if step.stage == "confirm" and not is_void:
            challenger, baseline = reports
            found = verdict.judge(
                challenger.trial_id,
                challenger.samples,
                baseline.samples,
                alpha=alpha_of(session),
                margin=session.settings.margin,
                repeat=step.repeat,
                maximize=target.maximize,
                placements=challenger.placements,
            )
            environment = session.run.environment
            if environment and environment.kind == "cpu" and self._others.kept_the_cpu_busy():
                found.note = "but other programs kept the CPU busy"
            self._writer.save(found)
            self._writer.log(f"{target.name}: trial {found.trial_id}: {verdict_text(found)}")
        return measurements

    def _record_timing(
        self, trial: Trial, step: Step, devices: Devices, report: Report
    ) -> Measurement:
        self.suspects.discard(trial.id)
        trial.state, trial.origin = "complete", "measured"
        trial.results[step.stage] = report.metrics
        if step.stage in trial.disturbed:
            # A retake comes on top of the lifetime budget.
            trial.disturbed.remove(step.stage)
        elif step.stage != "confirm":
            trial.bundle = report.bundle
            trial.executions += report.executions
        measurement = Measurement(
            trial_id=trial.id,
            stage=step.stage,
            repeat=step.repeat,
            metrics=report.metrics,
            samples=report.samples,
            conditions=report.conditions,
            devices=[device.uuid or str(device.index) for device in devices],
        )
        self._writer.save(trial, measurement)
        return measurement
