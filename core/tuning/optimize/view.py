"""The view of a session of `optimize`, `profile` or `verify`."""

import dataclasses
import shlex

from rocmtune.core.errors import RocmtuneError
from rocmtune.core.io import markdown
from rocmtune.core.io.display import as_table, duration_text, percent_text, shortened
from rocmtune.core.profiles import headroom
from rocmtune.core.session import database, store
from rocmtune.core.session.optimization import BUNDLE_FOLDER, KERNELS_FOLDER
from rocmtune.core.session.records import Profile
from rocmtune.core.session.summary import hardware_text
from rocmtune.core.tuning.kernels.view import KernelView
from rocmtune.core.tuning.optimize import changes, time_plan, wording
from rocmtune.core.tuning.optimize.facts import ProfileFacts
from rocmtune.core.tuning.server import baseline_reading, budget, descriptions
from rocmtune.core.tuning.server.view import ServerView
from rocmtune.core.tuning.view import (
    BESIDE_THE_SESSION,
    PLAY_HINT,
    Headline,
    Remark,
    Roofline,
    Rows,
    Section,
    gain_words,
)

_WIDEST_CELL = 110


class OptimizeView(ServerView):
    """This view shows a server's phases, and what became of each change that they proposed."""

    def outcome(self) -> str:
        return wording.outcome_text(self.session)

    def activity(self) -> str:
        phase = self.session.current_phase
        if phase is None or self.session.engine_pid is None:
            return super().activity()
        launch = descriptions.activity_text(self.session)
        return f"{phase.name}: {launch or phase.activity or 'starting'}"

    def progress(self) -> float | None:
        limit_s = self.session.settings.time_s
        return min(self.session.run.elapsed_s / limit_s, 1.0) if limit_s else None

    def headline(self) -> Headline:
        session, verdict = self.session, wording.verdict_of(self.session)
        waiting = [each.name for each in session.phases.values() if each.state == "waiting"]
        remarks = [
            Remark("Time", wording.shortage_text(session) or "", is_a_warning=True),
            Remark("Now", self.activity() if session.engine_pid else ""),
            Remark("Baseline", self._bottlenecks_text()),
            Remark("Next", ", ".join(waiting) or self._advice_at_the_end()),
            Remark("Outlook", "" if verdict else budget.noise_text(session, self.target) or ""),
            *(Remark(label, text or "") for label, text in self._what_is_measured().items()),
        ]
        return Headline(
            progress=self._progress_text(),
            hardware=hardware_text(session.run.environment),
            subject=self._title(),
            outcome=self.outcome(),
            verdict="faster" if verdict else None,
            gain=gain_words(verdict.speedup) if verdict else None,
            remarks=[each for each in remarks if each.text],
        )

    def _progress_text(self) -> str:
        session, names = self.session, list(self.session.phases)
        if (phase := session.current_phase) is None:
            return self.clock_text()
        end = "" if session.settings.time_s else "; it has no time limit, and t sets one"
        return f"phase {names.index(phase.name) + 1} of {len(names)}, {self.clock_text()}{end}"

    def _advice_at_the_end(self) -> str:
        if wording.verdict_of(self.session):
            return f"e exports the bundle; {PLAY_HINT}"
        if time_plan.phases_left_undone(self.session):
            return "t adds time, and the session then carries on"
        is_over = self.session.state == "finished" and "verify" in self.session.phases
        return "keep the command that you run today" if is_over else ""

    def status_text(self) -> str:
        session, run = self.session, self.session.run
        tables = [self._phase_table()]
        if changes.in_play(session):
            tables.append(self._change_table())
        elif session.profile and "verify" not in session.phases:
            tables.append(_profile_table(session.profile))
        closing = [
            f"{session.state} on {hardware_text(run.environment)}: {self.subject()}, "
            f"{duration_text(run.elapsed_s)}",
            wording.end_text(session) if session.engine_pid else None,
            self._weights_line(),
            baseline_reading.text_of(session, self.target),
            *wording.gate_lines(session),
            *descriptions.sides_of(session, wording.verdict_of(session)),
            self.outcome() if "verify" in session.phases else None,
            wording.shortage_text(session),
            run.failure or run.refusal,
        ]
        return "\n\n".join([*map(_table_text, tables), "\n".join(filter(None, closing))])

    def status_json(self) -> dict[str, object]:
        session, verify = self.session, self.session.phases.get("verify")
        fields = ("name", "state", "spent_s", "budget_s", "note")
        optimization = {
            "outcome": self.outcome(),
            "is_proven_faster": wording.verdict_of(session) is not None,
            "verdict": verify and verify.verdict and dataclasses.asdict(verify.verdict),
            "projected_gain": wording.projected_gain(session),
            "phases": [
                {name: getattr(each, name) for name in fields} for each in session.phases.values()
            ],
            "changes": [dataclasses.asdict(each) for each in changes.in_play(session)],
        }
        return super().status_json() | {"optimization": optimization}

    def findings(self) -> list[Section]:
        session, verdict = self.session, wording.verdict_of(self.session)
        sides = descriptions.sides_of(session, verdict)
        lines = [
            self.outcome(),
            *sides,
            *wording.gate_lines(session),
            baseline_reading.text_of(session, self.target),
            wording.shortage_text(session),
        ]
        found = [Section("", markdown.bullets(lines))]
        if changes.in_play(session):
            found.append(Section("Changes", self._change_table()))
        found.append(Section("Phases", self._phase_table()))
        found += self._search_sections(are_trials_in_the_summary=False)
        found += self._kernel_sections()
        if verdict:
            name = shlex.quote(session.folder.resolve().name)
            export = f"rocmtune export {name} --format bundle -o bundle"
            found.append(
                Section(
                    "How to apply",
                    markdown.code(f"{BESIDE_THE_SESSION}\n{export}\nbundle/serve.sh"),
                )
            )
        return found

    def next_step(self) -> str:
        # The console starts sooner without the profile's readers.
        from rocmtune.core.tuning.server import profile_outputs

        session = self.session
        if "bundle" in session.phases:
            bundle = session.folder / BUNDLE_FOLDER
            return f"the bundle is {bundle}; its README.md says how to use it"
        phase = session.phases["profile"]
        if phase.state != "done":
            raise RocmtuneError(f"nothing was recorded: {phase.note}")
        folder = session.folder / profile_outputs.FOLDER
        inputs = [str(folder / name) for name in ProfileFacts.of(session).inputs]
        return f"tune its kernels: {shlex.join(['rocmtune-tui', *inputs])}"

    def _kernel_sections(self) -> list[Section]:
        """Returns the sections on the inner session of kernels, or else those on the profile."""
        session = self.session
        if database.is_session(folder := session.folder / KERNELS_FOLDER):
            return [
                Section(each.title and f"Kernels: {each.title}", each.content, False)
                for each in KernelView(store.load(folder)).target_sections()
            ]
        if profile := session.profile:
            return [
                Section("Profile", _profile_table(profile), "verify" not in session.phases),
                Section("Roofline", Roofline(headroom.profiled_entries(profile)), False),
            ]
        return []

    def _phase_table(self) -> Rows:
        rows = [wording.phase_cells(self.session, each) for each in self.session.phases.values()]
        return [list(wording.PHASE_HEADER), *rows]

    def _change_table(self) -> Rows:
        rows = map(wording.change_cells, changes.in_play(self.session))
        return [list(wording.CHANGE_HEADER), *rows]


def _profile_table(profile: Profile) -> Rows:
    rows = [
        [each.name, percent_text(each.share, 1), percent_text(each.attainment), each.advice]
        for each in headroom.profiled_entries(profile)
    ]
    return [["kernel", "share", "of roof", ""], *rows]


def _table_text(rows: Rows) -> str:
    return "\n".join(as_table([[shortened(cell, _WIDEST_CELL) for cell in row] for row in rows]))
