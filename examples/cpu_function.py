"""Tunes a plain torch function, on a CPU or a GPU.

rocmtune tune examples/cpu_function.py --device cpu
"""

from typing import Any

import torch

from rocmtune.core.api import Tunable


def nearest_distances(
    config: dict[str, Any], points: torch.Tensor, centres: torch.Tensor
) -> torch.Tensor:
    """Returns each point's distance to its nearest centre, working on some rows at a time."""

    def distances(rows: torch.Tensor) -> torch.Tensor:
        if config["method"] == "cdist":
            return torch.cdist(rows, centres, compute_mode="donot_use_mm_for_euclid_dist")
        found: torch.Tensor = (rows[:, None] - centres).norm(dim=-1)
        return found

    return torch.cat([distances(rows).amin(dim=1) for rows in points.split(config["rows"])])


nearest = Tunable(
    shapes=[{"points": 1024}],
    space={"method": ["broadcast", "cdist"], "rows": [1024, 256, 64, 16]},
    inputs=lambda shape, device: [
        torch.randn(int(n), 32, device=device) for n in (shape["points"], 256)
    ],
    reference=lambda points, centres: torch.cdist(points.double(), centres.double()).amin(dim=1),
    run=nearest_distances,
)
