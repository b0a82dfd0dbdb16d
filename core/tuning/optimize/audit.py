"""Finds the changes that run, leave answers as they are, and are used by the server.

With an accuracy gate, a server that has a lossy change must pass that instead, and its other
changes must leave answers as they are without it.
"""

from rocmtune.core.io.display import first_line
from rocmtune.core.serving import drop_in
from rocmtune.core.serving.command import ServerCommand
from rocmtune.core.serving.load import agreement
from rocmtune.core.session import points
from rocmtune.core.session.optimization import CheckLaunch
from rocmtune.core.session.store import Writer
from rocmtune.core.tuning.optimize import changes, gate_scores, live_tables
from rocmtune.core.tuning.optimize.checks import Checks, Ids
from rocmtune.core.tuning.server import gate_checks
from rocmtune.core.tuning.server.lifecycle import Steps

_TRIES = 2


class Audit:
    """An audit drops the changes that are not worth timing."""

    def __init__(self, writer: Writer, checks: Checks) -> None:
        self._writer, self._session, self._checks = writer, writer.session, checks
        self._settings, self._run = writer.session.settings, points.run_of(writer.session)

    def sound_among(self, every: Ids) -> Steps[Ids]:
        """Drops the changes that fail, harm answers or go unused, and returns the rest."""
        sound = every
        if (yield from self.rejection_reason(every)):
            sound = yield from self._add_one_by_one(every)
        if not sound:
            return ()
        check = yield from self._checks.launched("audit", sound, 0)
        finding = yield from self._answers_without_the_lossy(sound)
        for change in (self._session.changes[each] for each in sound):
            if self._checks.gated([change.id]):
                change.accuracy = gate_scores.verdict_on(self._session, sound)
            elif finding:
                change.answers = f"hold: {finding.text}"
            if change.signs:
                change.use = f"{check.signs_seen[change.id]} of {len(change.signs)} in the log"
            self._writer.save(change)
        unused = [each for each, count in check.signs_seen.items() if not count]
        self._checks.settle(unused, "dropped", "the server's log shows no use of it")
        hopeless = {n: why for n, why in live_tables.hopeless(self._session).items() if n in sound}
        for each, reason in hopeless.items():
            self._checks.settle([each], "dropped", reason)
        return self._checks.among(sound, leaving=[*unused, *hopeless])

    def _add_one_by_one(self, every: Ids) -> Steps[Ids]:
        """Returns the sound changes. One that fails is tried again, as it may need the others."""
        lossy = self._checks.gated(every)
        sound = self._checks.among(every, leaving=lossy) if lossy else ()
        if sound and (yield from self.rejection_reason(sound)):
            sound = ()
        # Lossy changes come last, or each change after them would cost another scoring.
        waiting = [*self._checks.among(every, leaving=sound + lossy), *lossy]
        causes = dict.fromkeys(waiting, "it cannot run without a change that was dropped")
        harmful = set()
        for _ in range(_TRIES):
            for each in [e for e in causes if e not in harmful]:
                if not self._checks.can_run(tried := self._checks.among((*sound, each))):
                    continue
                if cause := (yield from self.rejection_reason(tried)):
                    causes[each] = cause
                    ran = [
                        check
                        for check in self._checks.stored("audit", tried, 0)
                        if not check.failure
                    ]
                    if ran and self._checks.gated(tried):
                        accuracy = gate_scores.verdict_on(self._session, tried)
                        self._session.changes[each].accuracy = accuracy
                        harmful.add(each)
                    elif ran:
                        text = (yield from self._answers_of(ran[0])).text
                        self._session.changes[each].answers = f"HARMED: {text}"
                        harmful.add(each)
                else:
                    sound = tried
                    del causes[each]
        for each, cause in causes.items():
            self._checks.settle([each], "dropped", cause)
        return sound

    def rejection_reason(self, ids: Ids) -> Steps[str | None]:
        """Returns why a server with these changes must not be exported, or None if it may."""
        yield from self._checks.launched("audit", (), 0)
        if not self._checks.can_run(ids):
            return "these settings do not go together"
        params = changes.params_of([self._session.changes[each] for each in ids], "")
        if reason := drop_in.why_unproven(ServerCommand(self._run), params):
            return reason
        finding = yield from self._answers_without_the_lossy(ids)
        if finding and finding.is_harmed:
            return f"it harms answers: {finding.text}"
        check = yield from self._checks.launched("audit", ids, 0)
        if self._checks.gated(ids) and not (
            check.failure or gate_scores.verdict_on(self._session, ids)
        ):
            # Its audit was scored on another gate, or before there was one.
            if gate_scores.baseline_score(self._session) is None:
                yield from self._checks.launched("score", (), 0)
            if gate_scores.verdict_on(self._session, ids) is None:
                check = yield from self._checks.launched("score", ids, 0)
        if check.failure:
            return f"the server fails with it: {first_line(check.failure)}"
        if not self._checks.gated(ids):
            return None
        accuracy = gate_scores.verdict_on(self._session, ids)
        assert accuracy is not None
        return None if accuracy.has_passed else gate_checks.failure_text(accuracy)

    def _answers_without_the_lossy(self, ids: Ids) -> Steps[agreement.Finding | None]:
        """Judges the changes that the gate does not, unless they cannot run by themselves."""
        rest = self._checks.among(ids, leaving=self._checks.gated(ids))
        if not rest or not self._checks.can_run(rest):
            return None
        check = yield from self._checks.launched("audit", rest, 0)
        return None if check.failure else (yield from self._answers_of(check))

    def _answers_of(self, check: CheckLaunch) -> Steps[agreement.Finding]:
        """Judges a launch's answers. Harm is believed only after two launches of the baseline."""
        baselines = []
        for repeat in range(2):
            baselines.append((yield from self._checks.launched("audit", (), repeat)).answers)
            finding = agreement.compare(check.answers, baselines, self._settings.answer_tolerance)
            if not finding.is_harmed:
                break
        return finding
