"""AITER's JSON files of tiles: where a layer's file is, its buckets of M, and copies into place."""

import contextlib
import json
import os
import shlex
import shutil
import tempfile
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from rocmtune.core.backends.activation import Step
from rocmtune.core.backends.aiter import installation
from rocmtune.core.backends.aiter.installation import TileFile
from rocmtune.core.backends.aiter.tile_families import FAMILIES, TileFamily
from rocmtune.core.errors import InputError
from rocmtune.core.kernels.gemm.shape import GemmShape

CONFIG_MODULES = ("ops.triton.utils.config_utils", "ops.triton.utils.core")
_USUAL_BOUNDS = (1, 4, 8, 16, 32, 64, 128, 256, 512, 1024, 2048, 4096, 8192)


def file_of(family: TileFamily, shape: GemmShape) -> TileFile:
    """Returns the file that AITER would look for first, with the buckets that it uses today.

    Raises if this AITER lacks the family's kernel, or its tiles for this GPU.
    """
    getattr(installation.module(family.module_name), family.function)
    root, gfx = _configs_folder(), installation.gfx_of_the_gpu()
    default = root / gfx / "triton/gemm" / family.name.lower().replace("-", "_") / "DEFAULT.json"
    stem = family.name
    if not default.exists():
        stem = f"{gfx}-{family.name}"
        default = root / "gemm" / f"{stem}.json"
    batches = [f"-B={shape.batch}", ""] if family.has_files_by_batch else [""]
    paths = [default.with_name(f"{stem}{each}-N={shape.n}-K={shape.k}.json") for each in batches]
    today = json.loads(next(filter(Path.exists, paths), default).read_text())
    return TileFile(family=family.name, path=str(paths[0]), today=today)


def _configs_folder() -> Path:
    """Returns AITER's folder of tiles. Its constant moved to `config_utils` in September 2026."""
    for name in CONFIG_MODULES:
        with contextlib.suppress(ImportError, AttributeError):
            return Path(installation.module(name).AITER_TRITON_CONFIGS_PATH)
    raise ImportError(f"none of {', '.join(CONFIG_MODULES)} has AITER_TRITON_CONFIGS_PATH")


def family_in(file: TileFile) -> TileFamily:
    """Returns the family of a file that a session describes."""
    if file.family not in FAMILIES:
        raise InputError(f"the session has tiles of {file.family!r}, which is no known family")
    return FAMILIES[file.family]


@dataclass(frozen=True)
class Bucket:
    """A bucket is a range of token counts that share their tiles."""

    fewest: int
    most: int | None

    @property
    def name(self) -> str:
        return f"M_LEQ_{self.most}" if self.most else f"M_GEQ_{self.fewest - 1}"

    def __contains__(self, m: int) -> bool:
        return self.fewest <= m <= (self.most or m)


def bucket_of(m: int, file: TileFile) -> Bucket:
    bounds = _bounds_of(file)
    below = max((bound for bound in bounds if bound < m), default=0)
    return Bucket(below + 1, next((bound for bound in bounds if m <= bound), None))


def _bounds_of(file: TileFile) -> Sequence[int]:
    """Returns the bounds of a file's buckets. In later releases a file may name its own."""
    bounds: Sequence[int] = family_in(file).bounds or file.today.get("M_BOUNDS", _USUAL_BOUNDS)
    return bounds


def every_bucket(file: TileFile) -> dict[str, Any]:
    """Returns today's tiles with every bucket spelt out.

    The file replaces the default one whole, and a bucket reaches down to the next one below it. So
    a winner's bucket would otherwise take over the counts of those that are missing.
    """
    bounds, today = _bounds_of(file), file.today

    def config_at(m: int) -> Any:
        names = [f"M_LEQ_{bound}" for bound in bounds if m <= bound]
        names += [f"M_GEQ_{bound}" for bound in reversed(bounds) if m >= bound]
        return next((today[name] for name in (*names, "any") if name in today), None)

    filled = {f"M_LEQ_{bound}": config_at(bound) for bound in bounds}
    return {name: config for name, config in filled.items() if config} | today


@dataclass(frozen=True)
class CopyTiles(Step):
    """This step copies files of tiles into AITER's package, for a stack that loads no plug-in."""

    kind = "once"
    copies: tuple[tuple[Path, Path], ...]
    """Each pair is a file of the export and its destination."""

    def lines(self) -> list[str]:
        return [
            f"cp --backup=numbered {shlex.quote(str(file))} {shlex.quote(str(destination))}"
            "  # AITER reads tiles only from its own folder"
            for file, destination in self.copies
        ]

    def apply(self) -> None:
        """Leaves the package as it is: the process gets a folder of links beside the first file."""
        root, shadow = _configs_folder(), Path(tempfile.mkdtemp(dir=self.copies[0][0].parent))
        shutil.copytree(root, shadow, copy_function=os.symlink, dirs_exist_ok=True)
        for file, destination in self.copies:
            folder = shadow / destination.parent.resolve().relative_to(root.resolve())
            folder.chmod(0o700)
            (folder / destination.name).unlink(missing_ok=True)
            (folder / destination.name).symlink_to(file)
        # Some releases import the constant into the module that uses it.
        for name in (*CONFIG_MODULES, "ops.triton.utils.gemm_config_utils"):
            with contextlib.suppress(ImportError):
                installation.module(name).AITER_TRITON_CONFIGS_PATH = str(shadow)
