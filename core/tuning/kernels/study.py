"""Searches one target's spaces. The Optuna studies live in memory, and are rebuilt from trials.

Optuna's storages cannot change a finished trial, as pruning needs, and are slow or left locked
after a kill.
"""

from collections.abc import Mapping

import optuna
from optuna.trial import TrialState

from rocmtune.core.kernels.space import Space
from rocmtune.core.search import samplers
from rocmtune.core.search.model_sampler import ModelSampler
from rocmtune.core.search.registry import SAMPLERS
from rocmtune.core.search.surrogate import SurrogateCache, importance
from rocmtune.core.session import ranking
from rocmtune.core.session.records import Params, Target, Trial, canonical
from rocmtune.core.session.state import Session

optuna.logging.set_verbosity(optuna.logging.ERROR)


class TargetSearch:
    """A target's search has one study for each provider.

    It is valid for as long as the rules, the pruned trials and the settings stay as they are.
    """

    def __init__(
        self,
        session: Session,
        target: Target,
        spaces: Mapping[str, Space],
        surrogates: SurrogateCache | None = None,
    ) -> None:
        surrogates = surrogates or SurrogateCache(session.settings.seed)
        self._all = [_Study(session, target, n, space, surrogates) for n, space in spaces.items()]
        self._studies = list(self._all)

    def learn(self) -> None:
        """Passes on the results so far, which other targets' searches use too."""
        for study in self._all:
            study.learn()

    def importance(self, provider: str) -> dict[str, float]:
        return next((study.importance() for study in self._all if study.provider == provider), {})

    @property
    def is_exhausted(self) -> bool:
        return not self._studies

    def propose(self, *, is_hurried: bool = False) -> Trial | None:
        """Returns a candidate of the provider that has had the fewest. The caller stores it."""
        while self._studies:
            study = min(self._studies, key=lambda study: len(study.trials()))
            if trial := study.ask(is_hurried):
                return trial
            self._studies.remove(study)
        return None


class _Study:
    def __init__(
        self,
        session: Session,
        target: Target,
        provider: str,
        space: Space,
        surrogates: SurrogateCache,
    ) -> None:
        self._session = session
        self._target = target
        self.provider = provider
        self._space = space
        self._distributions = samplers.distributions(space)
        self._model, self._results = surrogates.of(target, provider, space)
        if self._results.costs:
            self._results.clear()
            self._model.forget_the_fit()
        self._sampler = self._make_sampler()
        self._study = optuna.create_study(sampler=self._sampler)
        self._tried = {canonical(trial.params) for trial in self.trials()}
        self._asked: dict[str, optuna.Trial] = {}
        self._told: set[int] = set()
        self.learn()

    def trials(self) -> list[Trial]:
        return [t for t in self._session.trials_of(self._target) if t.provider == self.provider]

    def importance(self) -> dict[str, float]:
        is_modelled = isinstance(self._sampler, ModelSampler) and not self._space.is_ranked
        return importance(self._model, self._results) if is_modelled else {}

    def learn(self) -> None:
        untold = [t for t in self.trials() if t.id not in self._told and t.params in self._space]
        for trial in untold:
            self._tell(trial)
        self._results.await_only(
            [t.params for t in untold if t.id not in self._told and t.state != "skipped"]
        )

    def ask(self, is_hurried: bool) -> Trial | None:
        self.learn()
        trials = self.trials()
        self._sampler.tried, self._sampler.is_hurried = len(trials), is_hurried
        # Seeded by position, so that neither a restart nor the other targets change the sequence.
        seed = self._session.settings.seed
        self._sampler.generator.seed(f"{seed} {self._target.key} {self.provider} {len(trials)}")
        pins = [t.params for t in trials if t.pinned and t.params in self._space]
        self._sampler.around = pins if len(trials) % 2 else ()
        try:
            asked = self._study.ask(self._distributions)
        except samplers.SpaceExhaustedError:
            return None
        params = samplers.decode(self._space, asked.params)
        # Optuna does not consult the sampler when the grid has a single point.
        if self._sampler.first_open([params]) is None:
            return None
        self._tried.add(canonical(params))
        self._asked[canonical(params)] = asked
        self._note_binary(params)
        return Trial(target_id=self._target.id, provider=self.provider, params=params)

    def _tell(self, trial: Trial) -> None:
        if trial.state == "failed" or self._session.is_pruned(trial):
            # Not FAIL, from which TPE learns nothing. It ranks PRUNED below every result.
            state, value = TrialState.PRUNED, None
        elif trial.state == "complete":
            state, value = TrialState.COMPLETE, ranking.cost(self._target, trial, "coarse")
        else:
            return
        self._told.add(trial.id)
        self._note_binary(trial.params)
        # A pruned trial's time is still true of the kernel, and the other targets may use it.
        self._results.take(self._target, trial)
        if asked := self._asked.pop(canonical(trial.params), None):
            self._study.tell(asked, value, state)
        else:
            positions = samplers.encode(self._space, trial.params)
            self._study.add_trial(
                optuna.trial.create_trial(
                    state=state, value=value, params=positions, distributions=self._distributions
                )
            )

    def _note_binary(self, params: Params) -> None:
        if self._space.binary_of:
            self._model.binaries.add(self._space.binary_of(params))

    def _is_open(self, params: Params) -> bool:
        return canonical(params) not in self._tried and not self._session.is_closed(
            self._target.id, self.provider, params
        )

    def _make_sampler(self) -> samplers.DistinctSampler:
        settings = self._session.settings
        if settings.sampler == "model":
            return ModelSampler(self._space, self._is_open, self._model, self._results)
        return SAMPLERS[settings.sampler](self._space, self._is_open, settings)
