"""Provides Optuna samplers that propose only valid candidates, and none of them twice.

Optuna's own samplers know no constraints and repeat themselves (TPE in up to 38% of proposals), so
each of these chooses a whole point, which `is_open` must accept.
"""

import random
import warnings
from abc import abstractmethod
from collections.abc import Callable, Iterable, Sequence
from typing import Any

from optuna import Study
from optuna.distributions import BaseDistribution, CategoricalDistribution, IntDistribution
from optuna.samplers import BaseSampler, TPESampler
from optuna.trial import FrozenTrial

from rocmtune.core.kernels.space import Space
from rocmtune.core.session.records import Params

IsOpen = Callable[[Params], bool]
"""Says whether a candidate may be proposed: it is untried, and no rule has closed it."""

_RANDOM_ATTEMPTS = 2000


class SpaceExhaustedError(Exception):
    """No open candidate is left to propose."""

    pass


def distributions(space: Space) -> dict[str, BaseDistribution]:
    """Returns the space for Optuna, which sees each value as its position among the choices.

    Numbers keep their order, and words are categories.
    """
    return {
        name: CategoricalDistribution(tuple(range(len(values))))
        if isinstance(values[0], str)
        else IntDistribution(0, len(values) - 1)
        for name, values in space.choices.items()
    }


def encode(space: Space, params: Params) -> dict[str, int]:
    return {name: values.index(params[name]) for name, values in space.choices.items()}


def decode(space: Space, positions: dict[str, Any]) -> Params:
    return {name: values[positions.get(name, 0)] for name, values in space.choices.items()}


class DistinctSampler(BaseSampler):
    """The base of samplers that choose a whole point, which is valid and still open."""

    def __init__(self, space: Space, is_open: IsOpen) -> None:
        self.space = space
        self.generator = random.Random()
        self.around: Sequence[Params] = ()
        """The open neighbours of these points are proposed before anything else."""
        self.tried = 0
        self.is_hurried = False
        """If True, devices are waiting, so a quick choice is worth more than the best one."""
        self._is_open = is_open

    def infer_relative_search_space(
        self, study: Study, trial: FrozenTrial
    ) -> dict[str, BaseDistribution]:
        return {name: d for name, d in distributions(self.space).items() if not d.single()}

    def sample_relative(
        self, study: Study, trial: FrozenTrial, search_space: dict[str, BaseDistribution]
    ) -> dict[str, Any]:
        point = self.near(self.around) or self.choose(study, trial, search_space)
        if point is None:
            raise SpaceExhaustedError
        return {name: i for name, i in encode(self.space, point).items() if name in search_space}

    def sample_independent(
        self,
        study: Study,
        trial: FrozenTrial,
        param_name: str,
        param_distribution: BaseDistribution,
    ) -> Any:
        raise AssertionError(f"{param_name} is not in the provider's space")

    @abstractmethod
    def choose(
        self, study: Study, trial: FrozenTrial, search_space: dict[str, BaseDistribution]
    ) -> Params | None: ...

    def first_open(self, points: Iterable[Params]) -> Params | None:
        return next((p for p in points if p in self.space and self._is_open(p)), None)

    def near(self, points: Sequence[Params]) -> Params | None:
        neighbours = [found for point in points for found in self.space.neighbours(point)]
        self.generator.shuffle(neighbours)
        return self.first_open(neighbours)

    def at_random(self) -> Params | None:
        draws = (self.space.random_point(self.generator) for _ in range(_RANDOM_ATTEMPTS))
        return self.first_open(draws) or self.first_open(self.space)

    def nearest_open(self, positions: dict[str, Any]) -> Params | None:
        """Returns the open point nearest to what one of Optuna's own samplers has proposed."""
        if not positions:
            return self.at_random()
        # A repeat or an invalid point still says where to look.
        wish = decode(self.space, positions)
        return (
            self.first_open([wish])
            or self.near([wish])
            or self.near(self.space.neighbours(wish))
            or self.at_random()
        )


class RandomSampler(DistinctSampler):
    """Proposes open points at random."""

    def choose(
        self, study: Study, trial: FrozenTrial, search_space: dict[str, BaseDistribution]
    ) -> Params | None:
        return self.at_random()


class GridSampler(DistinctSampler):
    """Proposes the open points in the space's own order."""

    def __init__(self, space: Space, is_open: IsOpen) -> None:
        super().__init__(space, is_open)
        self._remaining = iter(space)

    def choose(
        self, study: Study, trial: FrozenTrial, search_space: dict[str, BaseDistribution]
    ) -> Params | None:
        return self.first_open(self._remaining)


class TpeSampler(DistinctSampler):
    """Proposes the starting points, and then the open point nearest to Optuna's TPE's choice."""

    def __init__(self, space: Space, is_open: IsOpen, startup_trials: int) -> None:
        super().__init__(space, is_open)
        self._startup_trials = startup_trials

    def choose(
        self, study: Study, trial: FrozenTrial, search_space: dict[str, BaseDistribution]
    ) -> Params | None:
        if point := self.first_open(self.space.starting_points):
            return point
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # Optuna 4 calls `multivariate` experimental.
            tpe = TPESampler(
                n_startup_trials=self._startup_trials,
                multivariate=True,
                seed=self.generator.getrandbits(32),
            )
        return self.nearest_open(tpe.sample_relative(study, trial, search_space))
