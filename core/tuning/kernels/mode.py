"""The mode of `kernels` sessions."""

from rocmtune.core.session.state import Session
from rocmtune.core.tuning.mode import Mode
from rocmtune.core.tuning.view import View


class KernelMode(Mode):
    name = "kernels"
    failure_streak = 20
    progress_every_s = 10

    def owns(self, session: Session) -> bool:
        return session.server_target is None

    def view(self, session: Session) -> View:
        from rocmtune.core.tuning.kernels.view import KernelView

        return KernelView(session)
