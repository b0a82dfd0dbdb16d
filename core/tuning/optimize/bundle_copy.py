"""The copy of the bundle that `-o` asks for.

The engine writes it, because the command that asked may have been left hours before.
"""

from pathlib import Path

from rocmtune.core.errors import InputError
from rocmtune.core.session import access
from rocmtune.core.session.store import Writer

_OUTPUT = "output"


def order_a_copy(writer: Writer, output: str) -> None:
    """Stores the wish, so that it also holds after the session is stopped and resumed."""
    if phase := writer.session.phases.get("bundle"):
        phase.facts[_OUTPUT] = output
        writer.save(phase)


def copy_the_bundle(writer: Writer) -> None:
    """Writes the copy that was ordered, once the session has its own bundle."""
    session = writer.session
    phase = session.phases.get("bundle")
    if phase is None or phase.state != "done" or _OUTPUT not in phase.facts:
        return
    from rocmtune.core.tuning.optimize import bundle

    output = Path(phase.facts.pop(_OUTPUT))
    try:
        with access.usual_umask(session.folder):
            notes = bundle.write(session, output)
    except (InputError, OSError) as error:
        writer.log(f"{error}; `rocmtune export --format bundle` writes it elsewhere", "warning")
    else:
        for note in notes:
            writer.log(note, "warning")
        writer.log(f"wrote {output}")
    writer.save(phase)
