"""Gives the models what was measured before: in this session, and in earlier ones like it."""

import contextlib
from collections.abc import Iterator

from rocmtune.core.errors import RocmtuneError
from rocmtune.core.kernels import registry
from rocmtune.core.search.surrogate import SurrogateCache
from rocmtune.core.session import places, store
from rocmtune.core.session.records import Environment, Target
from rocmtune.core.session.settings import TIMING_CONDITIONS
from rocmtune.core.session.state import Session

_MOST_SESSIONS_SEEN = 20
_MOST_SESSIONS_READ = 3


def recall(surrogates: SurrogateCache, session: Session, environment: Environment) -> int:
    """Gives the models all known results, and returns how many came from earlier sessions."""
    families = {target.family for target in session.targets.values()}
    earlier = list(_alike(session, environment)) if session.settings.warm_start else []
    recalled = 0
    # The oldest first, since a model that has too many results keeps the last.
    for each in [*reversed(earlier), session]:
        for target in each.targets.values():
            if target.family in families and each.trials_of(target):
                with contextlib.suppress(RocmtuneError):
                    source = None if each is session else each.folder
                    count = _take(surrogates, each, target, environment, source)
                    recalled += 0 if each is session else count
    return recalled


def _alike(session: Session, environment: Environment) -> Iterator[Session]:
    found = 0
    for folder in places.recent_sessions()[:_MOST_SESSIONS_SEEN]:
        with contextlib.suppress(RocmtuneError, OSError):
            run = store.peek(folder).run
            if (
                found < _MOST_SESSIONS_READ
                and not folder.samefile(session.folder)
                and run.environment
                and not run.environment.differences(environment)
                and all(
                    getattr(run.settings, n) == getattr(session.settings, n)
                    for n in TIMING_CONDITIONS
                )
            ):
                found += 1
                yield store.load(folder)


def _take(
    surrogates: SurrogateCache,
    session: Session,
    target: Target,
    environment: Environment,
    source: object,
) -> int:
    count = 0
    routed = registry.routed(target, session.discoveries.get(target.id))
    for provider, space in registry.spaces(*routed, environment).items():
        _, results = surrogates.of(target, provider, space, source)
        for trial in session.trials_of(target):
            if not trial.is_disturbed and trial.provider == provider and trial.params in space:
                count += results.take(target, trial)
    return count
