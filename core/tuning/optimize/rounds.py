"""Times several servers in rounds of fresh launches, and judges one against another."""

import itertools
from collections.abc import Sequence

from rocmtune.core.session import points
from rocmtune.core.session.optimization import CheckLaunch
from rocmtune.core.session.records import Launch, Verdict
from rocmtune.core.session.state import Session
from rocmtune.core.tuning.optimize.checks import Checks, CheckStage, Ids
from rocmtune.core.tuning.optimize.time_plan import (
    OutOfTimeError,
)
from rocmtune.core.tuning.server import server_verdict
from rocmtune.core.tuning.server.budget import typical_launch_s
from rocmtune.core.tuning.server.lifecycle import Steps
from rocmtune.core.tuning.server.sequential import (
    FEWEST_PAIRS,
    FIRST_LOOK,
    SequentialTest,
)

Launches = dict[Ids, list[CheckLaunch]]
"""These are each server's launches, by its changes. One that cannot run ends with its failure."""


class Rounds:
    """The rounds go on for as long as a comparison needs more pairs and there is time."""

    def __init__(self, session: Session, checks: Checks) -> None:
        self._session, self._checks, self._settings = session, checks, session.settings
        self._phase, self._run = session.phases["verify"], points.run_of(session)

    def launch(
        self,
        stage: CheckStage,
        servers: Sequence[Ids],
        comparisons: Sequence[tuple[Ids, Ids]],
        *,
        kept_back: int,
        made: dict[Ids, CheckLaunch],
    ) -> Steps[Launches]:
        """Launches the servers in rounds, forwards and backwards in turn, against drift.

        A server leaves once its comparisons have ended. `made` holds launches of the first round.
        """
        rounds: Launches = {each: [] for each in servers}
        for repeat in itertools.count():
            wanted = {
                side
                for sides in comparisons
                if self._is_open(rounds, *sides, repeat)
                for side in sides
            }
            if not wanted:
                break
            if len(rounds[()]) == repeat < FEWEST_PAIRS:
                # Whichever server is chosen can then be judged against it without new launches.
                wanted.add(())
            taken = {} if repeat else dict(made)
            due = [each for each in servers if each in wanted and each not in taken]
            needed = len(due) + (kept_back if repeat >= FEWEST_PAIRS else 0)
            has_time = self._phase.left_s >= needed * typical_launch_s(self._session)
            # Until a launch is timed, its time is known only from audits, which can be far longer.
            is_the_first_to_be_timed = stage == "each" and not (repeat or self._session.launches)
            has_begun = any(self._checks.stored(stage, each, repeat) for each in due)
            try:
                if due and not (has_time or has_begun or is_the_first_to_be_timed):
                    raise OutOfTimeError
                for each in reversed(due) if repeat % 2 else due:
                    taken[each] = yield from self._checks.launched(stage, each, repeat)
            except OutOfTimeError:
                if repeat < FEWEST_PAIRS:
                    raise
                self._phase.was_short_of_time = True
                break
            for each, check in taken.items():
                rounds[each].append(check)
        return rounds

    def _is_open(self, rounds: Launches, ours: Ids, theirs: Ids, repeat: int) -> bool:
        """Returns whether a comparison needs a pair from this round."""
        sides = rounds[ours], rounds[theirs]
        if any(len(side) < repeat or (side and side[-1].failure) for side in sides):
            return False
        if repeat < FIRST_LOOK:
            return True
        choices = 1 if theirs else len(rounds) - 1
        test = SequentialTest.of(self._settings, choices=choices)
        return server_verdict.deserves_another_pair(self.judge(rounds, ours, theirs, choices), test)

    def judge(self, rounds: Launches, ours: Ids, theirs: Ids, choices: int = 1) -> Verdict:
        """Returns the verdict on the pairs so far, for a server that was one of `choices`."""
        pairs = min(len(rounds[ours]), len(rounds[theirs]))
        mine, other = (
            [
                Launch(trial_id=0, stage="confirm", gpus=e.gpus, results=e.results)
                for e in rounds[side][:pairs]
            ]
            for side in (ours, theirs)
        )
        test = SequentialTest.of(self._settings, choices=choices)
        return server_verdict.judge(self._run, mine, other, test)
