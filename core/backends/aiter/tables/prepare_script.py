"""Makes AITER ready for the tuned table beside this script. It exits with 1 if the table is unsafe.

rocmtune writes a copy of this file next to a table that needs it, with the table's needs at its
end. Run it before each start of the server; it needs only Python, and changes nothing installed.
"""

import contextlib
import hashlib
import importlib.util
import os
import shutil
import sys
from pathlib import Path
from typing import Any

JIT_FOLDER = "aiter-jit"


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


def link_the_prebuilt_modules(table: Path, modules: list[str], built_in: str) -> None:
    """Fills the folder for AITER_JIT_DIR with links to every module that the table leaves alone.

    AITER builds what that folder lacks on its first use, from the tables that it is given. A stamp
    says which table and which AITER a module of our own is for, so that a stale one is removed.
    """
    spec = importlib.util.find_spec("aiter")
    if spec is None or not spec.submodule_search_locations:
        raise UnsafeTableError(f"{sys.executable} has no AITER")
    package = Path(spec.submodule_search_locations[0])
    folder = table.parent / JIT_FOLDER
    folder.mkdir(exist_ok=True)
    sources = [table, package / "_version.py", package / "jit" / "core.py"]
    stamp = hashlib.sha256(b"".join(p.read_bytes() for p in sources if p.is_file())).hexdigest()
    for module in modules:
        stamp_file = folder / f"{module}.stamp"
        if not stamp_file.is_file() or stamp_file.read_text() != stamp:
            (folder / f"{module}.so").unlink(missing_ok=True)
            shutil.rmtree(folder / "build" / module, ignore_errors=True)
            stamp_file.write_text(stamp)

    prebuilt = Path(built_in) if built_in and Path(built_in).is_dir() else package / "jit"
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
    if needs["modules"]:
        link_the_prebuilt_modules(table, needs["modules"], needs["built_in"])


def main(table: Path, needs: dict[str, Any]) -> None:
    try:
        prepare(table, needs)
    except (UnsafeTableError, OSError) as error:
        sys.exit(f"error: {table} must not be used: {error}")
