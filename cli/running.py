"""Runs a click command under the exit-code contract, and prints text that came from outside."""

import gc
import os
import sys
from collections.abc import Iterable, Sequence
from typing import NoReturn

import click

from rocmtune.core.errors import RocmtuneError
from rocmtune.core.io.display import printable

# Far above the default, since a session's records are many and all stay.
_OBJECTS_BETWEEN_COLLECTIONS = 50_000


def say(text: str) -> None:
    """Prints progress or advice, which goes to standard error."""
    click.echo(printable(text), err=True)


def warn(notes: Iterable[str]) -> None:
    for note in notes:
        say(f"warning: {note}")


def _advise_on_quoting(words: list[str]) -> None:
    """Says so if a server's command stands among our own words, which then take its flags."""
    from rocmtune.core.serving.adapters import ADAPTERS

    def has_the_program(program: Sequence[str]) -> bool:
        name = [word for word in program if not word.startswith(("-", "python"))]
        return bool(name) and any(words[at : at + len(name)] == name for at in range(len(words)))

    if "--" not in words and any(has_the_program(each.program) for each in ADAPTERS.values()):
        say("Put the server's command in quotes, as in --from-command '...' or --command '...'.")


def run(command: click.Command) -> NoReturn:
    """Runs a command, and turns an expected error into one line and an exit status."""
    gc.freeze()
    gc.set_threshold(_OBJECTS_BETWEEN_COLLECTIONS)
    try:
        command.main(prog_name=command.name)
    except SystemExit as end:
        if end.code == click.UsageError.exit_code:
            _advise_on_quoting(sys.argv[1:])
        raise
    except RocmtuneError as error:
        say(f"error: {error}")
        sys.exit(error.exit_code)
    except UnicodeEncodeError as error:
        say(f"error: this locale cannot spell {error.object[:200]!a}; set LC_ALL=C.UTF-8")
        sys.exit(2)
    except OSError as error:
        place = f"{os.fsdecode(error.filename)}: " if error.filename else ""
        say(f"error: {place}{error.strerror or error}")
        sys.exit(1)
    finally:
        gc.freeze()  # The last search for garbage would take a third of a quick command's time.
