"""Finds a search's first candidate among the proven winners of earlier sessions like it."""

import contextlib
import math
from collections.abc import Iterator
from pathlib import Path

from rocmtune.core.errors import RocmtuneError
from rocmtune.core.serving import argv
from rocmtune.core.serving.command import ServerCommand
from rocmtune.core.serving.space import SettingsSpace
from rocmtune.core.session import places, points, store
from rocmtune.core.session.records import Params, Target
from rocmtune.core.session.server_run import ServerRun
from rocmtune.core.session.state import Session

_MOST_SESSIONS_SEEN = 20
_MOST_RATIO_OF_LIKE_LOADS = 2.0
_SHAPE_OF_A_MODEL = (
    *("model_type", "hidden_size", "num_hidden_layers", "num_attention_heads"),
    *("intermediate_size", "num_experts", "num_local_experts", "n_routed_experts"),
    *("text_config", "quantization_config"),
)


def candidates(
    session: Session, target: Target, space: SettingsSpace
) -> Iterator[tuple[Params, str]]:
    """Yields points of this space with why they are tried, from the most alike session onwards."""
    if not session.settings.warm_start or session.settings.strategy in ("grid", "random"):
        return
    command = ServerCommand(points.server_of(target))
    for _, folder, winner in sorted(_winners(session, command.run), key=lambda each: each[0]):
        point = space.reached(space.baseline, _within(space, command, winner))
        if point and command.changes(point) and not command.lossy_changes(point):
            changes = command.describe(point, with_implied=False)
            why = f"such settings were proven faster for a like model and load in {folder.name}"
            yield point, f"the baseline with {changes}, as {store.storable(why)}"


def _within(space: SettingsSpace, command: ServerCommand, winner: Params) -> Params:
    """Returns the lossless changes that this space has too, so nothing else can come in by them."""
    found: Params = {}
    for setting, value in winner.items():
        if value in space.choices.get(setting, ()):
            found[setting] = value
        elif str(value).startswith("["):
            # A list of graph sizes suits the steps that it was derived from, so ours stands for it.
            ours = (each.value for each in space.suggestions if each.setting == setting)
            found[setting] = next(ours, command.baseline_value(setting))
    return {n: v for n, v in found.items() if not command.lossy_changes({n: v})}


def _winners(session: Session, run: ServerRun) -> Iterator[tuple[float, Path, Params]]:
    """Yields the distance, the folder and the proven changes of each like session, latest first."""
    for folder in places.recent_sessions()[:_MOST_SESSIONS_SEEN]:
        # A session that cannot be read has nothing to do with this one.
        with contextlib.suppress(RocmtuneError, OSError):
            if folder.samefile(session.folder) or not _has_like_gpus(session, store.peek(folder)):
                continue
            if (stored := store.launches_of(folder)) is None:
                continue
            distance = _distance(run, points.server_of(stored[0]))
            is_alike = distance <= math.log(_MOST_RATIO_OF_LIKE_LOADS)
            if is_alike and (winner := _proven_changes(store.load(folder))):
                yield distance, folder, winner


def _has_like_gpus(session: Session, other: Session) -> bool:
    ours, theirs = (
        each and (each.name, each.arch, each.compute_units, len(each.devices))
        for each in (session.run.environment, other.run.environment)
    )
    return ours == theirs


def _distance(ours: ServerRun, theirs: ServerRun) -> float:
    """Returns the log of the largest ratio between two loads, or infinity for unlike servers."""
    if _kind_of(ours) != _kind_of(theirs):
        return math.inf
    sizes = zip(_sizes_of(ours), _sizes_of(theirs), strict=True)
    return max(abs(math.log(max(one, 1) / max(other, 1))) for one, other in sizes)


def _kind_of(run: ServerRun) -> tuple[object, ...]:
    """Returns what two like runs have in common. A fine-tuned model counts as its base does."""
    config = argv.json_object(run.traits.config or "") or {}
    shape = {name: config[name] for name in _SHAPE_OF_A_MODEL if name in config}
    return run.framework, shape or run.model or run.command, run.objective


def _sizes_of(run: ServerRun) -> tuple[float, ...]:
    shape = run.traffic.shape
    prompt = shape.input_tokens or 0
    new = prompt * (1 - shape.prefix_hit_rate)
    return run.traffic.most_streams, prompt, new, shape.output_tokens


def _proven_changes(session: Session) -> Params:
    """Returns the settings that `optimize` kept, or else those of the best confirmed trial."""
    if kept := [each for each in session.changes.values() if each.state == "kept"]:
        return {name: value for each in kept for name, value in each.params.items()}
    proven = [
        (verdict.speedup, trial)
        for verdict in session.verdicts.values()
        if verdict.outcome == "faster"
        and (trial := session.trials[verdict.trial_id]).state == "complete"
        and not session.is_pruned(trial)
    ]
    if not proven or session.server_target is None:
        return {}
    _, best = max(proven, key=lambda each: each[0])
    return ServerCommand(points.server_of(session.server_target)).changes(best.params)
