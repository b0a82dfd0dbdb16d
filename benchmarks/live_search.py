"""What trials in running servers add to an eight-hour search, by a model. Nothing is measured.

The real scheduler searches the default space of vLLM for Llama 70B on eight MI300X. Only its
servers are modelled: each takes five minutes to start and 32 s for each of three loads. Their
speeds come from the made-up landscapes of server_search.py, which know nothing of our priors.
"""

import contextlib
import json
import math
import os
import random
import statistics
import sys
import tempfile
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from types import SimpleNamespace
from typing import Any, NoReturn, TypeVar

import optuna
from scipy.stats import binom

from benchmarks.default_space import MI300X
from benchmarks.server_search import NOISE, landscape
from rocmtune.core.hardware.parts import PARTS
from rocmtune.core.kernels.space import Space
from rocmtune.core.search import samplers
from rocmtune.core.serving import space
from rocmtune.core.serving.command import ServerCommand
from rocmtune.core.serving.live_channel import LiveSettings
from rocmtune.core.serving.load.jobs import Endpoint, LoadReport
from rocmtune.core.serving.run_config import describe
from rocmtune.core.session import points, store
from rocmtune.core.session.records import (
    Answer,
    Params,
    Run,
    Trial,
)
from rocmtune.core.session.settings import Settings
from rocmtune.core.tuning.clock import Clock
from rocmtune.core.tuning.interference import InterferenceMonitor
from rocmtune.core.tuning.server.lifecycle import LaunchError, Steps
from rocmtune.core.tuning.server.pool import ServerPool
from rocmtune.core.tuning.server.scheduler import ServerScheduler

T = TypeVar("T")
TIME_S, START_S, LOAD_S, CHANGE_S = 8 * 3600.0, 300.0, 32.0, 0.5
AS_GOOD = 0.99
"""A result counts as the same as another from this share of its true speed."""
SEARCHES = {"live changes": True, "one launch a trial": False}
DEFAULTS = {"--max-num-batched-tokens": 16384, "--max-num-seqs": 1024}
LLAMA_70B = {
    **{"model_type": "llama", "hidden_size": 8192, "intermediate_size": 28672},
    **{"num_hidden_layers": 80, "num_attention_heads": 64, "num_key_value_heads": 8},
    **{"vocab_size": 128256, "max_position_embeddings": 131072, "torch_dtype": "bfloat16"},
}


@dataclass
class World:
    """A world holds one landscape, the modelled time, and what a search has seen by each time."""

    searched: Space
    seed: int

    def __post_init__(self) -> None:
        self.speed_of = landscape(self.seed, self.searched, tp="--tensor-parallel-size")
        self._luck = random.Random(-self.seed)
        self.now_s = 0.0
        self.leaders: list[tuple[float, float, float]] = []
        """Each is the time at which a trial looked best, how fast it looked, and its true speed."""

    def draw(self, params: Params) -> float:
        """Returns the noisy speed that one trial shows."""
        return (self.speed_of(params) or 0) * self._luck.lognormvariate(0, NOISE)

    def note(self, params: Params, seen: float) -> None:
        if not self.leaders or seen > self.leaders[-1][1]:
            self.leaders.append((self.now_s, seen, self.speed_of(params) or 0))

    def time_to(self, speed: float) -> float:
        return next((at for at, _, true in self.leaders if true >= AS_GOOD * speed), math.inf)


class ModelledServer:
    """This has what a launcher uses of a server, and only moves the world's clock."""

    argv: Sequence[str] = ()
    gpus, has_built, log = 8, False, Path(os.devnull)
    sensors = SimpleNamespace(
        knows_memory=False,
        disturbance=lambda window: None,
        power_w=lambda window: None,
        busy_share=lambda windows: None,
    )

    def __init__(self, world: World, params: Params) -> None:
        self._world, self._params = world, params
        self._seen = world.draw(params)
        given = {name: params.get(name, "default") for name in DEFAULTS}
        limits = {n: DEFAULTS[n] if isinstance(v, str) else v for n, v in given.items()}
        self._given, self._settings = given, LiveSettings(limits, limits)

    def _after(self, duration_s: float, result: T) -> Steps[T]:
        self._world.now_s += duration_s
        yield
        return result

    def wait_for_a_token(self) -> Steps[Endpoint]:
        yield from self._after(START_S, None)
        if not self._seen:
            raise LaunchError("it is out of memory", "out of memory")
        return Endpoint("", "")

    def live_settings(self) -> LiveSettings:
        return self._settings

    def change(self, values: Params) -> Steps[None]:
        launched = self._settings.values
        named = {n: self._given[n] if v == launched[n] else v for n, v in values.items()}
        self._params = self._params | {n: v for n, v in named.items() if n in self._params}
        self._seen = self._world.draw(self._params)
        return self._after(CHANGE_S, None)

    def measure(self, load: float, *_: object) -> Steps[LoadReport]:
        tpot_ms = (10 + load / 4) / self._seen
        metrics = {"tok_s_per_gpu": load * 125 / tpot_ms, "tok_s_per_user": 1000 / tpot_ms}
        metrics |= {"tpot_mean_ms": tpot_ms, "ttft_mean_ms": 20 * tpot_ms}
        metrics["output_tok_s"] = 8 * metrics["tok_s_per_gpu"]
        metrics |= {"input_tokens_mean": 1024, "duration_s": LOAD_S}
        return self._after(LOAD_S, LoadReport(metrics=metrics))

    def load_job(self, load: float) -> NoReturn:
        raise LaunchError("a modelled server has no kernels to profile", "other")

    def answer(self, loads: Sequence[float]) -> Steps[Any]:
        return self._after(0, {4: [Answer(prompt, ["sense"]) for prompt in range(24)]})

    def end(self, is_stopping: Callable[[], bool]) -> Steps[None]:
        return self._after(0, None)


