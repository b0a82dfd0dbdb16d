"""What a session's searches share: a model for each provider's kind of space."""

from collections.abc import Hashable

from rocmtune.core.kernels.space import Space
from rocmtune.core.search.features import Encoder
from rocmtune.core.search.surrogate import Surrogate, TargetResults
from rocmtune.core.session.records import Target


class SurrogateCache:
    def __init__(self, seed: int, *, in_background: bool = False) -> None:
        """In the background, a fit never holds up a device, but the search varies."""
        self._seed, self._in_background = seed, in_background
        self._models: dict[Hashable, Surrogate] = {}

    @property
    def fitting_s(self) -> float:
        return sum(model.fitting_s for model in self._models.values())

    def of(
        self, target: Target, provider: str, space: Space, source: object = None
    ) -> tuple[Surrogate, TargetResults]:
        """`source` tells an earlier session's target from this one's."""
        encoder = Encoder(space, target.spec)
        key = target.family, provider, encoder.kind, space.estimate is None
        if key not in self._models:
            self._models[key] = Surrogate(self._seed, in_background=self._in_background)
        model = self._models[key]
        return model, model.targets.setdefault((source, target.id), TargetResults(encoder))
