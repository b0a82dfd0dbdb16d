"""The JSON files that give AITER's Triton GEMM its tiles."""

import functools
import json
import shlex
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from rocmtune.core.backends import token_ranges
from rocmtune.core.backends.export import Deployment, Pick, plain_name

_BOUNDS = (1, 4, 8, 16, 32, 64, 128, 256, 512, 1024, 2048, 4096, 8192)


def tiles(picks: Sequence[Pick], folder: Path) -> tuple[Deployment, list[Pick]]:
    """Also the winners that are left out, because another has their bucket of M."""
    files: dict[str, dict[str, Any]] = {}
    owners: dict[tuple[str, str], Pick] = {}
    deployment, left_out = Deployment(), []
    for pick in reversed(picks):
        if pick.winner is None or pick.winner.provider != "triton":
            continue
        facts, m = pick.discovery.facts["triton"], int(pick.target.spec["M"])
        bounds = _bounds_of(facts["today"])
        bucket = _bucket_of(m, bounds)
        owner = owners.setdefault((facts["path"], bucket), pick)
        if owner.winner and owner.winner.params != pick.winner.params:
            left_out.append(pick)
            deployment.warnings.append(
                f"{pick.target.name} is left out: AITER gives it the tiles of {owner.target.name}"
            )
            continue
        config = pick.winner.params | {
            "cache_modifier": pick.winner.params["cache_modifier"] or None
        }
        files.setdefault(facts["path"], _every_bucket(facts["today"]))[bucket] = config
        gets_it = functools.partial(_is_in, bucket, bounds)
        deployment.reach[pick.target.id] = token_ranges.to_check(pick, picks, gets_it)
    for destination, buckets in files.items():
        path = folder / plain_name(Path(destination).name)
        deployment.files[path] = json.dumps(buckets, indent=4) + "\n"
        deployment.activation.append(
            f"cp --backup=numbered {shlex.quote(str(path))} {shlex.quote(destination)}"
            "  # AITER reads tiles only from its own folder"
        )
    return deployment, left_out


def _bucket_of(m: int, bounds: Sequence[int]) -> str:
    return next((f"M_LEQ_{bound}" for bound in bounds if m <= bound), f"M_GEQ_{bounds[-1]}")


def _is_in(bucket: str, bounds: Sequence[int], m: int) -> bool:
    return _bucket_of(m, bounds) == bucket


def _bounds_of(today: dict[str, Any]) -> Sequence[int]:
    """In later releases a file may name its own."""
    bounds: Sequence[int] = today.get("M_BOUNDS", _BOUNDS)
    return bounds


def _every_bucket(today: dict[str, Any]) -> dict[str, Any]:
    """The file replaces the default one whole, and a bucket reaches down to the next below it."""
    bounds = _bounds_of(today)

    def config_at(m: int) -> Any:
        names = [f"M_LEQ_{bound}" for bound in bounds if m <= bound]
        names += [f"M_GEQ_{bound}" for bound in reversed(bounds) if m >= bound]
        return next((today[name] for name in (*names, "any") if name in today), None)

    filled = {f"M_LEQ_{bound}": config_at(bound) for bound in bounds}
    return {name: config for name, config in filled.items() if config} | today
