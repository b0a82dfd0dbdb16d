"""This module holds what the screens of all sessions share."""

import asyncio
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any, Literal, TypeVar, cast

from rocmtune.core.client.commands import Batch, Control, Retry, Undo
from rocmtune.core.client.delivery import is_read_only
from rocmtune.core.engine import steering
from rocmtune.core.errors import RocmtuneError
from rocmtune.core.io.display import printable
from rocmtune.core.session import store
from rocmtune.core.session.records import Target, Trial, Verb
from rocmtune.core.session.state import Session
from rocmtune.tui.headline import headline_lines
from rocmtune.tui.panels.state import SessionState
from rocmtune.tui.screens.base import PanelScreen, Play
from rocmtune.tui.screens.comparison import comparison_form
from rocmtune.tui.text import Piece, badge, tone_of
from rocmtune.tui.widgets import forms
from rocmtune.tui.widgets.dialogs import Dialog, LeaveDialog, TextDialog
from rocmtune.tui.widgets.table_panel import TablePanel

_CELLS_SENT_PER_S = 4000
_PAUSE_IN_TYPING_S, _UNNOTICED_S, _STALEST_S = 0.5, 0.02, 10
_TOGGLES: dict[str, tuple[str, Verb]] = {
    "pause": ("paused", "resume"),
    "prune": ("pruned", "unprune"),
    "pin": ("pinned", "unpin"),
}


_State = TypeVar("_State", bound=SessionState)


