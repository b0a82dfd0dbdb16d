"""Tells a server's command, script or manifest from the inputs of `tune`, in what was typed."""

import contextlib
import os
import shlex
from collections.abc import Collection
from dataclasses import dataclass
from pathlib import Path

from rocmtune.core.errors import InputError
from rocmtune.core.inputs import kernel_names
from rocmtune.core.inputs.python_file import is_definition_file
from rocmtune.core.serving import run_file
from rocmtune.core.serving.deployments import reader
from rocmtune.core.serving.deployments.reader import Deployment, SeveralServersError

_SUFFIXES_OF_DEPLOYMENTS = (".sh", ".bash", ".yaml", ".yml", ".sbatch", ".slurm", ".md")


@dataclass(frozen=True)
class Given:
    """What was given is either some inputs, or the text or the file that starts a server."""

    inputs: tuple[str, ...] = ()
    server: str | Path | None = None

    @property
    def is_a_run_file(self) -> bool:
        return any(map(run_file.is_run_file, self.inputs))

    def deployment(self, choice: str | None = None) -> Deployment | None:
        """Returns the server, if one was given. `choice` picks one of several."""
        if isinstance(self.server, Path):
            return reader.from_file(self.server, choice=choice)
        return reader.from_text(self.server, choice=choice) if self.server else None


def understand(text: str, bundled: Collection[str] = ()) -> Given:
    """Returns what kind of thing the text is. It runs nothing, and reads only small files.

    The `bundled` names are inputs too, though they are not paths.
    """
    names = _names_in(text.strip(), bundled)
    if names is None:
        return Given(server=text)
    if len(names) == 1 and _starts_a_server(Path(names[0])):
        return Given(server=Path(names[0]))
    return Given(tuple(names))


def _names_in(text: str, bundled: Collection[str]) -> list[str] | None:
    """Returns the names in the text, which is one path or a shell's words. A command has none."""
    if os.path.lexists(whole := os.path.expanduser(text)):  # noqa: PTH111 - it never raises
        return [whole]
    try:
        names = [os.path.expanduser(word) for word in shlex.split(text)]  # noqa: PTH111
    except ValueError:
        return None
    are_inputs = all(name in bundled or _may_be_an_input(name) for name in names)
    return names if len(names) == 1 or are_inputs else None


def _may_be_an_input(word: str) -> bool:
    if kernel_names.is_kernel_name(word):
        return True
    if os.path.lexists(word):
        return os.path.isdir(word) or "." in Path(word).name  # noqa: PTH112
    return not word.startswith("-") and "=" not in word and ("/" in word or "." in word)


def _starts_a_server(path: Path) -> bool:
    if path.suffix.lower() in _SUFFIXES_OF_DEPLOYMENTS:
        return True
    if run_file.is_run_file(path.name) or is_definition_file(str(path)):
        return False
    # A pipe could be read only once.
    if not os.path.isfile(path):  # noqa: PTH113 - Path.is_file raises on odd names
        return False
    with contextlib.suppress(InputError):
        with contextlib.suppress(SeveralServersError):
            reader.from_file(path)
        return True
    return False
