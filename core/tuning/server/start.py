"""Creates a server's session from a run file, from flags, or from result files."""

import shlex
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from rocmtune.core.client.commands import Extend
from rocmtune.core.client.new_session import PreparedSession, TuneRequest, create_session, new_run
from rocmtune.core.errors import InputError
from rocmtune.core.serving import run_file
from rocmtune.core.serving.bench_results import Sweep
from rocmtune.core.serving.run_config import RunConfig, describe
from rocmtune.core.session import places, store
from rocmtune.core.session.records import Record, Target
from rocmtune.core.session.server_run import ServerRun
from rocmtune.core.session.settings import Settings
from rocmtune.core.session.traffic import Traffic

_SUFFIXES_OF_SCRIPTS = (".sh", ".bash", ".sbatch", ".slurm")
_STRATEGY_OF_SAMPLER = {"tpe": "bayesian", "grid": "grid", "random": "random"}


@dataclass(frozen=True)
class ServerRequest:
    """A server request holds the server, load and settings that the operator has described."""

    config: RunConfig
    source: str
    """The source is the run file's name, or the framework's if there is no file."""
    overrides: dict[str, object]

    def first_records(self) -> list[Record]:
        return [new_run(self._inputs, self._settings), self.config.target(self.source)]

    def default_folder(self, *identity: object) -> Path:
        """Returns the folder that this request always leads to. `identity` tells kinds apart."""
        target = self.config.target(self.source)
        is_on_a_cpu = self._settings.device == "cpu"
        return places.default_session_folder(target.name, [target.key, is_on_a_cpu, *identity])

    def for_the_engine(self, bundle_output: str | None = None) -> Extend:
        return Extend(
            self._inputs,
            [self.config.target(self.source)],
            self.overrides,
            bundle_output=bundle_output,
            secret_values=self.config.secret_values,
        )

    @property
    def _inputs(self) -> list[str]:
        return [store.storable(self.source)]

    @property
    def _settings(self) -> Settings:
        return Settings().overridden(self.overrides)


def prepare_server(request: TuneRequest, server: ServerRequest) -> PreparedSession:
    """Creates the session that searches the server's settings, unless it exists."""
    folder = request.session or server.default_folder()
    create_session(folder, server.first_records())
    return PreparedSession(folder, server.for_the_engine(), list(server.config.notes))


def with_strategy(overrides: Mapping[str, object]) -> dict[str, object]:
    """Adds the strategy that `--sampler` implies, so that it means the same as for a kernel."""
    strategy = _STRATEGY_OF_SAMPLER.get(str(overrides.get("sampler")))
    return {"strategy": strategy, **overrides} if strategy else dict(overrides)


def read_server_request(request: TuneRequest) -> ServerRequest | None:
    """Returns the server that a request describes, or None if it names kernels or a session."""
    if request.named_session or request.collection:
        return None
    inputs, given, overrides = request.inputs, request.server_tables, request.overrides
    files = [name for name in inputs if run_file.is_run_file(name)]
    for name in inputs:
        if Path(name).suffix.lower() in _SUFFIXES_OF_SCRIPTS:
            raise InputError(
                f"{name} is a script; `rocmtune init --from-file {shlex.quote(name)}` makes a run "
                "file of the server that it starts"
            )
    if not (files or given or request.deployment):
        return None
    if len(inputs) > len(files[:1]):
        raise InputError(
            "a session tunes one server: give one run file, or --command, and no other input"
        )
    if (device := str(overrides.get("device", "auto"))).replace(",", "").isdecimal():
        numbers = list(dict.fromkeys(int(number) for number in device.split(",") if number))
        given = given | {"server": given.get("server", {}) | {"gpus": numbers}}
    config = describe(Path(files[0]) if files else None, given, request.deployment)
    chosen = {n: v for n, v in overrides.items() if (n, v) != ("device", "auto")}
    source = Path(files[0]).name if files else config.run.framework
    return ServerRequest(config, source, with_strategy(config.overrides) | with_strategy(chosen))


def create_for_imports(folder: Path, paths: Sequence[Path], sweeps: Sequence[Sweep]) -> None:
    """Creates a session that only shows imported results, unless the folder has one already."""
    run = new_run([store.storable(path.name) for path in paths], Settings())
    create_session(folder, [replace(run, ending="finished"), _target_for_imports(sweeps)])


def _target_for_imports(sweeps: Sequence[Sweep]) -> Target:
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
