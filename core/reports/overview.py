"""What a kernel session's screen shows of all its targets, worked out once for each new result."""

from rocmtune.core.profiles import headroom
from rocmtune.core.reports import outlook
from rocmtune.core.session.ranking import Standings
from rocmtune.core.session.state import Session
from rocmtune.core.session.summary import summarise


class Overview:
    def __init__(self, session: Session, standings: Standings) -> None:
        self._session = session
        self._made_from = self._basis()
        self.summary = summarise(session, standings)
        self.projection = headroom.projection_text(session, standings)
        self.progress = outlook.progress_of(session, standings)
        self.entries = headroom.entries(session, standings)
        self.by_key = {entry.key: entry for entry in self.entries}
        self.working_on = session.first_target_underway()

    def is_current(self) -> bool:
        return self._made_from == self._basis()

    def _basis(self) -> object:
        session = self._session
        return session.results_seen, session.engine_pid, session.run.roof, session.settings
