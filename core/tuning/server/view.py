"""The view of a session that tunes a server's settings."""

import dataclasses
import shlex
from typing import Literal

from rocmtune.core.errors import RocmtuneError
from rocmtune.core.io import markdown
from rocmtune.core.io.display import as_table, duration_text, first_line, number_text, shortened
from rocmtune.core.planning.scatter import with_forecast
from rocmtune.core.profiles import headroom
from rocmtune.core.serving import logs
from rocmtune.core.serving.adapters import TEMPLATE
from rocmtune.core.serving.command import ServerCommand
from rocmtune.core.session import points, ranking
from rocmtune.core.session.points import Point
from rocmtune.core.session.ranking import Leaderboard
from rocmtune.core.session.records import Metrics, Target, Trial
from rocmtune.core.session.scatter import Scatter, TrialResult, Wanted, dots_of, limit_on
from rocmtune.core.session.server_run import OBJECTIVES
from rocmtune.core.session.state import Session
from rocmtune.core.session.summary import hardware_text
from rocmtune.core.tuning.output_format import free_name
from rocmtune.core.tuning.server import baseline_reading, budget, descriptions
from rocmtune.core.tuning.view import (
    PLAY_HINT,
    Headline,
    Pair,
    Remark,
    Rows,
    Section,
    SideBySide,
    View,
    gain_words,
)

_LATENCIES = ("ttft_mean_ms", "ttft_p99_ms", "tpot_mean_ms", "itl_p99_ms", "e2e_mean_ms")


