"""Decides which changes are kept: each must leave answers as they are, be used, and gain.

With an accuracy gate, a server that has a lossy change must pass that instead, and its other
changes must leave answers as they are without it.

A launch that the store has is not made again, so after a restart this runs from its beginning.
"""

import itertools
from collections.abc import Callable, Sequence
from typing import Literal

from rocmtune.core.errors import RocmtuneError
from rocmtune.core.io.display import first_line
from rocmtune.core.serving import drop_in
from rocmtune.core.serving.command import ServerCommand
from rocmtune.core.serving.load import agreement
from rocmtune.core.session.optimization import Change, CheckLaunch
from rocmtune.core.session.records import Launch, Verdict
from rocmtune.core.session.state import Session
from rocmtune.core.session.store import Writer
from rocmtune.core.session.summary import verdict_text
from rocmtune.core.tuning.optimize import changes, gate_scores, live_tables, phase_support
from rocmtune.core.tuning.optimize.facts import SettingsFacts, VerifyFacts
from rocmtune.core.tuning.optimize.time_plan import (
    FEWEST_TO_VERIFY,
    OutOfTimeError,
    launches_to_compare,
)
from rocmtune.core.tuning.server import gate_checks, launch_failures, server_verdict, trimming
from rocmtune.core.tuning.server.budget import typical_launch_s
from rocmtune.core.tuning.server.lifecycle import Steps
from rocmtune.core.tuning.server.sequential import (
    FEWEST_PAIRS,
    FIRST_LOOK,
    SequentialTest,
    spread_of,
)

Ids = tuple[int, ...]
CheckStage = Literal["audit", "score", "each", "whole"]
Rounds = dict[Ids, list[CheckLaunch]]
"""Rounds hold each server's launches by its changes. One that cannot run ends with its failure."""

_TRIES = 2
_WIDEST_USEFUL_SPREAD = 0.13


def is_a_timed_audit(session: Session, check: CheckLaunch) -> bool:
    """Returns whether an audit is timed before it is asked, so as to be half of the first pair.

    The server must be exactly what would be exported, with no logging added for a table. A search
    must have found the loads, and its launches have then also filled the server's caches.
    """
    every = changes.in_play(session)
    if not SettingsFacts.of(session).loads or any(change.signs for change in every):
        return False
    return check.stage == "audit" and not check.repeat and len(check.change_ids) in (0, len(every))


