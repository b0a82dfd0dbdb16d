"""This module finds the rows that a session or a file has for the performance database."""

from collections.abc import Sequence
from pathlib import Path

from rocmtune.core.errors import InputError
from rocmtune.core.estimate import database_rows, results_table
from rocmtune.core.estimate.database import DatabaseRow
from rocmtune.core.estimate.system import System
from rocmtune.core.io.files import read_text
from rocmtune.core.planning.modelled_server import ModelledServer
from rocmtune.core.session import database, store
from rocmtune.core.session.state import Session


def rows_of_session(session: Session) -> Sequence[DatabaseRow]:
    """Returns a session's kernel timings, or its server's results if those can be modelled."""
    target = session.server_target
    if target is None:
        return database_rows.kernel_rows_of_session(session)
    try:
        server = ModelledServer(session, target)
        observations = server.observations()
    except InputError:
        return []
    # With --system, results from one kind of device must not pass for another's.
    if server.measured_on != server.system:
        return []
    version = next((launch.version for launch in session.launches.values() if launch.version), "")
    return [database_rows.serving_row_of(each, version, session.folder) for each in observations]


def rows_in(path: Path, models: Path | None, only: System | None) -> Sequence[DatabaseRow]:
    """Returns the rows of a session, one of AITER's tables, or a table of serving results."""
    if database.is_session(path):
        if rows := rows_of_session(store.load(path)):
            return rows
        raise InputError(f"{path} has no result that the estimator can use")
    if not results_table.is_results_table(read_text(path)):
        return database_rows.kernel_rows_of_aiter_table(path, only)
    if models is None:
        raise InputError(
            f"{path} holds serving results; give --models, the folder of their configs"
        )
    return [
        database_rows.serving_row_of(e, "", path)
        for e in results_table.read_observations(path, models)
    ]
