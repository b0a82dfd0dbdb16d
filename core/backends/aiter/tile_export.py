"""The export of Triton tiles: entries of the plug-in, or AITER's own files for ATOM."""

import functools
import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from rocmtune.core.backends import plug_in_export
from rocmtune.core.backends.aiter import tile_files, triton_gemm
from rocmtune.core.backends.aiter.installation import TileFacts, TileFile
from rocmtune.core.backends.aiter.tile_families import TileFamily
from rocmtune.core.backends.backend import LoadCheck, LogPattern
from rocmtune.core.backends.export import Export, TargetResult, nearby_counts, plain_name
from rocmtune.core.backends.gemm_workload import StackGemm
from rocmtune.core.plug_in import KERNELS_VARIABLE, aiter_tiles, winners
from rocmtune.core.session.records import Environment, Params

_LAYER = ("family", "B", "N", "K")


def export_of(
    environment: Environment, results: Sequence[TargetResult], folder: Path
) -> tuple[Export, list[TargetResult]]:
    """Returns the export of the tiles, and the winners left out because another has their place."""
    is_carried = environment.stack in plug_in_export.STACKS
    tiled = [result for result in results if result.discovery.facts.get("triton")]
    owners: dict[tuple[str, str], TargetResult] = {}
    kept, left_out, warnings = [], [], []
    for result in filter(has_won, reversed(tiled)):
        file = _file_of(result)
        # A file has one set of tiles for each bucket, and the plug-in one for each token count.
        bucket = tile_files.bucket_of(_m_of(result), file).name
        owner = owners.setdefault((file.path, _name_of(result) if is_carried else bucket), result)
        if _tiles_of(owner) == _tiles_of(result):
            kept.append(result)
            continue
        left_out.append(result)
        warnings.append(
            f"{result.target.name} is left out: AITER gives it the tiles of {owner.target.name}"
        )
    export = (
        _carried(environment, kept, tiled, folder) if is_carried else _copied(kept, tiled, folder)
    )
    export.warnings += warnings
    return export, left_out


def has_won(result: TargetResult) -> bool:
    """Returns whether a target's winner is a set of tiles."""
    return result.winner is not None and result.winner.provider == triton_gemm.PROVIDER


def log_patterns(result: TargetResult, export: Export) -> list[LogPattern]:
    """Returns what a server logs when it first runs a target's tiles. AITER itself logs nothing."""
    is_carried = has_won(result) and KERNELS_VARIABLE in export.env
    return [plug_in_export.log_pattern(_name_of(result))] if is_carried else []


def is_loaded(gemm: StackGemm, check: LoadCheck) -> bool:
    """Returns whether the GEMM that has just run took the winner's tiles."""
    if check.environment.stack in plug_in_export.STACKS:
        return _name(_layer(triton_gemm.family_of(gemm), check.spec), gemm.shape.m) in winners.used
    found = triton_gemm.tiles_in_the_files(gemm)
    return triton_gemm.tiles_of(check.winner.params).items() <= found.items()


def _carried(
    environment: Environment,
    kept: Sequence[TargetResult],
    tiled: Sequence[TargetResult],
    folder: Path,
) -> Export:
    entries: dict[str, winners.Entry] = {}
    for result in kept:
        file, layer = _file_of(result), _layer_of(result)
        bucket = tile_files.bucket_of(_m_of(result), file)
        counts = {_m_of(each) for each in tiled if _layer_of(each) == layer}
        counts -= {_m_of(each) for each in kept if _layer_of(each) == layer}
        entries[_name_of(result)] = {
            "name": _name_of(result),
            **layer,
            "function": tile_files.family_in(file).function,
            "M": _m_of(result),
            "fewest_tokens": bucket.fewest,
            "most_tokens": bucket.most,
            # The layer's other targets keep the tiles that they have today.
            "not_at": sorted(m for m in counts if m in bucket),
            "tiles": _tiles_of(result),
        }
    tuned = {_name_of(result) for result in tiled if result.leaderboard.measured} | set(entries)
    export = plug_in_export.export_of(
        *(environment, aiter_tiles.KIND, list(entries.values()), folder),
        is_superseded=lambda entry: entry.get("name") in tuned,
    )

    def runs_at(entry: winners.Entry, m: int) -> bool:
        rivals = [each for each in entries.values() if all(each[n] == entry[n] for n in _LAYER)]
        return aiter_tiles.entry_at(m, rivals) is entry

    for result in kept:
        gets_entry = functools.partial(runs_at, entries[_name_of(result)])
        export.nearby_counts[result.target.id] = nearby_counts(result, tiled, gets_entry)
    return export


def _copied(kept: Sequence[TargetResult], tiled: Sequence[TargetResult], folder: Path) -> Export:
    export = Export()
    files: dict[str, dict[str, Any]] = {}
    for result in kept:
        file = _file_of(result)
        bucket = tile_files.bucket_of(_m_of(result), file)
        files.setdefault(file.path, tile_files.every_bucket(file))[bucket.name] = _tiles_of(result)
        export.nearby_counts[result.target.id] = nearby_counts(result, tiled, bucket.__contains__)
    copies = []
    for destination, buckets in files.items():
        path = folder / plain_name(Path(destination).name)
        export.files[path] = json.dumps(buckets, indent=4) + "\n"
        copies.append((path, Path(destination)))
    if copies:
        export.steps.append(tile_files.CopyTiles(tuple(copies)))
    return export


def _file_of(result: TargetResult) -> TileFile:
    return TileFacts.of(result.discovery).triton


def _m_of(result: TargetResult) -> int:
    return int(result.target.spec["M"])


def _tiles_of(result: TargetResult) -> dict[str, Any]:
    assert result.winner is not None
    return triton_gemm.tiles_of(result.winner.params)


def _layer(family: TileFamily, spec: Params) -> dict[str, Any]:
    """Returns all that AITER's lookup knows of a layer."""
    batch = spec["B"] if family.has_files_by_batch else None
    return dict(zip(_LAYER, (family.name, batch, spec["N"], spec["K"]), strict=True))


def _layer_of(result: TargetResult) -> dict[str, Any]:
    return _layer(tile_files.family_in(_file_of(result)), result.target.spec)


def _name(layer: dict[str, Any], m: int) -> str:
    sizes = filter(None, [layer["B"], m, layer["N"], layer["K"]])
    return f"{layer['family']} {'x'.join(map(str, sizes))}"


def _name_of(result: TargetResult) -> str:
    return _name(_layer_of(result), _m_of(result))