class Verification:
    """A verification audits the proposed changes, times each, and then proves those that gain."""

    def __init__(self, writer: Writer, launch: Callable[[CheckLaunch], Steps[None]]) -> None:
        """Takes a `launch` that fills the record in and stores it, or raises OutOfTimeError."""
        self._writer, self._session, self._launch = writer, writer.session, launch
        self._settings, self._phase = writer.session.settings, writer.session.phases["verify"]
        self._run = phase_support.run_of(self._session)
        self._order = [change.id for change in changes.in_play(self._session)]

    def run(self) -> Steps[None]:
        """Keeps or drops every proposed change. One that time leaves undecided is dropped."""
        try:
            if sound := (yield from self._audit(tuple(self._order))):
                yield from self._weigh(sound)
        except OutOfTimeError:
            self._phase.was_short_of_time = True
            undecided = [c.id for c in changes.in_play(self._session) if c.state == "proposed"]
            self._settle(undecided, "dropped", "it was not verified in the time")

    def _audit(self, every: Ids) -> Steps[Ids]:
        """Drops the changes that fail, harm answers or go unused, and returns the rest."""
        sound = every
        if (yield from self._rejection_reason(every)):
            sound = yield from self._add_one_by_one(every)
        if not sound:
            return ()
        check = yield from self._check("audit", sound, 0)
        finding = yield from self._answers_without_the_lossy(sound)
        for change in (self._session.changes[each] for each in sound):
            if self._gated([change.id]):
                change.accuracy = gate_scores.verdict_on(self._session, sound)
            elif finding:
                change.answers = f"hold: {finding.text}"
            if change.signs:
                change.use = f"{check.signs_seen[change.id]} of {len(change.signs)} in the log"
            self._writer.save(change)
        unused = [each for each, count in check.signs_seen.items() if not count]
        self._settle(unused, "dropped", "the server's log shows no use of it")
        hopeless = {n: why for n, why in live_tables.hopeless(self._session).items() if n in sound}
        for each, reason in hopeless.items():
            self._settle([each], "dropped", reason)
        return self._among(sound, leaving=[*unused, *hopeless])

    def _add_one_by_one(self, every: Ids) -> Steps[Ids]:
        """Returns the sound changes. One that fails is tried again, as it may need the others."""
        lossy = self._gated(every)
        sound = self._among(every, leaving=lossy) if lossy else ()
        if sound and (yield from self._rejection_reason(sound)):
            sound = ()
        # Lossy changes come last, or each change after them would cost another scoring.
        waiting = [*self._among(every, leaving=sound + lossy), *lossy]
        causes = dict.fromkeys(waiting, "it cannot run without a change that was dropped")
        harmful = set()
        for _ in range(_TRIES):
            for each in [e for e in causes if e not in harmful]:
                if not self._can_run(tried := self._among((*sound, each))):
                    continue
                if cause := (yield from self._rejection_reason(tried)):
                    causes[each] = cause
                    ran = [check for check in self._stored("audit", tried, 0) if not check.failure]
                    if ran and self._gated(tried):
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
            self._settle([each], "dropped", cause)
        return sound

    def _rejection_reason(self, ids: Ids) -> Steps[str | None]:
        yield from self._check("audit", (), 0)
        if not self._can_run(ids):
            return "these settings do not go together"
        params = changes.params_of([self._session.changes[each] for each in ids], "")
        if reason := drop_in.why_unproven(ServerCommand(self._run), params):
            return reason
        finding = yield from self._answers_without_the_lossy(ids)
        if finding and finding.is_harmed:
            return f"it harms answers: {finding.text}"
        check = yield from self._check("audit", ids, 0)
        if self._gated(ids) and not (check.failure or gate_scores.verdict_on(self._session, ids)):
            # Its audit was scored on another gate, or before there was one.
            if gate_scores.baseline_score(self._session) is None:
                yield from self._check("score", (), 0)
            if gate_scores.verdict_on(self._session, ids) is None:
                check = yield from self._check("score", ids, 0)
        if check.failure:
            return f"the server fails with it: {first_line(check.failure)}"
        if not self._gated(ids):
            return None
        accuracy = gate_scores.verdict_on(self._session, ids)
        assert accuracy is not None
        return None if accuracy.has_passed else gate_checks.failure_text(accuracy)

    def _gated(self, ids: Sequence[int]) -> Ids:
        return gate_scores.gated(self._session, ids)

    def _answers_without_the_lossy(self, ids: Ids) -> Steps[agreement.Finding | None]:
        """Judges the changes that the gate does not, unless they cannot run by themselves."""
        rest = self._among(ids, leaving=self._gated(ids))
        if not rest or not self._can_run(rest):
            return None
        check = yield from self._check("audit", rest, 0)
        return None if check.failure else (yield from self._answers_of(check))

    def _answers_of(self, check: CheckLaunch) -> Steps[agreement.Finding]:
        """Judges a launch's answers. Harm is believed only after two launches of the baseline."""
        baselines = []
        for repeat in range(2):
            baselines.append((yield from self._check("audit", (), repeat)).answers)
            finding = agreement.compare(check.answers, baselines, self._settings.answer_tolerance)
            if not finding.is_harmed:
                break
        return finding

    def _weigh(self, every: Ids) -> Steps[None]:
        """Times all changes against all but each, and keeps those whose gain is then proven."""
        groups = self._groups_of(every)
        without = {group: self._without(every, group) for group in groups}
        servers = list(dict.fromkeys([(), every, *without.values()]))
        rounds = yield from self._rounds(
            "each",
            servers,
            [(every, rest) for rest in servers if rest != every],
            kept_back=1 + FEWEST_TO_VERIFY if len(groups) > 1 else 0,
            made=self._timed_audits(every),
        )
        if failure := rounds[every][-1].failure:
            self._settle(every, "dropped", f"the server fails under load: {first_line(failure)}")
            return
        reasons = {group: self._effect_of(group, rounds, every, without[group]) for group in groups}
        idle = [group for group in groups if reasons[group][0] is False]
        # Where noise hides every single gain, the proof is tried on those that at least lead.
        behind = [group for group in idle if not self._leads(group)]
        chosen = (
            self._without(every, tuple(itertools.chain(*idle)))
            or self._without(every, tuple(itertools.chain(*behind)))
            or every
        )
        why_kept = "it gains only together with other changes"
        try:
            whole, verdict = yield from self._prove(
                chosen, every, rounds, may_restore=len(idle) > 1
            )
        except OutOfTimeError:
            self._phase.was_short_of_time = True
            whole, verdict = every, self._judge(rounds, every, (), choices=len(rounds) - 1)
            why_kept = "its own gain is not proven, and no time was left to prove the rest alone"
        if verdict and verdict.outcome == "faster" and self._gated(whole):
            # Whichever way the proof went, exactly what is kept must have passed.
            if cause := (yield from self._rejection_reason(whole)):
                self._settle(every, "dropped", cause)
                return
            verdict.accuracy = gate_scores.verdict_on(self._session, whole)
            for each in self._gated(whole):
                self._session.changes[each].accuracy = verdict.accuracy
        self._phase.verdict = verdict
        for group, (does_gain, reason) in reasons.items():
            is_kept = verdict is not None and verdict.outcome == "faster" and group[0] in whole
            if is_kept and not does_gain:
                reason = None if whole == group else why_kept
            elif does_gain and not is_kept:
                reason = "with it, the server is not proven faster than the baseline"
            self._settle(group, "kept" if is_kept else "dropped", reason)

    def _leads(self, group: Ids) -> bool:
        verdict = self._session.changes[group[0]].verdict
        return verdict is not None and verdict.speedup > 1 + self._settings.margin

    def _effect_of(
        self, group: Ids, rounds: Rounds, every: Ids, rest: Ids
    ) -> tuple[bool, str | None]:
        if rounds[rest][-1].failure:
            return True, "the server fails without it"
        verdict = self._judge(rounds, every, rest)
        for each in group:
            self._session.changes[each].verdict = verdict
        least = 1 + self._settings.margin
        together = f" ({len(group)} changes were timed as one)" if len(group) > 1 else ""
        if verdict.speedup_low > least:
            return True, together.strip(" ()") or None
        if verdict.outcome == "slower":
            return False, f"it is slower end to end{together}"
        if verdict.speedup_high <= least:
            return False, f"it gives nothing end to end{together}"
        if spread_of(verdict) > _WIDEST_USEFUL_SPREAD:
            advice = "a longer load or more confirm_pairs would help"
            return False, f"the launches are too noisy to tell{together}; {advice}"
        return False, f"its gain is not proven{together}"

    def _prove(
        self, chosen: Ids, every: Ids, earlier: Rounds, *, may_restore: bool
    ) -> Steps[tuple[Ids, Verdict | None]]:
        """Returns the changes to keep if the verdict is `faster`, and that verdict."""
        if cause := (yield from self._rejection_reason(chosen)):
            self._writer.log(f"without the idle changes, {cause}", "warning")
            if chosen == every:
                return chosen, None
            chosen = every
        if chosen in earlier and not earlier[chosen][-1].failure:
            # These launches also chose it, so their risk is shared among all the choices.
            verdict = self._judge(earlier, chosen, (), choices=len(earlier) - 1)
            is_hopeless = SequentialTest.of(self._settings).rules_out_a_gain(verdict)
            if verdict.outcome != "inconclusive" or is_hopeless or len(earlier) == 2:
                return chosen, verdict
        # Changes that overlap, or are each too small to show, may still matter together.
        servers = list(dict.fromkeys([(), chosen, every if may_restore else chosen]))
        comparisons = [(ours, theirs) for theirs, ours in itertools.combinations(servers, 2)]
        rounds = yield from self._rounds("whole", servers, comparisons, kept_back=0, made={})
        running = [each for each in servers[1:] if not rounds[each][-1].failure]
        if len(running) > 1 and self._judge(rounds, every, chosen).outcome == "faster":
            running.remove(chosen)
        if not running:
            return chosen, None
        return running[0], self._judge(rounds, running[0], (), choices=len(servers) - 1)

    def _groups_of(self, every: Ids) -> list[Ids]:
        """Returns the finest division of the changes that there is time to compare."""
        chosen = VerifyFacts.of(self._session).groups
        # Another accuracy gate may have let other changes through.
        if chosen is None or sorted(itertools.chain(*chosen)) != sorted(every):
            launches = self._phase.left_s / typical_launch_s(self._session)
            launches += len(self._timed_audits(every))
            chosen = next(
                groups
                for groups in self._divisions_of(every)
                if len(groups) == 1 or launches_to_compare(len(groups)) <= launches
            )
            VerifyFacts(groups=chosen).add_to(self._phase)
            self._writer.save(self._phase)
        return chosen

    def _divisions_of(self, every: Ids) -> list[list[Ids]]:
        """Returns ways to group the changes, the finest first.

        Settings that the search has shown to gain are not told apart again.
        """
        found, target = [self._session.changes[each] for each in every], self._session.server_target
        assert target is not None
        searched = [change for change in found if change.source == "settings"]
        names = trimming.settings_that_gained(
            self._session, target, changes.params_of(searched, "")
        )
        shown = tuple(change.id for change in searched if change.params.keys() <= names)
        tables = tuple(change.id for change in found if change.files)
        divisions = [
            [shown, *((each,) for each in self._among(every, leaving=shown))],
            [shown, self._among(every, leaving=shown + tables), tables],
            [self._among(every, leaving=tables), tables],
            [every],
        ]
        return [[group for group in groups if group] for groups in divisions]

    def _timed_audits(self, every: Ids) -> dict[Ids, CheckLaunch]:
        """Returns the audits of the baseline and of these changes, if they make a timed pair."""
        audits = {ids: self._stored("audit", ids, 0)[-1:] for ids in ((), every)}
        timed = {
            ids: check
            for ids, found in audits.items()
            for check in found
            if check.results and is_a_timed_audit(self._session, check)
        }
        return timed if len(timed) == len(audits) else {}

    def _rounds(
        self,
        stage: CheckStage,
        servers: Sequence[Ids],
        comparisons: Sequence[tuple[Ids, Ids]],
        *,
        kept_back: int,
        made: dict[Ids, CheckLaunch],
    ) -> Steps[Rounds]:
        """Launches the servers in rounds, forwards and backwards in turn, against drift.

        A server leaves once its comparisons have ended. `made` holds launches of the first round.
        """
        rounds: Rounds = {each: [] for each in servers}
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
            has_begun = any(self._stored(stage, each, repeat) for each in due)
            try:
                if due and not (has_time or has_begun):
                    raise OutOfTimeError
                for each in reversed(due) if repeat % 2 else due:
                    taken[each] = yield from self._check(stage, each, repeat)
            except OutOfTimeError:
                if repeat < FEWEST_PAIRS:
                    raise
                self._phase.was_short_of_time = True
                break
            for each, check in taken.items():
                rounds[each].append(check)
        return rounds

    def _is_open(self, rounds: Rounds, ours: Ids, theirs: Ids, repeat: int) -> bool:
        """Returns whether a comparison needs a pair from this round."""
        sides = rounds[ours], rounds[theirs]
        if any(len(side) < repeat or (side and side[-1].failure) for side in sides):
            return False
        if repeat < FIRST_LOOK:
            return True
        choices = 1 if theirs else len(rounds) - 1
        test = SequentialTest.of(self._settings, choices=choices)
        return server_verdict.deserves_another_pair(
            self._judge(rounds, ours, theirs, choices), test
        )

    def _check(self, stage: CheckStage, ids: Ids, repeat: int) -> Steps[CheckLaunch]:
        """Returns that launch, after as many tries as its failures deserve."""
        has_run = any(
            e.change_ids == list(ids) and not e.failure for e in self._session.checks.values()
        )
        while not (found := self._stored(stage, ids, repeat)) or (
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

    def _stored(self, stage: CheckStage, ids: Ids, repeat: int) -> list[CheckLaunch]:
        wanted = self._phase.attempt, stage, list(ids), repeat
        checks = self._session.checks.values()
        found = [e for e in checks if (e.attempt, e.stage, e.change_ids, e.repeat) == wanted]
        if stage == "score":
            return [e for e in found if e.failure or gate_scores.is_current(self._session, e)]
        return found

    def _judge(self, rounds: Rounds, ours: Ids, theirs: Ids, choices: int = 1) -> Verdict:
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

    def _without(self, every: Ids, group: Ids) -> Ids:
        """Returns the changes without a group, and without any that cannot run once it is gone."""
        rest = self._among(every, leaving=group)
        fewer = (c for size in range(len(rest), 0, -1) for c in itertools.combinations(rest, size))
        return next(filter(self._can_run, fewer), ())

    def _among(self, ids: Sequence[int], leaving: Sequence[int] = ()) -> Ids:
        return tuple(each for each in self._order if each in ids and each not in leaving)

    def _can_run(self, ids: Ids) -> bool:
        environment = self._session.run.environment
        assert environment is not None
        chosen = [self._session.changes[each] for each in ids]
        return changes.can_run(ServerCommand(self._run), chosen, len(environment.devices))

    def _settle(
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
    return f"{change.state} {change.name}: {'; '.join(filter(None, remarks))}"
