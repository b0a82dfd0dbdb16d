"""The end of a server's own output, live while it runs."""

from rocmtune.core.serving import logs
from rocmtune.core.session.records import Launch
from rocmtune.core.session.state import Session
from rocmtune.tui.widgets.panel import TextPanel

_LINES_AT_A_GLANCE = 20
_LINES_WHEN_ZOOMED = 400


class ServerLogPanel(TextPanel):
    def __init__(self) -> None:
        super().__init__(id="server-log", title="6 Server log")

    def on_mount(self) -> None:
        self.anchor()

    def show(self, session: Session, launch: Launch | None) -> None:
        if launch is None:
            self.border_title = "6 Server log"
            self.set_text("none", lambda: [("this trial has not been launched", "faint")])
        elif self.display:
            live = ", live" if launch in session.running_launches else ""
            self.border_title = f"6 Server log: trial {launch.trial_id}, launch {launch.id}{live}"
            lines = _LINES_WHEN_ZOOMED if self.is_maximized else _LINES_AT_A_GLANCE
            subject = launch.id, logs.size_of(logs.path_of(session.folder, launch)), lines
            self.set_text(subject, lambda: [(logs.tail(session.folder, launch, lines), "plain")])
