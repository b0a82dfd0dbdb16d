"""Turns a launch's end into records and events, and a confirmation's launches into a verdict."""

from collections.abc import Sequence

from rocmtune.core.client import retry
from rocmtune.core.io.display import counted, first_line
from rocmtune.core.serving.command import ServerCommand
from rocmtune.core.session import points
from rocmtune.core.session.records import FailureKind, Launch, Measurement, Target, Trial
from rocmtune.core.session.store import Writer
from rocmtune.core.session.summary import verdict_text
from rocmtune.core.tuning.kernels.planner import waiting_trials
from rocmtune.core.tuning.server import (
    answer_checks,
    baseline_reading,
    budget,
    descriptions,
    launch_failures,
    mutation,
    trimming,
)
from rocmtune.core.tuning.server.launch_failures import MemoryFailures
from rocmtune.core.tuning.server.planner import EndSearchStep, JudgeStep, TrimStep

_FAILURE_KINDS: dict[str | None, FailureKind] = {
    **dict.fromkeys(("no room", "out of memory", "occupied"), "memory"),
    **dict.fromkeys(("timeout", "slow"), "timeout"),
    **dict.fromkeys(("fault", "other", "killed"), "crash"),
}


class LaunchRecorder:
    """A launch recorder stores what a server search's steps have found, and logs it."""

    def __init__(self, writer: Writer) -> None:
        self._writer, self._session = writer, writer.session
        self._warned_of: set[str] = set()

    def warn_once(self, topic: str, text: str) -> None:
        if topic not in self._warned_of:
            self._warned_of.add(topic)
            self._writer.log(text, "warning")

    def note_once(self, text: str) -> None:
        if text not in self._warned_of:
            self._warned_of.add(text)
            self._writer.log(text)

    def note_the_bottlenecks(self, target: Target) -> None:
        """Logs what limits the baseline, unless that has been said in the same words."""
        if reading := baseline_reading.text_of(self._session, target):
            self.note_once(reading)

    def begin(self, launch: Launch, trial: Trial) -> None:
        if trial.is_pending:
            trial.state = "running"
        self._writer.save(trial, launch)

    def finish(self, target: Target, launch: Launch, measurements: Sequence[Measurement]) -> None:
        """Stores how a launch ended and what follows for its trial, in one transaction."""
        trial = self._session.trials[launch.trial_id]
        with self._writer.transaction():
            self._writer.save(launch)
            if launch.state == "complete":
                self._complete(target, trial, launch)
                self._writer.save(*measurements)
                answer_checks.judge(self._writer, target)
            elif launch.state == "failed":
                self._fail(target, trial, launch)
            if trial.state == "running":
                trial.state = "queued"
                self._writer.save(trial)
            is_news = launch.stage == "coarse" and launch.state != "cancelled"
            if is_news and self._session.settings.strategy == "mutate":
                self._log_decision(target, trial)

    def end_search(self, target: Target, step: EndSearchStep) -> None:
        target.search_ended_by = step.by
        skipped = [t for t in waiting_trials(self._session, target) if t.state != "running"]
        for trial in skipped:
            trial.state = "skipped"
        why = {
            "time": "the time left could not both try another setting and prove a gain",
            "front": f"{self._session.settings.patience} trials have not moved the front",
        }
        with self._writer.transaction():
            self._writer.save(target, *skipped)
            self._writer.log(f"the search ends here: {why[step.by]}")

    def judge(self, step: JudgeStep) -> None:
        session, verdict = self._session, step.verdict
        verdict.accuracy = step.trial.accuracy
        with self._writer.transaction():
            self._writer.save(verdict)
            self._writer.log(f"trial {verdict.trial_id} is {verdict_text(verdict)}")
            for line in descriptions.sides_of(session, verdict):
                self._writer.log(line)

    def trim(self, target: Target, step: TrimStep) -> None:
        """Adds the trial that the trimming needs next, or else records where it has ended."""
        leader, kept = step.leader, step.trimming.kept
        command = ServerCommand(points.server_of(target))
        params = step.trimming.new_params or kept.params
        left = command.changes(params)
        gone = command.describe(
            {n: v for n, v in leader.params.items() if n not in left}, with_implied=False
        )
        if step.trimming.new_params:
            reason = f"trial {leader.id} without {gone}, to see whether that matters"
            trial = Trial(
                target_id=target.id,
                provider=leader.provider,
                params=params,
                trimmed_from=leader.id,
                reason=reason,
            )
            self._writer.save(trial)
            self._writer.log(f"trial {trial.id} is {reason}")
            return
        leader.trimmed_to = kept.id
        with self._writer.transaction():
            self._writer.save(leader)
            if kept is not leader:
                self._writer.log(
                    f"trial {leader.id} gains nothing that can be shown from {gone}, so trial "
                    f"{kept.id} is confirmed in its place"
                )

    def report_idle_settings(self, target: Target) -> None:
        """Warns of each setting that seems to have no effect under this load."""
        names, bound = trimming.settings_without_effect(self._session, target)
        command = ServerCommand(points.server_of(target))
        for name in names:
            self._writer.log(
                f"{command.label(name)} seems to have no effect under this load: wherever it alone "
                f"changed, no figure moved by more than {bound:.1%}",
                "warning",
            )

    def _complete(self, target: Target, trial: Trial, launch: Launch) -> None:
        if launch.stage == "score":
            return
        run = points.server_of(target)
        point = points.operating_point(points.pooled(run, [launch]), run.objective)
        assert point is not None
        trial.state, trial.results[launch.stage] = "complete", point.metrics
        if launch.answers and not trial.is_gated:
            trial.answers = None  # The latest answers are the ones that are judged.
        self._writer.save(trial)
        cut = f"; cut short: {launch.cut}" if launch.cut else ""
        figures = descriptions.point_text(self._session, point)
        self._writer.log(f"{descriptions.launch_text(self._session, launch)}: {figures}{cut}")
        if trial.is_baseline and launch.stage == "coarse":
            highest = max(result.load for result in launch.results)
            is_at_the_top = point.meets_limits and point.load == highest
            is_at_the_top &= not (launch.cut or run.traffic.finds_its_load)
            if is_at_the_top and points.is_held_by_the_rate(run, point):
                self.warn_once(
                    "rate",
                    "the baseline keeps up with the highest rate, so no throughput can be gained; "
                    "add higher rates, or make tok_s_per_user the objective",
                )
            if not launch.repeat:
                self.note_the_bottlenecks(target)
            noise = budget.noise_text(self._session, target)
            self._writer.log(noise or budget.Budget.of(self._session, target).text())

    def _fail(self, target: Target, trial: Trial, launch: Launch) -> None:
        headline = first_line(launch.failure)
        what = descriptions.launch_text(self._session, launch)
        if launch_failures.trial_deserves_another_try(self._session, trial):
            self._writer.log(f"{what} failed, and is launched again: {headline}", "warning")
            return
        if not (trial.is_baseline and trial.state == "complete"):
            trial.state, trial.failure = "failed", launch.failure
            trial.failure_kind = _FAILURE_KINDS.get(launch.cause, "error")
            self._writer.save(trial)
        if trial.is_baseline:
            self._stop(target, launch)
            return
        self._writer.log(f"{what} failed: {headline}", "warning")
        command = ServerCommand(points.server_of(target))
        if trial.id in MemoryFailures(self._session, target, command).trial_ids:
            self._writer.log(f"nothing that asks as much memory as trial {trial.id} will be tried")

    def _stop(self, target: Target, launch: Launch) -> None:
        """Fails the target for its baseline's failure, and requeues the latest failed trials."""
        session = self._session
        failures = launch_failures.latest_failures(list(session.launches.values()))
        victims = {each.trial_id: session.trials[each.trial_id] for each in failures}
        for trial in victims.values():
            if trial.state == "failed" and not trial.is_baseline:
                retry.requeue(self._writer, trial)
        for each in failures:
            each.state = "cancelled"
        others = len(victims) - 1
        again = (
            f"; {counted(others, 'trial')} that failed just before it will run again on resuming"
            if others
            else ""
        )
        target.state, target.failure = "failed", f"the baseline failed: {launch.failure}"
        self._writer.save(target, *failures)
        self._writer.log(f"the baseline failed: {first_line(launch.failure)}{again}", "error")

    def _log_decision(self, target: Target, trial: Trial) -> None:
        for decision in mutation.decisions(self._session, target):
            if decision.trial is trial:
                verb = "kept" if decision.is_kept else "discarded"
                self._writer.log(f"{verb} trial {trial.id}: {decision.reason}")
