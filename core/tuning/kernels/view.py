"""The view of a session that tunes kernels."""

import shlex
from typing import Literal

from rocmtune.core.errors import RocmtuneError
from rocmtune.core.hardware.roofline import roof_text
from rocmtune.core.io import markdown
from rocmtune.core.io.display import (
    as_table,
    counted,
    duration_text,
    first_line,
    percent_text,
    printable,
    shortened,
    time_text,
)
from rocmtune.core.profiles import headroom
from rocmtune.core.profiles.headroom import QueueEntry
from rocmtune.core.session import attention_choice, ranking
from rocmtune.core.session.ranking import Leaderboard, LeaderboardCache
from rocmtune.core.session.records import describe
from rocmtune.core.session.scatter import Scatter, TrialResult, Wanted, dots_of
from rocmtune.core.session.settings import TIMING_CONDITIONS
from rocmtune.core.session.state import Session
from rocmtune.core.session.summary import hardware_text, result_text, stack_text, summarise
from rocmtune.core.tuning.view import (
    BESIDE_THE_SESSION,
    PLAY_HINT,
    Headline,
    Pair,
    Remark,
    Roofline,
    Rows,
    Section,
    SideBySide,
    View,
    gain_words,
)

_SHARE_OF_THE_SEARCH = 0.85
_MOST_TRIALS_PLOTTED = 500
_AXIS_LABELS = {
    "error": "largest error",
    "workspace_bytes": "workspace bytes",
    "time_us": "time in us",
}
_WHAT_A_VERDICT_IS = "A target keeps its baseline unless its best candidate is confirmed faster."


def _saving_text(share: float) -> str:
    return f"saves ~{share:.1%} of a step"


class Overview:
    """An overview holds the figures that take a pass over every target to work out."""

    def __init__(self, session: Session, leaderboards: LeaderboardCache) -> None:
        self._session = session
        self._made_from = self._basis()
        self.summary = summarise(session, leaderboards)
        self.projected_share = headroom.projected_share(session, leaderboards)
        self.projection = headroom.projection_text(session, self.projected_share)
        self.categories = headroom.categories_text(session.profile) if session.profile else None
        self.progress = _progress_of(session, leaderboards)
        self.entries = headroom.entries(session, leaderboards)
        self.by_key = {entry.key: entry for entry in self.entries}
        self.working_on = session.first_target_underway()

    def is_current(self) -> bool:
        return self._made_from == self._basis()

    def _basis(self) -> object:
        session = self._session
        return session.results_seen, session.engine_pid, session.run.roof, session.settings


