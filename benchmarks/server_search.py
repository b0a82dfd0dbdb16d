"""How near the best each sampler gets in a night's launches, on made-up server landscapes.

Nothing here is a measurement. Each landscape draws which settings matter, where each peaks, two
interactions, and a corner that fails; each launch has 2% noise.
"""

import itertools
import math
import random
import statistics
import sys
import warnings
from collections.abc import Callable

import optuna
from optuna.distributions import BaseDistribution
from optuna.trial import FrozenTrial, TrialState

from rocmtune.core.kernels.space import Space
from rocmtune.core.search import samplers
from rocmtune.core.search.gaussian_sampler import CONSTRAINTS
from rocmtune.core.search.registry import SAMPLERS
from rocmtune.core.session.records import Params
from rocmtune.core.session.settings import Settings

SPACE = Space(
    {
        "aiter": (0, 1),
        "attention": ("default", "a", "b", "c"),
        "tokens": (2048, 4096, 8192, 16384, 32768, "default"),
        "seqs": (32, 64, 128, "default"),
        "tp": (1, 2, 4, 8),
        "memory": (0.85, 0.95, "default"),
    }
)
BASELINE: Params = {**dict.fromkeys(SPACE.choices, "default"), "aiter": 0, "tp": 8}
BUDGETS = (10, 20)
NOISE = 0.02


class OptunaGpSampler(samplers.DistinctSampler):
    """Optuna's own Gaussian process, which is kept to untried points as `TpeSampler` is."""

    def choose(
        self, study: optuna.Study, trial: FrozenTrial, search_space: dict[str, BaseDistribution]
    ) -> Params | None:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # Optuna calls this sampler experimental.
            gp = optuna.samplers.GPSampler(
                seed=self.generator.getrandbits(32), n_startup_trials=SETTINGS.startup_trials
            )
            positions = gp.sample_relative(study, trial, search_space)
        return self.nearest_open(positions)


SETTINGS = Settings()
RIVALS: dict[str, Callable[[Space, samplers.IsOpen, Settings], samplers.DistinctSampler]] = {
    "bayesian": SAMPLERS["bayesian"],
    "Optuna's GP": lambda space, is_open, _: OptunaGpSampler(space, is_open),
    "Optuna's TPE": SAMPLERS["tpe"],
    "random": SAMPLERS["random"],
}


def landscape(seed: int, space: Space = SPACE, tp: str = "tp") -> Callable[[Params], float | None]:
    draw, effects = random.Random(seed), {}
    for name, values in space.choices.items():
        size, peak = draw.choice([0.01, 0.03, 0.1, 0.3]), draw.random()
        for index, value in enumerate(values):
            place = draw.random() if isinstance(value, str) else index / (len(values) - 1)
            effects[name, value] = -2 * size * (place - peak) ** 2
    pairs = [(a, b, draw.gauss(0, 0.05)) for a, b in (draw.sample(list(effects), 2) for _ in "ab")]
    least_tp = draw.choice([1, 2, 4])

    def speed(point: Params) -> float | None:
        held = set(point.items())
        bonus = sum(size for a, b, size in pairs if {a, b} <= held)
        total = sum(effects[pair] for pair in held) + bonus
        return None if int(point[tp]) < least_tp else math.exp(total)

    return speed


def shares_found(name: str, seed: int) -> list[float]:
    """Returns, at each budget, the true speed of the trial that looked best over the true best."""
    speed, luck = landscape(seed), random.Random(-seed)
    tried: list[Params] = []
    seen: list[float] = []
    sampler = RIVALS[name](SPACE, lambda point: point not in tried, SETTINGS)
    sampler.generator.seed(seed)
    distributions, point = samplers.distributions(SPACE), BASELINE
    study = optuna.create_study(directions=["maximize"], sampler=sampler)
    for _ in range(max(BUDGETS)):
        tried.append(point)
        seen.append((speed(point) or 0) * luck.lognormvariate(0, NOISE))
        study.add_trial(
            optuna.trial.create_trial(
                state=TrialState.COMPLETE if seen[-1] else TrialState.PRUNED,
                value=seen[-1] or None,
                params=samplers.encode(SPACE, point),
                distributions=distributions,
                system_attrs={CONSTRAINTS: [-1.0]},
            )
        )
        asked = study.ask(distributions)
        study.tell(asked, state=TrialState.FAIL)
        point = samplers.decode(SPACE, asked.params)
    best = max(speed(each) or 0 for each in SPACE)
    return [(speed(tried[seen.index(max(seen[:n]))]) or 0) / best for n in BUDGETS]


def main(landscapes: int) -> None:
    optuna.logging.set_verbosity(optuna.logging.ERROR)
    for name in RIVALS:
        runs = list(map(shares_found, itertools.repeat(name), range(landscapes)))
        means = [statistics.fmean(shares) for shares in zip(*runs, strict=True)]
        print(
            name, *(f"{n} trials: {1 - m:.1%} short" for n, m in zip(BUDGETS, means, strict=True))
        )


if __name__ == "__main__":
    main(int(sys.argv[1]) if sys.argv[1:] else 60)
