"""Inductor's lookup table, which names each kernel by a hash of its source."""

import contextlib
import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from rocmtune.core.backends.export import Deployment, Pick, file_at
from rocmtune.core.errors import InputError
from rocmtune.core.io.files import read_text
from rocmtune.core.io.json_text import parse_json
from rocmtune.core.session.state import Session

CONSUMERS = ("inductor",)
FORMAT_VERSION = 1


def lookup_table(session: Session, picks: Sequence[Pick], output: Path) -> Deployment:
    environment, path = session.run.environment, file_at(output, "inductor.json")
    assert environment is not None
    # Inductor looks up only hashes, and in an entry only its blocks, warps and stages.
    about = {"format_version": FORMAT_VERSION, "device": environment.name, **environment.toolchain}
    ours = {pick.target.spec["_key"] for pick in picks}
    table = {key: entry for key, entry in _earlier_entries(path).items() if key not in ours}
    table |= {"rocmtune": about} | {
        str(p.target.spec["_key"]): {**p.winner.params, "num_stages": 1, "target": p.target.name}
        for p in picks
        if p.winner
    }
    activation = [
        "import json, pathlib, torch._inductor.config as inductor",
        f"inductor.autotune_lookup_table = json.loads(pathlib.Path({str(path)!r}).read_text())",
        "inductor.compile_threads = 1  # its compiling processes miss some entries",
    ]
    return Deployment({path: json.dumps(table, indent=2) + "\n"}, activation)


def _earlier_entries(path: Path) -> dict[str, Any]:
    if not path.is_file():
        return {}
    with contextlib.suppress(InputError):
        entries = parse_json(read_text(path), path)
        if isinstance(entries, dict) and all(isinstance(each, dict) for each in entries.values()):
            return entries
    raise InputError(f"{path} is not a lookup table of Inductor's, and is not overwritten")
