"""The table of modes, and the one place that asks which kind a session is."""

from rocmtune.core.session.state import Session
from rocmtune.core.tuning.kernels.mode import KernelMode
from rocmtune.core.tuning.mode import Mode
from rocmtune.core.tuning.optimize.mode import OptimizeMode
from rocmtune.core.tuning.server.mode import ServerMode
from rocmtune.core.tuning.view import View

MODES: list[Mode] = [KernelMode(), ServerMode(), OptimizeMode()]


def mode_of(session: Session) -> Mode:
    """Returns the first mode that owns the session. A mode is derived, and never stored."""
    return next(mode for mode in MODES if mode.owns(session))


def view_of(session: Session) -> View:
    """Returns a new view of the session."""
    return mode_of(session).view(session)
