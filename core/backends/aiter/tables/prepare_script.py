"""Makes AITER ready for the tuned table beside this script. It exits with 1 if the table is unsafe.

rocmtune writes a copy of this file next to a table that needs it, with the table's needs at its
end. Run it before each start of the server; it needs only Python, and changes nothing installed.
"""

import contextlib
import csv
import hashlib
import importlib.util
import json
import os
import shutil
import sys
from pathlib import Path
from typing import Any

JIT_FOLDER = "aiter-jit"
OPUS_MODULE = "module_deepgemm_opus"


class UnsafeTableError(Exception):
    """The table must not be loaded here. The message says why."""


def build_of(library: Path) -> dict[str, str]:
    """Identifies a build of hipBLASLt by its library, and by the ROCm that is selected."""
    digest = hashlib.sha256()
    with library.open("rb") as file:
        while block := file.read(1 << 20):
            digest.update(block)
    rocm = Path(os.environ.get("ROCM_PATH") or "/opt/rocm").resolve()
    return {"library": str(library), "sha256": digest.hexdigest(), "rocm": str(rocm)}


def require_the_same_hipblaslt(build: dict[str, str]) -> None:
    library = Path(build["library"])
    if not library.is_file() or build_of(library) != build:
        raise UnsafeTableError(
            f"its hipBLASLt rows were tuned with another build ({library}). Here their numbers "
            "could select kernels that give wrong results; tune them again"
        )


def _aiters_folder() -> Path:
    spec = importlib.util.find_spec("aiter")
    if spec is None or not spec.submodule_search_locations:
        raise UnsafeTableError(f"{sys.executable} has no AITER")
    return Path(spec.submodule_search_locations[0])


def stamp_of_aiter(source: Path) -> str:
    """Identifies a module that the installed AITER builds from that file."""
    sources = [source, _aiters_folder() / "_version.py", _aiters_folder() / "jit" / "core.py"]
    return hashlib.sha256(b"".join(p.read_bytes() for p in sources if p.is_file())).hexdigest()


def list_the_opus_kernels(table: Path, folder: Path, built_in: str) -> Path:
    """Adds the table's Opus kernels to those that AITER will build, and returns their list.

    AITER's build does not read the bf16 table's variable, but only a list of numbers. Two tables
    share the module, so the list only grows.
    """
    ours, name = folder / "opus_kernels.json", "compiled_kids_opus.json"
    earlier = [path for path in (ours, _prebuilt(built_in) / "build" / name) if path.is_file()]
    with table.open(newline="") as lines:
        rows = [row for row in csv.DictReader(lines) if row.get("libtype") == "opus"]
    try:
        numbers = {int(number) for path in earlier for number in json.loads(path.read_text())}
        numbers |= {int(row.get("solidx") or row["kernelId"]) for row in rows}
    except (KeyError, TypeError, ValueError) as error:
        raise UnsafeTableError(f"the numbers of its Opus kernels cannot be read: {error}") from None
    (folder / "build").mkdir(exist_ok=True)
    for path in (ours, folder / "build" / name):
        # Several servers may be starting at once, and none must read half a list.
        draft = path.with_suffix(f".{os.getpid()}")
        draft.write_text(json.dumps(sorted(numbers)))
        draft.replace(path)
    return ours


def remove_if_stale(folder: Path, module: str, source: Path) -> None:
    """Removes a module of our own unless its stamp says that it is for this file and this AITER.

    AITER builds what the folder lacks on its first use, from the tables that it is given.
    """
    stamp, stamp_file = stamp_of_aiter(source), folder / f"{module}.stamp"
    if not stamp_file.is_file() or stamp_file.read_text() != stamp:
        (folder / f"{module}.so").unlink(missing_ok=True)
        shutil.rmtree(folder / "build" / module, ignore_errors=True)
        stamp_file.write_text(stamp)


def _prebuilt(built_in: str) -> Path:
    return Path(built_in) if built_in and Path(built_in).is_dir() else _aiters_folder() / "jit"


def link_the_prebuilt_modules(folder: Path, built_in: str) -> None:
    """Fills a folder for AITER_JIT_DIR with links to every module that has no stamp in it."""
    prebuilt = _prebuilt(built_in)
    for link in folder.glob("*.so"):
        if link.is_symlink() and (link.readlink() != prebuilt / link.name or not link.exists()):
            link.unlink(missing_ok=True)
    for library in prebuilt.glob("*.so"):
        link = folder / library.name
        if not link.exists() and not link.with_suffix(".stamp").exists():
            # Several servers may be starting at once.
            with contextlib.suppress(FileExistsError):
                link.symlink_to(library)


def prepare(table: Path, needs: dict[str, Any]) -> None:
    if needs["hipblaslt"]:
        require_the_same_hipblaslt(needs["hipblaslt"])
    if not needs["modules"]:
        return
    folder, built_in = table.parent / JIT_FOLDER, needs["built_in"]
    folder.mkdir(exist_ok=True)
    for module in needs["modules"]:
        source = list_the_opus_kernels(table, folder, built_in) if module == OPUS_MODULE else table
        remove_if_stale(folder, module, source)
    link_the_prebuilt_modules(folder, built_in)


def main(table: Path, needs: dict[str, Any]) -> None:
    try:
        prepare(table, needs)
    except (UnsafeTableError, OSError) as error:
        sys.exit(f"error: {table} must not be used: {error}")
