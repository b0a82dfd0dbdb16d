"""Writes a session as Optuna's SQLite storage, with a study for each target and provider."""

import sqlite3
from collections import defaultdict
from collections.abc import Sequence
from datetime import datetime
from pathlib import Path

import optuna
from optuna.distributions import BaseDistribution, CategoricalDistribution
from optuna.trial import FrozenTrial, TrialState

from rocmtune.core.session import ranking
from rocmtune.core.session.records import Target, Trial
from rocmtune.core.session.settings import Value
from rocmtune.core.session.state import Session
from rocmtune.core.session.summary import hardware_text
from rocmtune.core.tuning.modes import view_of
from rocmtune.core.tuning.view import View


def write(session: Session, path: Path) -> None:
    """Writes a new storage, at a path where there is no file yet."""
    optuna.logging.set_verbosity(optuna.logging.ERROR)

    def connect() -> sqlite3.Connection:
        connection = sqlite3.connect(path, check_same_thread=False)
        connection.executescript("PRAGMA synchronous=OFF; PRAGMA journal_mode=MEMORY")
        return connection

    # The address only says that it is SQLite, so no character of the path needs quoting.
    storage = optuna.storages.RDBStorage("sqlite:///study.db", {"creator": connect})
    view = view_of(session)
    for target in session.targets.values():
        ended = [t for t in session.trials_of(target) if t.state in ("complete", "failed")]
        by_provider = defaultdict(list)
        for trial in ended:
            by_provider[trial.provider].append(trial)
        for provider, trials in by_provider.items():
            if any(trial.params for trial in trials) or len(by_provider) == 1:
                _add_study(storage, view, target, provider, trials)
    storage.remove_session()
    storage.engine.dispose()


def _add_study(
    storage: optuna.storages.BaseStorage,
    view: View,
    target: Target,
    provider: str,
    trials: Sequence[Trial],
) -> None:
    session, objectives = view.session, view.objectives()
    metrics = list(objectives)
    study = optuna.create_study(
        storage=storage,
        study_name=f"{target.id} {target.name} ({provider})",
        directions=list(objectives.values()),
    )
    leaderboard = ranking.leaderboard_of(session, target)
    about: dict[str, object] = {
        "hardware": hardware_text(session.run.environment),
        "objectives": metrics,
    }
    about |= {
        "baseline": leaderboard.value_of(leaderboard.baseline),
        "verdict": leaderboard.outcome,
    }
    for name, fact in about.items():
        study.set_user_attr(name, fact)
    values: dict[str, dict[Value, None]] = defaultdict(dict)
    for name, value in (pair for trial in trials for pair in trial.params.items()):
        values[name][value] = None
    distributions: dict[str, BaseDistribution] = {
        name: CategoricalDistribution(sorted(found, key=lambda v: (isinstance(v, str), v)))
        for name, found in values.items()
    }
    study.add_trials(_frozen(view, trial, metrics, distributions) for trial in trials)


def _frozen(
    view: View, trial: Trial, metrics: list[str], distributions: dict[str, BaseDistribution]
) -> FrozenTrial:
    session, point = view.session, view.operating_point(trial)
    figures, verdict = point.metrics if point else trial.metrics, session.verdicts.get(trial.id)
    state = TrialState.COMPLETE
    if trial.state == "failed" or not figures.keys() >= set(metrics):
        state = TrialState.FAIL
    elif session.is_pruned(trial):
        state = TrialState.PRUNED
    attributes = {
        "trial": trial.id,
        "origin": trial.origin,
        "pinned": trial.pinned or None,
        "is_baseline": trial.is_baseline or None,
        "verdict": verdict and verdict.outcome,
        "failure": trial.failure,
        "load": point and point.load,
    }
    frozen = optuna.trial.create_trial(
        state=state,
        values=[figures[name] for name in metrics] if state == TrialState.COMPLETE else None,
        params=dict(trial.params),
        distributions={name: distributions[name] for name in trial.params},
        user_attrs={name: value for name, value in attributes.items() if value is not None},
        system_attrs={"constraints": [min(point.slo_ratio, 100) - 1]} if point else {},
    )
    # Not the present time, or every export of one session would differ from the last.
    frozen.datetime_start = frozen.datetime_complete = datetime.fromtimestamp(
        session.run.created_at
    )
    return frozen
