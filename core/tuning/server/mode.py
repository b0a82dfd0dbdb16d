"""The mode of `server` sessions."""

from rocmtune.core.session.state import Session
from rocmtune.core.tuning.mode import Mode
from rocmtune.core.tuning.view import View


class ServerMode(Mode):
    name = "server"
    failure_streak = 3
    progress_every_s = 60

    def owns(self, session: Session) -> bool:
        return session.server_target is not None and not session.phases

    def view(self, session: Session) -> View:
        if session.forecast and session.settings.evaluation == "model":
            from rocmtune.core.tuning.server.forecast_view import ForecastView

            return ForecastView(session)
        from rocmtune.core.tuning.server.view import ServerView

        return ServerView(session)
