"""Makes a verification's launches, each of which runs some of the changes, and records decisions.

A launch that the store has is not made again, so after a restart a verification runs from its
beginning.
"""

import itertools
from collections.abc import Callable, Sequence
from typing import Literal

from rocmtune.core.errors import RocmtuneError
from rocmtune.core.io.display import first_line
from rocmtune.core.serving.command import ServerCommand
from rocmtune.core.session import points
from rocmtune.core.session.optimization import Change, CheckLaunch
from rocmtune.core.session.state import Session
from rocmtune.core.session.store import Writer
from rocmtune.core.session.summary import verdict_text
from rocmtune.core.tuning.optimize import changes, gate_scores
from rocmtune.core.tuning.optimize.facts import SettingsFacts
from rocmtune.core.tuning.server import launch_failures
from rocmtune.core.tuning.server.lifecycle import Steps

Ids = tuple[int, ...]
"""These are the changes that one server runs with. The baseline has none."""
CheckStage = Literal["audit", "score", "each", "whole"]


def is_a_timed_audit(session: Session, check: CheckLaunch) -> bool:
    """Returns whether an audit is timed before it is asked, so as to be half of the first pair.

    The server must be exactly what would be exported, with no logging added for a table. A search
    must have found the loads, and its launches have then also filled the server's caches.
    """
    every = changes.in_play(session)
    if not SettingsFacts.of(session).loads or any(change.signs for change in every):
        return False
    return check.stage == "audit" and not check.repeat and len(check.change_ids) in (0, len(every))


class Checks:
    """The checks know which sets of changes can run, and what their launches have shown."""

    def __init__(self, writer: Writer, launch: Callable[[CheckLaunch], Steps[None]]) -> None:
        """Takes a `launch` that fills the record in and stores it, or raises OutOfTimeError."""
        self._writer, self._session, self._launch = writer, writer.session, launch
        self._phase, self._run = self._session.phases["verify"], points.run_of(self._session)
        self.every = tuple(change.id for change in changes.in_play(self._session))

    def launched(self, stage: CheckStage, ids: Ids, repeat: int) -> Steps[CheckLaunch]:
        """Returns that launch, after as many tries as its failures deserve."""
        has_run = any(
            e.change_ids == list(ids) and not e.failure for e in self._session.checks.values()
        )
        while not (found := self.stored(stage, ids, repeat)) or (
            found[-1].failure
            and launch_failures.deserves_another_try(
                [e.cause for e in found], has_run=has_run or not ids
            )
        ):
            attempt = self._phase.attempt
            yield from self._launch(
                CheckLaunch(attempt=attempt, stage=stage, change_ids=list(ids), repeat=repeat)
            )
        if found[-1].failure and not ids:
            self._forget_the_latest_failures()
            raise RocmtuneError(f"the baseline failed: {first_line(found[-1].failure)}")
        return found[-1]

    def _forget_the_latest_failures(self) -> None:
        """Lets failed launches run again on resuming, as even the baseline has failed here."""
        latest = itertools.takewhile(lambda e: e.failure, reversed(self._session.checks.values()))
        for check in list(latest):
            check.attempt = gate_scores.NO_ATTEMPT
            self._writer.save(check)

    def stored(self, stage: CheckStage, ids: Ids, repeat: int) -> list[CheckLaunch]:
        """Returns the tries at that launch, the latest last."""
        wanted = self._phase.attempt, stage, list(ids), repeat
        checks = self._session.checks.values()
        found = [e for e in checks if (e.attempt, e.stage, e.change_ids, e.repeat) == wanted]
        if stage == "score":
            return [e for e in found if e.failure or gate_scores.is_current(self._session, e)]
        return found

    def without(self, every: Ids, group: Ids) -> Ids:
        """Returns the changes without a group, and without any that cannot run once it is gone."""
        rest = self.among(every, leaving=group)
        fewer = (c for size in range(len(rest), 0, -1) for c in itertools.combinations(rest, size))
        return next(filter(self.can_run, fewer), ())

    def among(self, ids: Sequence[int], leaving: Sequence[int] = ()) -> Ids:
        """Returns these changes in the order that names their server in the store."""
        return tuple(each for each in self.every if each in ids and each not in leaving)

    def can_run(self, ids: Ids) -> bool:
        environment = self._session.run.environment
        assert environment is not None
        chosen = [self._session.changes[each] for each in ids]
        return changes.can_run(ServerCommand(self._run), chosen, len(environment.devices))

    def gated(self, ids: Sequence[int]) -> Ids:
        """Returns those that the accuracy gate judges."""
        return gate_scores.gated(self._session, ids)

    def settle(
        self, ids: Sequence[int], state: Literal["kept", "dropped"], reason: str | None
    ) -> None:
        for change in (self._session.changes[each] for each in ids):
            is_news = (change.state, change.reason) != (state, reason)
            change.state, change.reason = state, reason
            with self._writer.transaction():
                self._writer.save(change, self._phase)
                if is_news:
                    self._writer.log(
                        _decision_text(change), "info" if state == "kept" else "warning"
                    )


def _decision_text(change: Change) -> str:
    remarks = [change.reason, verdict_text(change.verdict) if change.verdict else None]
    return f"{changes.state_text(change)} {change.name}: {'; '.join(filter(None, remarks))}"
