"""Brings a store from each format to the next.

Only a writer migrates, so an old session opens from a read-only folder too. A reader treats a table
that is missing as empty, and gives a missing column its field's default.
"""

import sqlite3
from importlib import resources

FORMAT_VERSION = 5


def bring_up_to_date(connection: sqlite3.Connection) -> None:
    """Runs the migrations that the store lacks, each in a transaction of its own.

    A new store takes the same steps from format 0, so it cannot differ from a migrated one.
    """
    version = connection.execute("PRAGMA user_version").fetchone()[0]
    for step in range(version + 1, FORMAT_VERSION + 1):
        script = resources.files(__package__).joinpath(f"format_{step}.sql").read_text()
        connection.executescript(f"BEGIN; {script} PRAGMA user_version={step}; COMMIT;")
