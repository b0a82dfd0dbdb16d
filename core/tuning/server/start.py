"""From a run file or flags, or from result files, to a server's session."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from rocmtune.core.errors import InputError
from rocmtune.core.serving import run_file
from rocmtune.core.serving.bench_results import Sweep
from rocmtune.core.serving.run_config import RunConfig, describe
from rocmtune.core.serving.run_file import Tables
from rocmtune.core.session.records import Target
from rocmtune.core.session.server_run import ServerRun, Traffic

_STRATEGY_OF_SAMPLER = {"tpe": "bayesian", "grid": "grid", "random": "random"}


@dataclass(frozen=True)
class ServerWork:
    description: RunConfig
    source: str
    overrides: dict[str, object]

    @property
    def target(self) -> Target:
        return self.description.target(self.source)


def with_strategy(overrides: Mapping[str, object]) -> dict[str, object]:
    """`--sampler` means the same for a server as for a kernel."""
    strategy = _STRATEGY_OF_SAMPLER.get(str(overrides.get("sampler")))
    return {"strategy": strategy, **overrides} if strategy else dict(overrides)


def read_server_work(
    inputs: Sequence[str], given: Tables, overrides: Mapping[str, object]
) -> ServerWork | None:
    """None if the inputs are kernels'."""
    files = [name for name in inputs if run_file.is_run_file(name)]
    if not files and not given:
        return None
    if len(inputs) > len(files[:1]):
        raise InputError(
            "a session tunes one server: give one run file, or --command, and no other input"
        )
    if (device := str(overrides.get("device", "auto"))).replace(",", "").isdecimal():
        numbers = list(dict.fromkeys(int(number) for number in device.split(",") if number))
        given = given | {"server": given.get("server", {}) | {"gpus": numbers}}
    description = describe(Path(files[0]) if files else None, given)
    chosen = {n: v for n, v in overrides.items() if (n, v) != ("device", "auto")}
    source = Path(files[0]).name if files else description.run.framework
    return ServerWork(
        description, source, with_strategy(description.overrides) | with_strategy(chosen)
    )


def target_for_imports(sweeps: Sequence[Sweep]) -> Target:
    first = sweeps[0]
    metrics = first.results[0].metrics
    traffic = Traffic(
        input_tokens=round(metrics["input_tokens_mean"]),
        output_tokens=round(metrics["output_tokens_mean"]),
        is_open_loop=first.is_open_loop,
        loads=tuple(result.load for result in first.results),
    )
    run = ServerRun(
        framework="imported", model=str(first.params["model"]), command=(), traffic=traffic
    )
    target = RunConfig(run, {}, [0], []).target("imported")
    target.state = "done"
    return target