class KernelView(View):
    """This view shows a queue of targets, each with its own verdict.

    It has no news: a session has hundreds of targets, so their gains wait for the last message.
    """

    _overview: Overview | None = None

    @property
    def overview(self) -> Overview:
        """Returns the overview, which is worked out once for each new result."""
        if self._overview is None or not self._overview.is_current():
            self._overview = Overview(self.session, self.leaderboards)
        return self._overview

    def subject(self) -> str:
        return ", ".join(self.session.run.inputs)

    def outcome(self) -> str:
        summary = summarise(self.session, self.leaderboards)
        share = headroom.projected_share(self.session, self.leaderboards)
        saving = f"{_saving_text(share)}; " if share and summary.proven_gain else ""
        return saving + summary.verdict_text()

    def progress(self) -> float | None:
        if self._overview and self._overview.is_current():
            return self._overview.progress
        return _progress_of(self.session, self.leaderboards)

    def headline(self) -> Headline:
        overview, session = self.overview, self.session
        gain, underway = overview.summary.proven_gain, overview.working_on
        remarks = {
            "Profile": overview.projection,
            "Time in": overview.categories,
            "Now": underway and f"{underway.state} {underway.name}",
            "Next": f"e exports the winners; {PLAY_HINT}"
            if gain and not session.engine_pid
            else None,
        }
        cache = ", warm cache" if self.session.settings.cache == "warm" else ""
        return Headline(
            progress=f"{overview.summary.progress_text()}, {self.clock_text()}",
            hardware=self._hardware_text() + cache,
            subject=self.subject(),
            outcome=overview.summary.verdict_text(),
            verdict="faster" if gain else None,
            gain=self._gain_text(gain) if gain else None,
            remarks=[Remark(label, text) for label, text in remarks.items() if text],
        )

    def _gain_text(self, gain: float) -> str:
        """Puts a profile's gain as a share of its time, since a mean counts small kernels fully."""
        share = self.overview.projected_share
        return f"kernels {gain_words(gain)}" if share is None else _saving_text(share)

    def status_text(self) -> str:
        run, overview = self.session.run, self.overview
        failed = sum(trial.state == "failed" for trial in self.session.trials.values())
        failures = f"{counted(failed, 'trial')} failed; `export --format trials` gives the causes"
        closing = [
            f"{self.session.state} on {self._hardware_text()}: "
            f"{overview.summary.progress_text()}, {duration_text(run.elapsed_s)}",
            overview.summary.verdict_text(),
            overview.projection,
            failures if failed else None,
            run.failure,
            run.refusal and f"its last start was refused: {run.refusal}",
        ]
        return "\n".join([*as_table(self.target_table()), "", *filter(None, closing)])

    def target_table(self) -> Rows:
        """Returns a row for each target, and for each profiled kernel that cannot be tuned."""
        header = ["id", "target", "state", "share", "of roof", "baseline", "best", "trial"]
        return [[*header, "verdict"], *map(self._target_row, self.overview.entries)]

    def findings(self) -> list[Section]:
        summary = self.overview.summary
        lines = [summary.verdict_text(), summary.progress_text(), self.overview.projection]
        return [
            Section("", markdown.bullets(lines)),
            *self.target_sections(),
            Section("How to apply", self._how_to_apply()),
        ]

    def target_sections(self) -> list[Section]:
        """Returns a report's sections on the targets: the verdicts, the winners and the plots."""
        listed = self._listed_leaderboards()
        found = [
            Section("Verdicts", self.target_table()),
            Section("", _WHAT_A_VERDICT_IS),
            Section("Roofline", Roofline(self.overview.entries), False),
        ]
        if winners := [
            [each.target.name, trial.provider, describe(trial.params)]
            for each in listed
            if (trial := each.replacement)
        ]:
            rows = [["target", "provider", "parameters"], *winners]
            found.append(Section("Winners", rows, False))
        searched = [each for each in listed if len(each.ranked) > 1]
        if leading := max(searched, key=lambda each: each.confirmed_speedup, default=None):
            title = f"Pareto front of {printable(leading.target.name)}"
            found.append(Section(title, self.scatter(leading), False))
        return found

    def conditions(self) -> list[str | None]:
        roof = self.session.run.roof
        return [roof_text(roof) if roof else None, f"{self.session.settings.cache} cache"]

    def scatter(self, leaderboard: Leaderboard, wanted: Wanted = (None, None)) -> Scatter:
        fastest = leaderboard.ranked[:_MOST_TRIALS_PLOTTED]
        results = [TrialResult(t, ranking.kernel_metrics(t), f"trial {t.id}") for t in fastest]
        # Right answers often round to the very same error, which leaves nothing to plot.
        usual_axis = "error" if len({t.error for t in fastest}) > 1 else "workspace_bytes"
        axes = wanted[0] or usual_axis, wanted[1] or "time_us"
        return Scatter(axes, _AXIS_LABELS, dots_of(results, axes))

    def beside(self, other: Session) -> SideBySide:
        differences = []
        for name in TIMING_CONDITIONS:
            old, new = getattr(self.session.settings, name), getattr(other.settings, name)
            if old != new:
                differences.append(f"{name} was {old}, is {new}, so the timings are not alike")
        theirs = {target.key: target for target in other.targets.values()}
        pairs = [
            _pair_of(
                self.leaderboards.of(target), ranking.leaderboard_of(other, theirs[target.key])
            )
            for target in self.session.targets.values()
            if target.key in theirs
        ]
        for label, session in (("A", self.session), ("B", other)):
            if alone := len(session.targets) - len(pairs):
                differences.append(f"{counted(alone, 'target')} only in {label}")
        pairs.sort(key=lambda pair: pair.gain(pair.bests) or float("inf"))
        return SideBySide(pairs, pairs, differences)

    def objectives(self) -> dict[str, Literal["minimize", "maximize"]]:
        return {"time_us": "minimize"}

    def next_step(self) -> str | None:
        session = self.session
        if not session.targets:
            return "warning: nothing in this trace can be tuned, so there is nothing to export"
        if all(target.state == "failed" for target in session.targets.values()):
            raise RocmtuneError("every target failed")
        if not session.trials or session.settings.collect:
            return None
        how = "--format stack -o tuned" if self._is_for_a_stack() else "-o best.csv"
        return f"export the winners: rocmtune export {shlex.quote(str(session.folder))} {how}"

    def _hardware_text(self) -> str:
        environment = self.session.run.environment
        return hardware_text(environment) + stack_text(environment)

    def _listed_leaderboards(self) -> list[Leaderboard]:
        return [
            self.leaderboards.of(entry.target) for entry in self.overview.entries if entry.target
        ]

    def _is_for_a_stack(self) -> bool:
        # The console starts sooner without the exports.
        from rocmtune.core.backends import stack_exports

        return bool(stack_exports.names_for(self.session))

    def _how_to_apply(self) -> str:
        if not any(each.replacement for each in self._listed_leaderboards()):
            return "Nothing is confirmed faster or pinned, so there is nothing to apply."
        name = shlex.quote(self.session.folder.resolve().name)
        export = f"{BESIDE_THE_SESSION}\nrocmtune export {name}"
        if self._is_for_a_stack():
            boards = [
                self.leaderboards.of(e) for e in self.session.targets.values() if not e.pruned
            ]
            flags = [
                f"\n# add to the server's command: {each.flag} {each.backend}"
                for each in attention_choice.choose(self.session, boards)
                if each.is_a_change
            ]
            steps = f"{export} --format stack -o tuned\n. tuned/activate.sh"
            return markdown.code(steps + "".join(flags))
        then = 'Then call `rocmtune.core.api.load_kernels("best.csv")` or `load_config`.'
        return f"{markdown.code(f'{export} -o best.csv')}\n\n{then}"

    def _target_row(self, entry: QueueEntry) -> list[str]:
        target = entry.target
        cells = [percent_text(entry.share, 1), percent_text(entry.attainment)]
        cells.append(time_text(entry.time_us))
        if target is None:
            return ["", shortened(entry.name, 44), "not tunable", *cells, "", "", entry.advice]
        leaderboard = self.leaderboards.of(target)
        best, verdict = leaderboard.best, leaderboard.verdict
        discovery = self.session.discoveries.get(target.id)
        remarks = [
            first_line(target.failure),
            first_line(discovery.note) if discovery and not leaderboard.challenger else None,
            result_text(leaderboard),
            "at the roof" if verdict and target.search_ended_by == "roof" else None,
            f"pinned: {describe(best.params) or best.provider}" if best and best.pinned else None,
        ]
        return [
            str(target.id),
            target.name,
            self.session.target_status(target),
            *cells,
            time_text(leaderboard.value_of(best)),
            str(best.id) if best else "",
            "; ".join(filter(None, remarks)),
        ]


def _pair_of(a: Leaderboard, b: Leaderboard) -> Pair:
    def winner(leaderboard: Leaderboard) -> str:
        trial = leaderboard.replacement
        return f"{trial.provider} {describe(trial.params)}".strip() if trial else "baseline"

    return Pair(
        a.target.name,
        baselines=(a.value_of(a.baseline), b.value_of(b.baseline)),
        bests=(a.value_of(a.replacement or a.baseline), b.value_of(b.replacement or b.baseline)),
        winners=(winner(a), winner(b)),
    )


def _progress_of(session: Session, leaderboards: LeaderboardCache) -> float | None:
    if (limit := session.settings.trial_limit) is None:
        return None
    shares = [
        1
        if target.state == "done"
        else _SHARE_OF_THE_SEARCH * min(1, leaderboards.of(target).trials_used / limit)
        for target in session.targets.values()
        if not target.pruned and target.state not in ("failed", "skipped")
    ]
    return sum(shares) / len(shares) if shares else None
