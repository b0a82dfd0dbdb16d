"""Runs the search over a recorded landscape. It sees only the times that it asks for."""

import math
from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from rocmtune.core.hardware import architectures, parts
from rocmtune.core.inputs.landscape import Landscape, LandscapeShape
from rocmtune.core.kernels.gemm import triton_space
from rocmtune.core.kernels.gemm.cost_model import TileCost
from rocmtune.core.kernels.gemm.shape import GemmShape
from rocmtune.core.kernels.gemm.workload import Gemm
from rocmtune.core.kernels.space import Space
from rocmtune.core.search.surrogate import SurrogateCache
from rocmtune.core.session.records import Environment, Params, Run, Target, Trial, canonical
from rocmtune.core.session.settings import Settings
from rocmtune.core.session.state import Session
from rocmtune.core.tuning.kernels.study import TargetSearch

_PROVIDER = "replayed"
_TILE_PARAMETERS = ("block_m", "block_n", "block_k", "num_warps", "num_stages", "split_k")
_HOPPER_SHARED_BYTES = 232_448


@dataclass(frozen=True)
class Replayed:
    """A replayed shape holds the best that the search found, and the best that was recorded."""

    shape: LandscapeShape
    trials: int
    best: Params | None
    time_us: float | None
    true_best_us: float | None

    @property
    def ratio(self) -> float | None:
        return self.time_us / self.true_best_us if self.time_us and self.true_best_us else None


def replay(
    landscape: Landscape, settings: Settings, gpu: str | None = None, *, ahead: int = 1
) -> list[Replayed]:
    """Searches the shapes in turns. Nothing is stored, and no earlier session is read.

    Each shape has `ahead` candidates proposed before the first of them gets its result.
    """
    session, surrogates = Session(Path()), SurrogateCache(settings.seed)
    session.absorb(Run(inputs=[], settings=settings, created_by="replay"))
    environment = _environment_of(gpu or landscape.device)
    searches, recorded = {}, {}
    for number, (shape, entries) in enumerate(landscape.times_us.items(), start=1):
        spec = GemmShape(shape[0], shape[1], shape[2]).target("").spec if shape else {}
        session.absorb(target := Target(id=number, family=_PROVIDER, spec=spec, name=str(shape)))
        recorded[number] = {canonical(params): time_us for params, time_us in entries}
        space = _space_of([params for params, _ in entries], shape, environment)
        searches[number] = TargetSearch(session, target, {_PROVIDER: space}, surrogates)

    waiting: dict[int, deque[Trial]] = {number: deque() for number in searches}
    left = dict.fromkeys(searches, settings.trial_limit or 0)
    while searches:
        for number, search in list(searches.items()):
            while left[number] and len(waiting[number]) < ahead and (trial := search.propose()):
                trial.id, trial.origin = len(session.trials) + 1, "replayed"
                session.absorb(trial)
                waiting[number].append(trial)
                left[number] -= 1
            if not waiting[number]:
                del searches[number]
                continue
            trial = waiting[number].popleft()
            time_us = recorded[number][canonical(trial.params)]
            trial.state = "complete" if time_us < math.inf else "failed"
            trial.results = {"coarse": {"time_us": time_us}} if time_us < math.inf else {}
            session.absorb(trial)
            search.learn()
    return [
        _outcome(session, target, shape, min(recorded[target.id].values()))
        for shape, target in zip(landscape.times_us, session.targets.values(), strict=True)
    ]


def _outcome(
    session: Session, target: Target, shape: LandscapeShape, true_best_us: float
) -> Replayed:
    trials = session.trials_of(target)
    best = min((t for t in trials if t.results), key=lambda t: t.metrics["time_us"], default=None)
    params, time_us = (best.params, best.metrics["time_us"]) if best else (None, None)
    return Replayed(
        shape, len(trials), params, time_us, true_best_us if true_best_us < math.inf else None
    )


def _space_of(
    points: Sequence[Params], shape: LandscapeShape, environment: Environment | None
) -> Space:
    """Returns the space of the recorded points.

    A tiled GEMM gets the estimate that ours has, and on a known GPU also its limit on the LDS.
    """
    is_tiled = all(
        isinstance(value := point.get(name), int) and value > 0
        for point in points
        for name in _TILE_PARAMETERS
    )
    if shape is None or not is_tiled:
        return Space.of_list(points, is_ranked=False)
    if environment and environment.lds_bytes:
        limit = environment.lds_bytes
        points = [p for p in points if triton_space.lds_bytes(p, environment) <= limit] or points
    gpu = environment or _environment_of("mi300x")
    assert gpu is not None
    cost = TileCost(Gemm(shape[0], shape[1], shape[2], "bf16", False), gpu)
    return replace(Space.of_list(points, is_ranked=False), estimate=cost)


def _environment_of(device: str) -> Environment | None:
    part = next((part for name, part in parts.PARTS.items() if name in device.lower()), None)
    if part is None:
        return None
    is_amd = part.name.startswith("MI")
    arch = "gfx950" if "fp4" in part.tflops else "gfx942" if is_amd else "sm_90"
    return Environment(
        kind="rocm" if is_amd else "cuda",
        name=part.name if is_amd or part.name == "H200" else f"{part.name} SXM",
        arch=arch,
        compute_units=part.compute_units,
        memory_bytes=part.memory_gib << 30,
        cache_bytes=0,
        lds_bytes=architectures.AMD[arch].lds_bytes if is_amd else _HOPPER_SHARED_BYTES,
    )
