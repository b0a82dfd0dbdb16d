"""Gives a server a compile cache of its own, where the framework has no variable for that.

ATOM keeps compiled graphs under the home folder, and leaves many settings out of their key. So each
distinct server gets another home, in which everything but that cache links to the real one. The
same lines of shell do this for a measurement and in the exported script.
"""

from collections.abc import Mapping

from rocmtune.core.serving.command import ServerCommand
from rocmtune.core.session import places
from rocmtune.core.session.settings import Value


def shell_lines(command: ServerCommand, params: Mapping[str, Value]) -> list[str]:
    """Returns no lines for a framework whose cache is safe to share."""
    cache = command.adapter.shared_cache
    if cache is None:
        return []
    baseline, changes = command.deployed({}), sorted(command.applied(params).items())
    identity = baseline.argv, sorted(baseline.env.items()), command.run.folder, changes
    digest = places.digest(repr(identity).encode())
    return [
        f"# {command.adapter.title} would load graphs that were compiled under other settings.",
        f'own_home="$HOME/.cache/rocmtune/homes/{digest}"',
        'mkdir -p "$own_home/.cache" "$HOME"/{.aiter,.triton,.cache/huggingface}',
        'for entry in "$HOME"/* "$HOME"/.[!.]* "$HOME"/.cache/*; do',
        '    name=${entry#"$HOME"/}',
        f"    case $name in .cache | .cache/rocmtune | {cache}) continue ;; esac",
        '    [[ ! -e $entry || -e $own_home/$name ]] || ln -sfT "$entry" "$own_home/$name"',
        "done",
        'export HOME="$own_home"',
    ]


def wrapped(command: ServerCommand, params: Mapping[str, Value], argv: list[str]) -> list[str]:
    """Returns the words that start the server in its own home."""
    lines = shell_lines(command, params)
    script = "\n".join(["set -eu", *lines, 'exec "$@"'])
    return ["bash", "-c", script, "rocmtune: cannot run", *argv] if lines else argv
