"""Decides which changes are kept: each must pass its audit and gain, and so must all together."""

import itertools
from collections.abc import Callable

from rocmtune.core.io.display import first_line
from rocmtune.core.session.optimization import CheckLaunch
from rocmtune.core.session.records import Verdict
from rocmtune.core.session.store import Writer
from rocmtune.core.tuning.optimize import changes, gate_scores
from rocmtune.core.tuning.optimize.audit import Audit
from rocmtune.core.tuning.optimize.checks import Checks, Ids, is_a_timed_audit
from rocmtune.core.tuning.optimize.facts import VerifyFacts
from rocmtune.core.tuning.optimize.rounds import Launches, Rounds
from rocmtune.core.tuning.optimize.time_plan import (
    FEWEST_TO_VERIFY,
    OutOfTimeError,
    launches_to_compare,
)
from rocmtune.core.tuning.server import trimming
from rocmtune.core.tuning.server.budget import typical_launch_s
from rocmtune.core.tuning.server.lifecycle import Steps
from rocmtune.core.tuning.server.sequential import (
    SequentialTest,
    spread_of,
)

_WIDEST_USEFUL_SPREAD = 0.13


class Verification:
    """A verification audits the proposed changes, times each, and then proves those that gain."""

    def __init__(self, writer: Writer, launch: Callable[[CheckLaunch], Steps[None]]) -> None:
        """Takes a `launch` that fills the record in and stores it, or raises OutOfTimeError."""
        self._writer, self._session = writer, writer.session
        self._settings, self._phase = writer.session.settings, writer.session.phases["verify"]
        self._checks = checks = Checks(writer, launch)
        self._audit, self._rounds = Audit(writer, checks), Rounds(writer.session, checks)

    def run(self) -> Steps[None]:
        """Keeps or drops every proposed change. One that time leaves undecided is dropped."""
        try:
            if sound := (yield from self._audit.sound_among(self._checks.every)):
                yield from self._weigh(sound)
        except OutOfTimeError:
            self._phase.was_short_of_time = True
            undecided = [c.id for c in changes.in_play(self._session) if c.state == "proposed"]
            self._checks.settle(undecided, "dropped", changes.NOT_VERIFIED)

    def _weigh(self, every: Ids) -> Steps[None]:
        """Times all changes against all but each, and keeps those whose gain is then proven."""
        groups = self._groups_of(every)
        without = {group: self._checks.without(every, group) for group in groups}
        servers = list(dict.fromkeys([(), every, *without.values()]))
        rounds = yield from self._rounds.launch(
            "each",
            servers,
            [(every, rest) for rest in servers if rest != every],
            kept_back=1 + FEWEST_TO_VERIFY if len(groups) > 1 else 0,
            made=self._timed_audits(every),
        )
        if failure := rounds[every][-1].failure:
            self._checks.settle(
                every, "dropped", f"the server fails under load: {first_line(failure)}"
            )
            return
        reasons = {group: self._effect_of(group, rounds, every, without[group]) for group in groups}
        idle = [group for group in groups if reasons[group][0] is False]
        # Where noise hides every single gain, the proof is tried on those that at least lead.
        behind = [group for group in idle if not self._leads(group)]
        chosen = (
            self._checks.without(every, tuple(itertools.chain(*idle)))
            or self._checks.without(every, tuple(itertools.chain(*behind)))
            or every
        )
        why_kept = "it gains only together with other changes"
        try:
            whole, verdict = yield from self._prove(
                chosen, every, rounds, may_restore=len(idle) > 1
            )
        except OutOfTimeError:
            self._phase.was_short_of_time = True
            whole, verdict = every, self._rounds.judge(rounds, every, (), choices=len(rounds) - 1)
            why_kept = "its own gain is not proven, and no time was left to prove the rest alone"
        if verdict and verdict.outcome == "faster" and self._checks.gated(whole):
            # Whichever way the proof went, exactly what is kept must have passed.
            if cause := (yield from self._audit.rejection_reason(whole)):
                self._checks.settle(every, "dropped", cause)
                return
            verdict.accuracy = gate_scores.verdict_on(self._session, whole)
            for each in self._checks.gated(whole):
                self._session.changes[each].accuracy = verdict.accuracy
        self._phase.verdict = verdict
        for group, (does_gain, reason) in reasons.items():
            is_kept = verdict is not None and verdict.outcome == "faster" and group[0] in whole
            if is_kept and not does_gain:
                reason = None if whole == group else why_kept
            elif does_gain and not is_kept:
                reason = "with it, the server is not proven faster than the baseline"
            self._checks.settle(group, "kept" if is_kept else "dropped", reason)

    def _leads(self, group: Ids) -> bool:
        verdict = self._session.changes[group[0]].verdict
        return verdict is not None and verdict.speedup > 1 + self._settings.margin

    def _effect_of(
        self, group: Ids, rounds: Launches, every: Ids, rest: Ids
    ) -> tuple[bool, str | None]:
        if rounds[rest][-1].failure:
            return True, "the server fails without it"
        verdict = self._rounds.judge(rounds, every, rest)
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
        self, chosen: Ids, every: Ids, earlier: Launches, *, may_restore: bool
    ) -> Steps[tuple[Ids, Verdict | None]]:
        """Returns the changes to keep if the verdict is `faster`, and that verdict."""
        if cause := (yield from self._audit.rejection_reason(chosen)):
            self._writer.log(f"without the idle changes, {cause}", "warning")
            if chosen == every:
                return chosen, None
            chosen = every
        if chosen in earlier and not earlier[chosen][-1].failure:
            # These launches also chose it, so their risk is shared among all the choices.
            verdict = self._rounds.judge(earlier, chosen, (), choices=len(earlier) - 1)
            is_hopeless = SequentialTest.of(self._settings).rules_out_a_gain(verdict)
            if verdict.outcome != "inconclusive" or is_hopeless or len(earlier) == 2:
                return chosen, verdict
        # Changes that overlap, or are each too small to show, may still matter together.
        servers = list(dict.fromkeys([(), chosen, every if may_restore else chosen]))
        comparisons = [(ours, theirs) for theirs, ours in itertools.combinations(servers, 2)]
        rounds = yield from self._rounds.launch("whole", servers, comparisons, kept_back=0, made={})
        running = [each for each in servers[1:] if not rounds[each][-1].failure]
        if len(running) > 1 and self._rounds.judge(rounds, every, chosen).outcome == "faster":
            running.remove(chosen)
        if not running:
            return chosen, None
        return running[0], self._rounds.judge(rounds, running[0], (), choices=len(servers) - 1)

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
            [shown, *((each,) for each in self._checks.among(every, leaving=shown))],
            [shown, self._checks.among(every, leaving=shown + tables), tables],
            [self._checks.among(every, leaving=tables), tables],
            [every],
        ]
        return [[group for group in groups if group] for groups in divisions]

    def _timed_audits(self, every: Ids) -> dict[Ids, CheckLaunch]:
        """Returns the audits of the baseline and of these changes, if they make a timed pair."""
        audits = {ids: self._checks.stored("audit", ids, 0)[-1:] for ids in ((), every)}
        timed = {
            ids: check
            for ids, found in audits.items()
            for check in found
            if check.results and is_a_timed_audit(self._session, check)
        }
        return timed if len(timed) == len(audits) else {}
