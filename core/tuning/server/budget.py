"""Works out how many launches a session's time buys, and the smallest gain that they can show."""

import math
import statistics
from dataclasses import dataclass, replace

from rocmtune.core.io.display import counted, duration_text
from rocmtune.core.serving.adapters import ADAPTERS, TEMPLATE
from rocmtune.core.serving.command import ServerCommand
from rocmtune.core.session import points, ranking
from rocmtune.core.session.records import Target
from rocmtune.core.session.server_run import ServerRun
from rocmtune.core.session.settings import Settings
from rocmtune.core.session.state import Session
from rocmtune.core.tuning.server import live_trials
from rocmtune.core.tuning.server.sequential import FEWEST_PAIRS, SequentialTest

_ASSUMED_TPOT_S = 0.025
_LOADS_OF_A_SEARCH = 4
# A few launches of the baseline can agree by luck.
_LEAST_ASSUMED_NOISE = 0.01
_MOST_SHARE_FOR_PROOF = 0.6
_LAUNCHES_FOR_EACH_BASELINE = 8
_LAUNCHES_OF_A_LONG_SEARCH = 30


@dataclass(frozen=True)
class Budget:
    """A budget divides a search's time into launches of the baseline, candidates and proof."""

    settings: Settings
    launch_s: float
    """This is the time of one launch with a whole sweep."""
    space_size: int | None
    is_measured: bool = False
    is_a_phase: bool = False
    """The search may be a phase of `optimize`, whose other phases give the baseline and proof."""
    pairs_for_the_leader: int | None = None
    """The leader's gain is likely to need this many pairs, if it can be proven at all."""
    live_s: float = 0.0
    """This is the time of a trial in a running server, which is that of its loads."""
    live_trials: int = 0
    """A running server can take up to this many trials after its own."""

    @classmethod
    def assumed(cls, run: ServerRun, settings: Settings, start_s: float | None = None) -> "Budget":
        """Returns the budget before any launch, from a guess at what is not known of its time."""
        traffic = run.traffic
        reply_s = traffic.shape.output_tokens * _ASSUMED_TPOT_S
        load_s = (
            traffic.duration_s if traffic.is_open_loop else reply_s * traffic.requests_per_stream
        )
        loads = _LOADS_OF_A_SEARCH if traffic.finds_its_load else len(traffic.loads)
        start_s = typical_start_s(run) if start_s is None else start_s
        budget = cls(settings, start_s + load_s * loads, _space_size(run))
        return budget._with_live_trials(run, start_s)

    @classmethod
    def of(cls, session: Session, target: Target) -> "Budget":
        """Returns a session's budget, from the baseline's launches once it has any."""
        baseline = session.baseline_of(target)
        swept = points.complete_launches(session, baseline, ["coarse"]) if baseline else []
        run, settings, phase = (
            points.server_of(target),
            session.settings,
            session.phases.get("settings"),
        )
        if phase:
            settings = settings.model_copy(update={"time_s": phase.budget_s})
        if not swept:
            return replace(cls.assumed(run, settings), is_a_phase=bool(phase))
        # The first launch also downloads and compiles, which the starts since then have not.
        starts_s = [e.start_s for e in session.launches.values() if e.start_s and e.results]
        start_s = statistics.median_low(each.start_s or 0.0 for each in swept)
        start_s = min(start_s, statistics.median_low(starts_s or [start_s]))
        launch_s = start_s + statistics.median_low(e.wall_s - (e.start_s or 0.0) for e in swept)
        pairs = None if phase else _pairs_for_the_leader(session, target)
        budget = cls(settings, launch_s, _space_size(run), True, bool(phase), pairs)
        hosts = [e for e in session.launches.values() if e.has_plug_in and e.state == "complete"]
        if hosts and not any(each.live_settings for each in hosts):
            return budget
        return budget._with_live_trials(run, start_s)

    def _with_live_trials(self, run: ServerRun, start_s: float) -> "Budget":
        live_s = self.launch_s - start_s
        if not (self.settings.live_changes and live_trials.is_cheap(live_s, self.launch_s)):
            return self
        choices = live_trials.searched_settings(ServerCommand(run)).values()
        return replace(self, live_s=live_s, live_trials=sum(len(each) - 1 for each in choices))

    @property
    def launches(self) -> int | None:
        return None if self.settings.time_s is None else int(self.settings.time_s / self.launch_s)

    @property
    def is_long(self) -> bool:
        """Returns whether a model guides the search, and has time for launches that mostly teach.

        A search with no time limit may be stopped at any moment, so it is not taken to be long.
        """
        most = min(self.launches or 0, self.settings.trial_limit or math.inf)
        return self.settings.strategy == "bayesian" and most >= _LAUNCHES_OF_A_LONG_SEARCH

    @property
    def pairs(self) -> int:
        """Returns the pairs that time is kept for. A short budget keeps room to search."""
        wanted = self.pairs_for_the_leader or self.settings.confirm_pairs
        if self.launches is None:
            return wanted
        return max(FEWEST_PAIRS, min(wanted, int(self.launches * _MOST_SHARE_FOR_PROOF) // 3))

    @property
    def confirming_launches(self) -> int:
        return 0 if self.is_a_phase else 2 * self.pairs

    @property
    def relaunches(self) -> int:
        """Returns how many leaders are launched again before one is confirmed."""
        return self._affordable(self.settings.server_finalists, launches_for_each=8)

    @property
    def baseline_repeats(self) -> int:
        return max(1, self._affordable(self.settings.baseline_repeats, launches_for_each=6))

    @property
    def reserve_s(self) -> float:
        """Returns the time that the search must leave for finalists and their confirmation."""
        return (self.relaunches + self.confirming_launches) * self.launch_s

    @property
    def candidates(self) -> int:
        """Returns the most settings that the search can try, with those in running servers."""
        if not self.live_trials or self.launches is None:
            return self._launched_candidates
        search_s = (self.launches - self._other_launches) * self.launch_s
        servers, left_s = divmod(search_s, self.launch_s + self.live_trials * self.live_s)
        in_the_last = 1 + (left_s - self.launch_s) // self.live_s if left_s >= self.launch_s else 0
        count = int(servers * (1 + self.live_trials) + in_the_last)
        return min([max(count, self._launched_candidates), *self._limits_on_candidates])

    @property
    def _launched_candidates(self) -> int:
        """Returns the most settings that the search can try at one launch each."""
        limits = self._limits_on_candidates
        if self.launches is not None:
            limits.append(max(0 if self.is_a_phase else 1, self.launches - self._other_launches))
        return min(limits)

    @property
    def total_launches(self) -> int:
        return self._other_launches + self._launched_candidates

    @property
    def _limits_on_candidates(self) -> list[int]:
        return [most - 1 for most in (self.settings.trial_limit, self.space_size) if most]

    @property
    def _other_launches(self) -> int:
        baselines = 0 if self.is_a_phase else self.baseline_repeats
        return baselines + self.relaunches + self.confirming_launches

    def text(self) -> str:
        if self.is_a_phase:
            basis = "" if self.is_measured else ", at a guess"
            return f"a launch takes {duration_text(self.launch_s)}{basis}"
        if not self.candidates:
            times = counted(self.baseline_repeats, "time")
            return f"the baseline is launched {times}, and there is no candidate to try"
        total = self.total_launches
        basis = "as measured" if self.is_measured else "an estimate until the first is timed"
        is_too_much = self.launches is not None and total > self.launches
        subject = "the shortest search needs" if is_too_much else "the budget buys"
        text = (
            f"{subject} about {total} launches of {duration_text(self.launch_s)} ({basis}), "
            f"{duration_text(total * self.launch_s)} in all: {self.baseline_repeats} of the "
            f"baseline, up to {self._launched_candidates} to try settings, {self.relaunches} of "
            f"finalists and {2 * self.pairs} to confirm"
        )
        if self.candidates > self._launched_candidates:
            text += f"; with changes in running servers, that time tries up to {self.candidates}"
        if is_too_much:
            text += "; that is more than the time, so there may be no verdict"
        return text

    def _affordable(self, wanted: int, launches_for_each: int) -> int:
        return wanted if self.launches is None else min(wanted, self.launches // launches_for_each)


def typical_start_s(run: ServerRun) -> float:
    return ADAPTERS.get(run.framework, TEMPLATE).typical_start_s


def _pairs_for_the_leader(session: Session, target: Target) -> int | None:
    board = ranking.leaderboard_of(session, target)
    leader = next((t for t in board.ranked if not t.is_baseline and not t.paused), None)
    if leader is None or board.baseline is None or not (noise := points.noise_of(session, target)):
        return None
    (is_within, ours), (baseline_is_within, theirs) = (
        ranking.search_merit(session, each) for each in (leader, board.baseline)
    )
    if not (is_within and baseline_is_within and theirs > 0):
        return None
    relative_sd = max(noise.relative_sd, _LEAST_ASSUMED_NOISE)
    # The best of many launches was a lucky one.
    gain = ours / theirs * math.exp(-relative_sd) - 1
    return SequentialTest.of(session.settings).pairs_to_prove(gain, relative_sd)


def _space_size(run: ServerRun) -> int | None:
    return None if run.searched is None else math.prod(map(len, run.searched.values()))


def typical_launch_s(session: Session) -> float:
    """Returns how long a launch takes in a session of phases, by the best evidence so far."""
    if timed := [e.wall_s for e in session.checks.values() if e.results and e.stage != "audit"]:
        return statistics.median(timed)
    target = session.server_target
    assert target is not None
    budget, audits = Budget.of(session, target), [e.wall_s for e in session.checks.values()]
    return budget.launch_s if budget.is_measured or not audits else min(audits)


def baseline_phase_repeats(settings: Settings, launch_s: float) -> int:
    """Returns how many times the baseline phase launches the baseline, given the session's time."""
    if settings.time_s is None:
        return settings.baseline_repeats
    affordable = int(settings.time_s / launch_s / _LAUNCHES_FOR_EACH_BASELINE)
    return max(1, min(settings.baseline_repeats, affordable))


def detectable_gain(session: Session, target: Target, relative_sd: float) -> float:
    """Returns the smallest true gain that the longest confirmation there is time for can prove."""
    test = SequentialTest.of(session.settings)
    longest = replace(Budget.of(session, target), pairs_for_the_leader=test.most_pairs)
    return test.detectable_gain(relative_sd, longest.pairs)


def noise_text(session: Session, target: Target) -> str | None:
    """Describes the baseline's noise once that is known, and what gain could still be proven."""
    if (noise := points.noise_of(session, target)) is None:
        return None
    text = f"noise {noise.relative_sd:.1%} over {noise.launches} baseline launches"
    if ranking.leaderboard_of(session, target).outcome == "faster":
        return text
    gain = detectable_gain(session, target, noise.relative_sd)
    return f"{text}; smallest detectable gain {gain:.1%}"
