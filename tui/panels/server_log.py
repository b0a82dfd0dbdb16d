"""This module holds the panel of a server's own output."""

from rocmtune.core.serving import logs
from rocmtune.tui.panels.state import ServerState
from rocmtune.tui.widgets.panel import TextPanel

_LINES_AT_A_GLANCE = 20
_LINES_WHEN_ZOOMED = 400


class ServerLogPanel(TextPanel[ServerState]):
    """This panel shows the end of the running launch's log, or of the selected trial's last."""

    ID = "server-log"
    TITLE = "Server log"

    def on_mount(self) -> None:
        self.anchor()

    def show(self, state: ServerState) -> None:
        session, trial = state.session, state.trial
        launch = session.current_launch if state.is_following else None
        if launch is None and trial:
            launch = next(reversed(session.launches_of(trial)), None)
        if launch is None:
            self.set_title(self.TITLE)
            self.set_text([("this trial has not been launched", "faint")])
        elif session.played_at and launch in session.running_launches:
            # The file has the whole launch, and does not say when each line came.
            self.set_title(f"{self.TITLE}: trial {launch.trial_id}, launch {launch.id}")
            self.set_text([("A recording shows a launch's log once it has ended.", "faint")])
        elif self.display:
            live = ", live" if launch in session.running_launches else ""
            self.set_title(f"{self.TITLE}: trial {launch.trial_id}, launch {launch.id}{live}")
            lines = _LINES_WHEN_ZOOMED if self.is_maximized else _LINES_AT_A_GLANCE
            subject = launch.id, logs.size_of(logs.path_of(session.folder, launch)), lines
            self.set_text_lazily(
                subject, lambda: [(logs.tail(session.folder, launch, lines), "plain")]
            )