class ModelledPool(ServerPool):
    """This pool launches modelled servers, and takes no lock on the machine's GPUs."""

    world: World

    def lease(self, *_: object) -> bool:
        return True

    @contextlib.contextmanager
    def launch(self, params: Params, *_: object, **__: object) -> Iterator[Any]:
        yield ModelledServer(self.world, params)


def new_session(folder: Path, seed: int, *, is_live: bool) -> store.Writer:
    (folder / "config.json").write_text(json.dumps(LLAMA_70B))
    server = {"command": f"vllm serve {folder} -tp 8", "check_flags": False}
    target = describe(None, {"server": server}).target("modelled")
    command = ServerCommand(points.server_of(target))
    context = space.context_on_part(command.run, PARTS["mi300x"], 8)
    searched, _ = space.resolve(command, context, None)
    target.server = space.settled(command.run, context, searched)
    settings = Settings(
        time_s=TIME_S, seed=seed, patience=None, side_by_side=1, live_changes=is_live
    )
    run = Run(inputs=["modelled"], settings=settings, created_by="benchmark", environment=MI300X)
    (folder / "session").mkdir()
    store.create(folder / "session", [run, target])
    writer = store.Writer(folder / "session")
    params = {name: command.baseline_value(name) for name in searched}
    writer.save(Trial(target_id=1, provider="vllm", params=params, is_baseline=True))
    return writer


def search(seed: int, *, is_live: bool) -> tuple[World, int, Callable[[], World]]:
    """Returns the search's world, the settings that it tried, and TPE's search of the same."""
    with tempfile.TemporaryDirectory() as folder:
        writer = new_session(Path(folder), seed, is_live=is_live)
        session = writer.session
        target, node = session.server_target, session.run.environment
        assert target and node
        command = ServerCommand(points.server_of(target))
        searched = space.search_space(command, 8)
        world = World(searched, seed)
        quiet = InterferenceMonitor(writer, node.devices, is_watched=False)
        clock = Clock(session, lambda: world.now_s)
        scheduler = ServerScheduler(writer, node, target, quiet, clock)
        scheduler.pool = pool = ModelledPool(writer, node.devices, quiet)
        pool.world = world
        noted: set[int] = set()
        while scheduler.has_work and not target.search_ended_by:
            scheduler.tick()
            for trial in session.trials.values():
                if trial.state == "complete" and trial.id not in noted:
                    noted.add(trial.id)
                    world.note(trial.params, trial.results["coarse"]["tok_s_per_gpu"])
        scheduler.close()
        tried = sum(trial.state in ("complete", "failed") for trial in session.trials.values()) - 1
        return world, tried, lambda: search_by_tpe(searched, searched.baseline, seed)


def search_by_tpe(searched: Space, baseline: Params, seed: int) -> World:
    """Gives Optuna's TPE all eight hours. A repeated or invalid point costs it nothing."""
    world, known = World(searched, seed), {}
    distributions = samplers.distributions(searched)
    study = optuna.create_study(direction="maximize", sampler=optuna.samplers.TPESampler(seed=seed))
    study.enqueue_trial(samplers.encode(searched, baseline))
    while world.now_s + START_S + 3 * LOAD_S <= TIME_S and len(study.trials) < 1000:
        asked = study.ask(distributions)
        params = samplers.decode(searched, asked.params)
        if (key := repr(params)) not in known:
            known[key] = 0.0
            if searched.is_valid(params):
                known[key] = world.draw(params)
                world.now_s += START_S + (3 * LOAD_S if known[key] else 0)
                world.note(params, known[key])
        study.tell(asked, known[key])
    return world


def compared_with_tpe(seed: int) -> dict[str, tuple[int, float, float]]:
    """Returns each search's count of settings, its share of TPE's time and of TPE's speed."""
    found, tpe = {}, None
    for name, is_live in SEARCHES.items():
        world, tried, by_tpe = search(seed, is_live=is_live)
        tpe = tpe or by_tpe()
        goal = tpe.leaders[-1][2]
        found[name] = tried, world.time_to(goal) / tpe.time_to(goal), world.leaders[-1][2] / goal
        print(f"landscape {seed}, {name}:", *(f"{each:.3g}" for each in found[name]), flush=True)
    return found


def median_text(values: Sequence[float]) -> str:
    """Gives the median with its 95% interval, which holds whatever the values' distribution is."""
    ordered = sorted(values)
    text = f"{statistics.median(ordered):.3f}"
    if outside := int(binom.ppf(0.025, len(values), 0.5)):
        text += f" ({ordered[outside - 1]:.3f} to {ordered[-outside]:.3f})"
    return text


def main(landscapes: int = 240, first_seed: int = 2000) -> None:
    with ProcessPoolExecutor() as pool:
        rows = list(pool.map(compared_with_tpe, range(first_seed, first_seed + landscapes)))
    for name in SEARCHES:
        tried, time_shares, speeds = zip(*(row[name] for row in rows), strict=True)
        print(
            f"modelled, {name}: medians of {statistics.median(tried):g} settings, "
            f"{median_text(time_shares)} of TPE's time to its result, and {median_text(speeds)} of "
            f"its speed; that was reached in {sum(map(math.isfinite, time_shares))} of {landscapes}"
        )


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
