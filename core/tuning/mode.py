"""The interface of a mode, which is one kind of session."""

from abc import ABC, abstractmethod

from rocmtune.core.session.state import Session
from rocmtune.core.tuning.view import View


class Mode(ABC):
    """A mode holds all that differs between the kinds of session."""

    name: str
    failure_streak: int
    """This many failed trials in a row deserve a notification."""
    progress_every_s: float
    """A run in the foreground prints its progress this often."""

    @abstractmethod
    def owns(self, session: Session) -> bool:
        """Returns whether the session is of this kind."""

    @abstractmethod
    def view(self, session: Session) -> View:
        """Returns a new view of the session."""