class LiveScreen(PanelScreen[_State]):
    """A live screen follows a session's store, and sends the operator's keys as commands."""

    def __init__(self, state: _State) -> None:
        super().__init__(state)
        self.session = session = state.session
        self.part_of: Session | None = None
        """This is the session of `optimize` whose screen has opened this one, if there is one."""
        self._last_key_at = self._polled_at = self._poll_took_s = 0.0
        # What an earlier command was refused for is not news.
        self._last_problem = session.run.refusal if session.engine_pid is None else None

    def on_mount(self) -> None:
        self.set_timer(self._refresh_s, self._tick)

    @property
    def _refresh_s(self) -> float:
        """Returns the time between updates.

        A large terminal is updated less often, so that it needs no faster link.
        """
        by_size_s = self.app.size.area / _CELLS_SENT_PER_S
        return self.preferences.refresh_s or min(max(by_size_s, 0.5), 3)

    def on_key(self) -> None:
        self._last_key_at = time.monotonic()

    def _tick(self) -> None:
        now = time.monotonic()
        is_typing = now - self._last_key_at < _PAUSE_IN_TYPING_S
        would_hold_up_a_key = is_typing and self._poll_took_s > _UNNOTICED_S
        if not would_hold_up_a_key or now - self._polled_at > _STALEST_S:
            self._poll()
        self.set_timer(self._refresh_s, self._tick)

    def headline(self) -> list[list[Piece]]:
        state = self.session.state
        # Green is kept for a gain.
        badges = [badge(state.upper(), "plain" if state == "finished" else tone_of(state))]
        if self.session.played_at:
            badges.insert(0, badge("A RECORDING", "warning"))
        elif is_read_only():
            badges.append(badge("READ-ONLY", "warning"))
        return headline_lines(self.state.view, badges, self.app.size)

    @property
    def trial(self) -> Trial | None:
        """Returns the selected trial."""
        return self.state.trial

    @property
    def takes_more_targets(self) -> bool:
        """Returns whether the form that adds time and trials offers more targets too."""
        return False

    @property
    def subject(self) -> Target | Trial | None:
        """Returns what a key acts on while no row is marked."""
        return self.trial

    @property
    def marked(self) -> list[Target | Trial]:
        """Returns the marked rows, which a key acts on in place of the subject."""
        return []

    @property
    def why_no_subject(self) -> str:
        return "there is no trial yet"

    def _poll(self) -> None:
        if not self.is_running:
            return  # A command's answer can come after the screen has closed.
        problem, self._polled_at = None, time.monotonic()
        try:
            if store.refresh(self.session):
                self.redraw()
                self._poll_took_s = time.monotonic() - self._polled_at
            problem = self.session.run.refusal or self.session.run.failure
        except RocmtuneError as error:
            problem = str(error)
        if isinstance(self.app.screen, Dialog):
            return  # A second dialog would take the first one's keys, and be closed in its place.
        if problem and problem != self._last_problem:
            self.app.push_screen(TextDialog("Not tuning (esc closes)", problem))
        self._last_problem = problem

    async def _carry_out(self, work: Callable[[], str]) -> bool:
        """Runs a command in a thread, shows its answer, and returns whether it succeeded.

        A key's action awaits this, so that the next key sees the result.
        """
        try:
            self._say(await asyncio.to_thread(work))
        except (RocmtuneError, OSError) as error:
            self.notify(printable(str(error)), severity="error", markup=False)
            return False
        return True

    def _say(self, message: str | None) -> None:
        super()._say(message)
        if message:
            self._poll()

    async def action_pause_session(self) -> None:
        whole = self.part_of or self.session
        folder = whole.folder
        if whole.state == "running":
            await self._carry_out(lambda: steering.send(folder, Control("pause")))
        elif whole.state == "finished" and not steering.awaits_confirmation(folder):
            self._say("the session is finished, with nothing left to time")
        else:
            await self._carry_out(lambda: steering.resume(folder))

    async def action_mark(self, verb: Literal["pause", "prune", "pin"]) -> None:
        self.state.is_following = False
        subjects = self.marked or [each for each in [self.subject] if each]
        if not subjects:
            self._say(self.why_no_subject)
            return
        mark, opposite = _TOGGLES[verb]

        def is_on(subject: Target | Trial) -> bool:
            if verb == "prune" and isinstance(subject, Trial):
                return self.session.is_pruned(subject)
            return bool(getattr(subject, mark))

        chosen = opposite if all(map(is_on, subjects)) else cast(Verb, verb)
        controls = [
            Control(chosen, trial_id=each.id)
            if isinstance(each, Trial)
            else Control(chosen, target_id=each.id)
            for each in subjects
        ]
        command = Batch(controls) if len(controls) > 1 else controls[0]
        if await self._carry_out(lambda: steering.send(self.session.folder, command)):
            for table in self.query(TablePanel):
                if table.marks:
                    table.drop_marks_or_filter()

    def action_add(self) -> None:
        if is_read_only():
            self._say("this console is read-only")
        else:
            whole = self.part_of or self.session
            form = forms.addition_form(whole, with_targets=self.takes_more_targets)
            self.app.push_screen(form, self._say)

    def action_play(self) -> None:
        self.open(Play((self.part_of or self.session).folder))

    async def screen_of_part(
        self, kind: "type[LiveScreen[Any]]", folder: Path
    ) -> "LiveScreen[Any]":
        """Returns a screen of this kind for a part of the session, which is in that folder."""
        make: Callable[[Session], LiveScreen[Any]] = cast(Any, kind)
        return make(store.load(folder))

    def action_compare_sessions(self) -> None:
        self.app.push_screen(comparison_form(None, self.session.folder), self.open)

    async def action_undo(self) -> None:
        await self._carry_out(lambda: steering.send(self.session.folder, Undo()))

    async def action_retry(self) -> None:
        if (trial := self.trial) is None:
            self._say(self.why_no_subject)
        else:
            await self._carry_out(lambda: steering.send(self.session.folder, Retry(trial.id)))

    def action_export(self) -> None:
        # Imported here so that the console starts without every format.
        from rocmtune.tui.widgets.export_form import export_form

        self.app.push_screen(export_form(self.session, self.trial), self._exported)

    def action_leave(self) -> None:
        if self.part_of:
            self.dismiss()
        elif self.session.engine_pid is None or is_read_only():
            self.app.exit(self.session.folder)
        else:
            self.app.push_screen(LeaveDialog("Leave"), self._leave)

    async def _leave(self, keep_tuning: bool | None) -> None:
        if keep_tuning is None:
            return
        if keep_tuning or await self._carry_out(lambda: steering.stop(self.session.folder)):
            self.app.exit(self.session.folder)
