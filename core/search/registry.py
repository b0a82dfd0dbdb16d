"""Lists the samplers that kernels and servers share, by the name that a setting gives them.

Two more need a study's own state, so their studies make them: `model` for kernels, and `mutate` for
servers.
"""

from collections.abc import Callable

from rocmtune.core.kernels.space import Space
from rocmtune.core.search.samplers import (
    DistinctSampler,
    GridSampler,
    IsOpen,
    RandomSampler,
    TpeSampler,
)
from rocmtune.core.session.settings import Settings


def _bayesian(space: Space, is_open: IsOpen, settings: Settings) -> DistinctSampler:
    # Imported here so that commands which search nothing start without SciPy.
    from rocmtune.core.search.gaussian_sampler import GaussianSampler

    return GaussianSampler(space, is_open)


SAMPLERS: dict[str, Callable[[Space, IsOpen, Settings], DistinctSampler]] = {
    "bayesian": _bayesian,
    "tpe": lambda space, is_open, settings: TpeSampler(space, is_open, settings.startup_trials),
    "grid": lambda space, is_open, _: GridSampler(space, is_open),
    "random": lambda space, is_open, _: RandomSampler(space, is_open),
}