class ServerView(View):
    """This view shows one server, whose trials are ranked within its latency limits."""

    @property
    def target(self) -> Target:
        target = self.session.server_target
        assert target is not None
        return target

    @property
    def leaderboard(self) -> Leaderboard:
        return self.leaderboards.of(self.target)

    def subject(self) -> str:
        return self.target.name

    def outcome(self) -> str:
        return descriptions.outcome_text(self.session, self.leaderboard)

    def progress(self) -> float | None:
        # As one phase among others, the search says nothing of when the session ends.
        if self.session.phases or (limit := self.session.settings.trial_limit) is None:
            return None
        plan = budget.Budget.of(self.session, self.target)
        trials = min(limit, plan.space_size or limit) - 1
        launches = trials + plan.baseline_repeats + plan.relaunches + plan.confirming_launches
        return min(len(self.session.launches) / launches, 0.99) if plan.is_measured else None

    def activity(self) -> str:
        launch = descriptions.activity_text(self.session)
        return launch or descriptions.progress_text(self.session, self.leaderboard)

    def headline(self) -> Headline:
        session, target = self.session, self.target
        if any(launch.state == "complete" for launch in session.launches.values()):
            outlook = budget.noise_text(session, target)
        else:
            outlook = budget.Budget.of(session, target).text()
        leaderboard, run = self.leaderboard, points.server_of(target)
        is_proven = leaderboard.outcome == "faster" and leaderboard.best is leaderboard.challenger
        how_sure = f"; that range is {100 * session.settings.confidence:g}% sure"
        can_export = leaderboard.replacement and not session.engine_pid
        remarks = {
            "Now": descriptions.activity_text(session),
            "Limits": run.limits_text,
            "Baseline": self._bottlenecks_text(),
            "Outlook": None if is_proven else outlook,
            "Next": f"e exports its launch script; {PLAY_HINT}" if can_export else None,
            **self._what_is_measured(),
        }
        return Headline(
            progress=f"{descriptions.progress_text(session, leaderboard)}, {self.clock_text()}",
            hardware=hardware_text(session.run.environment) if points.has_command(target) else "",
            subject=self._title(),
            outcome=self.outcome() + (how_sure if is_proven else ""),
            verdict="failed" if target.failure else leaderboard.outcome,
            gain=gain_words(leaderboard.confirmed_speedup) if is_proven else None,
            remarks=[Remark(label, text) for label, text in remarks.items() if text],
        )

    def _title(self) -> str:
        """Names the server and its model. A remark gives the lengths that the target's name has."""
        run = points.server_of(self.target)
        name = self.target.name.removesuffix(f" {run.traffic.lengths_text}")
        if not run.command:
            return name
        adapter, model = ServerCommand(run).adapter, name.removeprefix(run.framework).strip()
        server = "Your command" if adapter is TEMPLATE else adapter.title
        return f"{server} serving {model}" if model else server

    def _what_is_measured(self) -> dict[str, str | None]:
        profile = self.session.profile
        return {
            "Time in": headroom.categories_text(profile) if profile else None,
            "Load": points.server_of(self.target).traffic.text,
            "Weights": descriptions.weights_text(self.session),
        }

    def _bottlenecks_text(self) -> str:
        findings = baseline_reading.of(self.session, self.target).findings
        return f"is limited: {'; '.join(each.text for each in findings)}" if findings else ""

    def _load_lines(self) -> list[str | None]:
        return [f"load: {points.server_of(self.target).traffic.text}", self._weights_line()]

    def _weights_line(self) -> str | None:
        weights = descriptions.weights_text(self.session)
        return weights and f"weights: {weights}"

    def status_text(self) -> str:
        session, target, leaderboard = self.session, self.target, self.leaderboard
        where = (
            f" on {hardware_text(session.run.environment)}" if points.has_command(target) else ""
        )
        limits = points.server_of(target).limits_text
        closing = [
            f"{session.state}{where}: {target.name}, "
            f"{descriptions.progress_text(session, leaderboard)}, "
            f"{duration_text(session.run.elapsed_s)}",
            *self._load_lines(),
            limits and f"limits: {limits}",
            descriptions.activity_text(session),
            baseline_reading.text_of(session, target),
            budget.noise_text(session, target),
            *descriptions.gate_lines(session, leaderboard),
            *descriptions.sides_of(session, leaderboard.verdict),
            self.outcome(),
            session.run.failure or session.run.refusal,
        ]
        return "\n".join([*as_table(self.trial_table()), "", *filter(None, closing)])

    def status_json(self) -> dict[str, object]:
        session, target, leaderboard = self.session, self.target, self.leaderboard
        noise = points.noise_of(session, target)
        server = {
            "outcome": descriptions.outcome_text(session, leaderboard),
            "best_trial": leaderboard.best and leaderboard.best.id,
            "verdict": leaderboard.verdict and dataclasses.asdict(leaderboard.verdict),
            "accuracy": [
                {"trial": trial.id, **dataclasses.asdict(trial.accuracy)}
                for trial in session.trials_of(target)
                if trial.accuracy
            ],
            "bottlenecks": [
                *map(dataclasses.asdict, baseline_reading.of(session, target).findings)
            ],
            "launches": session.launch_count,
            "activity": descriptions.activity_text(session),
            "noise": noise and noise.relative_sd,
            "detectable_gain": noise and budget.detectable_gain(session, target, noise.relative_sd),
            "front": [
                {"trial": point.trial_id, "load": point.load, **point.metrics}
                for point in points.front_of(session, target)
            ],
        }
        return super().status_json() | {"server": server}

    def trial_table(self) -> Rows:
        """Returns a row for each trial, with the one that is exported first."""
        session, run = self.session, points.server_of(self.target)
        shown = [*reversed(points.axes_of(run)), *descriptions.latency_metrics(run)]

        def row(trial: Trial) -> list[str]:
            point = points.shown_point_of(session, trial)
            settings = descriptions.settings_text(session, trial)
            return [
                f"*{trial.id}" if trial.pinned else str(trial.id),
                descriptions.stage_of(session, trial),
                f"{point.load:g}" if point else "",
                *(number_text(point.metrics.get(metric)) if point else "" for metric in shown),
                descriptions.gain_text(session, trial),
                ": ".join(filter(None, [settings, shortened(first_line(trial.failure), 90)])),
            ]

        labels = [descriptions.label_of(session, metric) for metric in shown]
        header = ["trial", "state", "load", *labels, "gain", "settings"]
        return [header, *map(row, descriptions.listed_trials(session, self.leaderboard))]

    def findings(self) -> list[Section]:
        # The console starts sooner without the exports.
        from rocmtune.core.tuning.server import script

        session, target, leaderboard = self.session, self.target, self.leaderboard
        lines = [
            self.outcome(),
            *descriptions.sides_of(session, leaderboard.verdict),
            *descriptions.gate_lines(session, leaderboard),
            baseline_reading.text_of(session, target),
            budget.noise_text(session, target),
        ]
        if leaderboard.replacement:
            how = markdown.code(script.script_of(session, target, leaderboard.replacement))
        else:
            how = "Nothing is proven faster or pinned, so keep the command that you run today."
        return [
            Section("", markdown.bullets(lines)),
            *self._search_sections(are_trials_in_the_summary=True),
            Section("How to apply", how),
        ]

    def conditions(self) -> list[str | None]:
        session, run = self.session, points.server_of(self.target)
        command = ServerCommand(run)
        versions = [each.version for each in session.launches.values()]
        versions += [each.version for each in session.checks.values()]
        version = next(filter(None, versions), None)
        return [
            version and f"{command.adapter.title} {version}",
            f"baseline: {command.deployed({}).as_text()}" if run.command else None,
            *self._load_lines(),
            run.limits_text and f"limits: {run.limits_text}",
            f"accuracy gate: {run.accuracy.text}" if run.accuracy else None,
        ]

    def scatter(self, leaderboard: Leaderboard, wanted: Wanted = (None, None)) -> Scatter:
        session, target = self.session, leaderboard.target
        run = points.server_of(target)
        usual = points.axes_of(run)
        candidates = {(p.trial_id, p.load) for p in points.candidate_points(session, target)}
        results = [
            TrialResult(
                trial,
                point.metrics,
                f"trial {trial.id}, {run.traffic.load_text(point.load)}",
                point.load,
                point.meets_limits,
                (trial.id, point.load) in candidates,
            )
            for trial in session.trials_of(target)
            if not session.is_pruned(trial)
            for point in points.shown_points_of(session, trial)
        ]
        axes = wanted[0] or usual[0], wanted[1] or usual[1]
        known = {name for result in results for name in result.metrics} | {*axes, *usual}
        offered = [usual[0], *run.limits_ms, *_LATENCIES, *OBJECTIVES]
        labels = {name: descriptions.label_of(session, name) for name in offered if name in known}
        limits = limit_on(run.limits_ms, axes[0]), limit_on(run.limits_ms, axes[1])
        measured = Scatter(axes, labels, dots_of(results, axes), limits)
        return with_forecast(measured, session.forecast)

    def beside(self, other: Session) -> SideBySide:
        theirs, run = ServerView(other), points.server_of(self.target)
        differing = run.differences_from(points.server_of(theirs.target))
        differences = [f"the {name} differs" for name in differing]
        versions = [
            next((each.version for each in session.launches.values() if each.version), None)
            for session in (self.session, other)
        ]
        if versions[0] != versions[1]:
            differences.append(f"the server was {versions[0]}, is {versions[1]}")
        today_a, tuned_a, winner_a = _before_and_after(self)
        today_b, tuned_b, winner_b = _before_and_after(theirs)
        pairs = [
            Pair(
                descriptions.label_of(self.session, metric),
                baselines=(today_a.get(metric), today_b.get(metric)),
                bests=(tuned_a.get(metric), tuned_b.get(metric)),
                winners=(winner_a, winner_b),
                is_a_time=False,
                is_maximized=points.is_maximized(metric),
            )
            for metric in dict.fromkeys([*self.objectives(), *descriptions.latency_metrics(run)])
        ]
        return SideBySide(pairs, pairs[:1], differences)

    def objectives(self) -> dict[str, Literal["minimize", "maximize"]]:
        return dict.fromkeys(reversed(points.axes_of(points.server_of(self.target))), "maximize")

    def operating_point(self, trial: Trial) -> Point | None:
        return points.operating_point_of(self.session, trial)

    def news(self) -> dict[str, str]:
        session, leaderboard = self.session, self.leaderboard
        if leaderboard.challenger and leaderboard.outcome == "faster":
            settings = descriptions.settings_text(session, leaderboard.challenger)
            text = f"{descriptions.outcome_text(session, leaderboard)}: {settings}"
            sides = descriptions.sides_of(session, leaderboard.verdict)
            return {f"proven {leaderboard.challenger.id}": "\n".join([text, *sides])}
        leader = next(iter(leaderboard.ranked), None)
        if leader is None or not ranking.is_ahead(session, leader) or leader.id in session.verdicts:
            return {}
        gain = descriptions.gain_of(session, leader)
        if gain and gain[0] - 1 <= points.smallest_step(session, self.target):
            return {}
        how_much = f", {gain[0]:.2f}x the baseline" if gain else ""
        settings = descriptions.settings_text(session, leader)
        text = f"new best, unconfirmed{how_much}: trial {leader.id}, {settings}"
        return {f"leads {leader.id}": text}

    def next_step(self) -> str | None:
        session = self.session
        if failure := self.target.failure:
            log = logs.path_of(session.folder, next(reversed(session.launches.values())))
            raise RocmtuneError(f"{first_line(failure)}; see {log}")
        folder = shlex.quote(str(session.folder))
        if session.settings.evaluation == "model":
            if not (session.forecast and session.forecast.options[0].results):
                raise RocmtuneError("no layout of this server can run")
            return f"to measure the leaders: rocmtune tune {folder} --evaluation hybrid"
        if self.leaderboard.replacement:
            name = free_name(session, "serve.sh")
            return f"export its launch script: rocmtune export {folder} --format script -o {name}"
        return None

    def _search_sections(self, *, are_trials_in_the_summary: bool) -> list[Section]:
        if not self.session.trials:
            return []
        return [
            Section("Trials", self.trial_table(), are_trials_in_the_summary),
            Section("Pareto front", self.scatter(self.leaderboard), False),
        ]


def _before_and_after(view: ServerView) -> tuple[Metrics, Metrics, str]:
    """Returns the baseline's metrics, and the metrics and settings of what takes its place."""
    session, leaderboard = view.session, view.leaderboard
    best = leaderboard.replacement or leaderboard.baseline
    shown = [t and points.shown_point_of(session, t) for t in (leaderboard.baseline, best)]
    today, tuned = (point.metrics if point else {} for point in shown)
    return today, tuned, descriptions.settings_text(session, best) if best else ""
