"""Writes the copy of the bundle that `-o` asks for.

The engine writes it, because the command that asked may have been left hours before.
"""

from pathlib import Path

from rocmtune.core.errors import InputError
from rocmtune.core.session import access
from rocmtune.core.session.store import Writer
from rocmtune.core.tuning.optimize.facts import BundleFacts


def order_a_copy(writer: Writer, output: str) -> None:
    """Stores the wish, so that it also holds after the session is stopped and resumed."""
    if phase := writer.session.phases.get("bundle"):
        BundleFacts(output=output).add_to(phase)
        writer.save(phase)


def copy_the_bundle(writer: Writer) -> None:
    """Writes the copy that was ordered, once the session has its own bundle."""
    session = writer.session
    phase = session.phases.get("bundle")
    if phase is None or phase.state != "done":
        return
    if (facts := BundleFacts.of(session)).output is None:
        return
    from rocmtune.core.tuning.optimize import bundle

    output = Path(facts.output)
    facts.remove_from(phase)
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
