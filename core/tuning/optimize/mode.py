"""The mode of `optimize` sessions."""

from rocmtune.core.session.state import Session
from rocmtune.core.tuning.server.mode import ServerMode
from rocmtune.core.tuning.view import View


class OptimizeMode(ServerMode):
    name = "optimize"

    def owns(self, session: Session) -> bool:
        return bool(session.phases)

    def view(self, session: Session) -> View:
        from rocmtune.core.tuning.optimize.view import OptimizeView

        return OptimizeView(session)
