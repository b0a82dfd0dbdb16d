"""The cost model gives a rough time for a tiled GEMM, from arithmetic alone.

The search starts from this estimate, and learns how far off it is.
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING

from rocmtune.core.hardware import parts
from rocmtune.core.kernels.gemm.workload import Gemm
from rocmtune.core.kernels.space import Estimate
from rocmtune.core.kernels.triton_options import lanes_per_warp
from rocmtune.core.session.records import Environment

if TYPE_CHECKING:
    from rocmtune.core.kernels.space import Columns

# Orders of magnitude that hold on any recent data-centre GPU.
_LAUNCH_US = 3.0
_LOAD_LATENCY_US = 0.5
_CACHE_OVER_MEMORY_BANDWIDTH = 2.5
_FLOPS_PER_UNIT_PER_US = 4e6
_BYTES_PER_UNIT_PER_US = 2e4
_LANES_PER_UNIT = 2048
_ROWS_THAT_SHARE = 4
_COST_OF_NO_SHARING = 0.2


@dataclass(frozen=True)
class TileCost:
    """This estimates the times of many tilings of one GEMM, and what those times turn on."""

    gemm: Gemm
    environment: Environment

    def __call__(self, columns: Columns) -> Estimate:
        import numpy as np

        gemm, units = self.gemm, self.environment.compute_units
        flops_per_us, bytes_per_us = self._rates()
        tile_m, tile_n, tile_k = (columns[f"block_{axis}"] for axis in "mnk")
        splits, stages = columns["split_k"], columns["num_stages"]
        lanes = columns["num_warps"] * lanes_per_warp(self.environment)

        rows_of_tiles = np.ceil(gemm.m / tile_m)
        programs = gemm.batch * rows_of_tiles * np.ceil(gemm.n / tile_n) * splits
        rounds, steps = np.ceil(programs / units), np.ceil(gemm.k / (splits * tile_k))
        step_bytes = (np.minimum(tile_m, gemm.m) + tile_n) * tile_k * gemm.element_bytes
        lds_bytes = (tile_m + tile_n) * tile_k * gemm.element_bytes * stages
        resident = np.minimum((self.environment.lds_bytes or 1 << 16) // lds_bytes, rounds)
        resident = np.clip(resident, 1, _LANES_PER_UNIT / lanes)
        loads_in_flight = resident * np.maximum(stages - 1, 1)

        # Neighbouring programs that read one tile of weights fetch it from memory only once.
        wanted = np.minimum(rows_of_tiles, _ROWS_THAT_SHARE)
        sharing = np.minimum(columns.get("group_m", wanted) / wanted, 1)

        step_us = np.maximum.reduce(
            [
                2 * tile_m * tile_n * tile_k * units / flops_per_us,
                step_bytes * units / (_CACHE_OVER_MEMORY_BANDWIDTH * bytes_per_us),
                _LOAD_LATENCY_US / loads_in_flight,
            ]
        )
        memory_us = (gemm.input_bytes + 2 * gemm.batch * gemm.m * gemm.n) / bytes_per_us
        sum_us = (splits > 1) * (_LAUNCH_US + 8 * gemm.m * gemm.n * splits / bytes_per_us)
        time_us = _LAUNCH_US + np.maximum(rounds * steps * step_us, memory_us) + sum_us
        time_us *= 1 + _COST_OF_NO_SHARING * (1 - sharing)
        arithmetic_us = 2 * gemm.batch * gemm.m * gemm.n * gemm.k / flops_per_us
        roof_us = _LAUNCH_US + max(memory_us, arithmetic_us)
        quantities = [
            time_us / roof_us,
            programs / units,
            programs / (rounds * units),
            steps,
            tile_m * tile_n / lanes,
            step_bytes / lanes,
            step_bytes * loads_in_flight,
            lds_bytes,
            resident,
            rows_of_tiles * tile_m / gemm.m,
            rows_of_tiles,
            tile_m * tile_n / (tile_m + tile_n),
            np.full_like(time_us, arithmetic_us / memory_us),
        ]
        if "group_m" in columns:
            quantities.append(sharing)
        return Estimate(time_us, roof_us, quantities)

    def _rates(self) -> tuple[float, float]:
        environment, units = self.environment, self.environment.compute_units
        part = parts.identify(environment.name, units, environment.memory_bytes)
        if part is None or self.gemm.dtype not in part.tflops:
            return _FLOPS_PER_UNIT_PER_US * units, _BYTES_PER_UNIT_PER_US * units
        share = units / part.compute_units
        return share * part.tflops[self.gemm.dtype] * 1e6, share * part.bandwidth_tb_s * 1e6
