"""Turns a run file and flags into a checked `ServerRun`."""

import os
from dataclasses import dataclass, field, replace
from pathlib import Path

from rocmtune.core import secrets
from rocmtune.core.errors import InputError
from rocmtune.core.hardware.host import VISIBILITY_VARIABLES
from rocmtune.core.inputs.detection import read_model
from rocmtune.core.io.display import first_line, parse_duration_s, printable
from rocmtune.core.serving import adapters, config_file, drop_in, own_knobs, space
from rocmtune.core.serving.accuracy import gate_table
from rocmtune.core.serving.adapters.adapter import Adapter
from rocmtune.core.serving.command import ServerCommand
from rocmtune.core.serving.deployments import origins, reader
from rocmtune.core.serving.deployments.reader import Deployment
from rocmtune.core.serving.run_file import SearchTable, Source, TomlTables, suggestion
from rocmtune.core.serving.traffic import load_table
from rocmtune.core.session import places
from rocmtune.core.session.origin import Origin
from rocmtune.core.session.records import Target
from rocmtune.core.session.server_run import LATENCY, OBJECTIVES, ModelTraits, ServerRun
from rocmtune.core.session.settings import Settings

_LIMITS = [f"{kind}_{s}_ms" for kind in ("ttft", "tpot", "itl", "e2e") for s in ("mean", "p99")]
_MOST_GPUS = 64
SUPPLY_IT = "; supply it before you tune, or edit the run file"


@dataclass(frozen=True)
class RunConfig:
    """A run's config holds the run as the operator described it, before anything is launched."""

    run: ServerRun
    overrides: dict[str, object]
    gpus: list[int]
    notes: list[str]
    secret_values: dict[str, str] = field(default_factory=dict, repr=False)
    """These values were withheld from the run. They go to the engine's memory, and nowhere else."""
    own_secrets: tuple[str, ...] = ()
    """These secret variables are set by the command, as opposed to the shell."""
    is_complete: bool = True
    """This is false for an imported command whose values or config file are not all at hand."""

    def target(self, source: str) -> Target:
        """Returns the session's target for this run."""
        run = self.run
        model = run.model.rstrip("/").rpartition("/")[2].removesuffix(".gguf")
        return Target(
            family="server",
            spec={"identity": places.digest(repr(run.identity()).encode())},
            name=f"{run.framework} {model} {run.traffic.lengths_text}",
            source=source,
            objective=run.objective,
            maximize=True,
            device_count=len(self.gpus),
            server=run,
        )


def describe(path: Path | None, given: TomlTables, imported: Deployment | None = None) -> RunConfig:
    """Returns the run that a file describes, with the `given` tables in place of its values.

    Raises InputError for a mistake, with the file's line where it has one. An `imported` server
    may be meant for another machine, so what it lacks here is noted and not refused.
    """
    source = Source(path, given)
    server, search = source.tables.server, source.tables.search
    home = path.parent.absolute() if path else Path.cwd()
    if search.objective not in OBJECTIVES:
        hint = suggestion(search.objective, list(OBJECTIVES))
        raise source.error("search", "objective", f"no objective {search.objective!r}; {hint}")
    adapter, pasted = _command(source, imported)
    notes = list(pasted.notes)
    folder = (home / os.path.expanduser(server.folder) / pasted.folder).resolve()  # noqa: PTH111
    withholder = secrets.Withholder()
    # A mask that is still open stays a variable, so that the run file keeps it.
    masked = [n for n in VISIBILITY_VARIABLES if not pasted.open_values(pasted.env.get(n, ""))]
    masks = {name: pasted.env.pop(name) for name in masked if name in pasted.env}
    env, secret_env = withholder.in_variables(pasted.env)
    argv = withholder.in_command(pasted.words, adapter.dialect.canonical)
    config = config_file.path_of(adapter, pasted.words, folder)
    lacking = _lacking(pasted, [*argv, *env.values()], folder, config)
    if imported:
        notes += [cause + SUPPLY_IT for _, cause in lacking]
    elif lacking:
        raise source.error("server", *lacking[0])
    with source.at("server", "command"):
        has_a_config = config and os.path.lexists(config)
        config_flags = (
            config_file.flags_of(adapter, pasted.words, folder)[0] if has_a_config else []
        )
    gate = gate_table.gate_of(source.tables.accuracy, home, withholder, source.at)
    load_reader = load_table.LoadReader(home, withholder, source.error, notes=notes)
    # One user's speed is best at the lowest load, so it has no highest load to find.
    seeks_a_limit = bool(source.tables.limits) and search.objective != "tok_s_per_user"
    run = ServerRun(
        framework=adapter.name,
        model=withholder.in_text(_model(source, adapter, [*argv, *config_flags]), "MODEL"),
        command=tuple(argv),
        config_flags=tuple(config_flags),
        env=env,
        unset_env=tuple(name for name in pasted.unset if name not in pasted.env),
        inherited_masks={n: os.environ[n] for n in VISIBILITY_VARIABLES if os.environ.get(n)},
        secret_env=tuple(secret_env),
        folder=str(folder),
        origin=pasted.origin or _origin(source, home, notes),
        traffic=load_reader.traffic_of(source.tables.load, seeks_a_limit=seeks_a_limit),
        limits_ms=limits_of(source),
        objective=search.objective,
        default_space=not source.tables.space
        if search.default_space is None
        else search.default_space,
        allow_lossy=search.allow_lossy or gate is not None,
        accuracy=gate,
        check_flags=server.check_flags,
    )
    for name in dict.fromkeys([*secret_env, *ServerCommand(run).secrets_to_measure()]):
        if name not in {*withholder.values, *os.environ, *secrets.API_KEY_VARIABLES}:
            notes.append(f"{name} is a secret, so it is not stored; export it before you tune")
    if search.knobs is not None:
        run = own_knobs.with_knobs_of(run, home / os.path.expanduser(search.knobs))  # noqa: PTH111
    run = run.model_copy(update={"space": space.read_table(source, ServerCommand(run))})
    run = _with_inherited_variables(run).model_copy(update={"traits": _traits(run, notes)})
    command = ServerCommand(run)
    space.check_table(source, command, notes)
    with source.at("load", "input_tokens"):
        drop_in.check_the_load_fits(run, drop_in.stated_context(command))
    with source.at("load", "traffic"):
        load_reader.check_the_context(drop_in.stated_context(command))
    gpus = _gpus(source, command, masks)
    overrides = _overrides(source)
    if gate:
        with source.at("accuracy", "questions"):
            notes += gate_table.check_the_size(gate, Settings().overridden(overrides).confidence)
    if gpus != [0]:
        overrides.setdefault("device", ",".join(map(str, gpus)))
    return RunConfig(run, overrides, gpus, notes, withholder.values, tuple(secret_env), not lacking)


def _lacking(
    pasted: Deployment, texts: list[str], folder: Path, config: Path | None
) -> list[tuple[str, str]]:
    """Returns what the server needs and does not have here, each with its key in [server]."""
    found = [] if folder.is_dir() else [("folder", f"there is no folder {folder}")]
    found += [
        ("command", f"the command uses ${name}, which {why}")
        for name, why in pasted.open_values(*texts).items()
    ]
    if config and not pasted.open_values(str(config)) and not os.path.lexists(config):
        found.append(("command", printable(f"{config}: cannot read it, as it is not there")))
    return found


def _origin(source: Source, home: Path, notes: list[str]) -> Origin | None:
    """Returns the file's origin, unless a flag has put another command in place of the file's."""
    name = source.tables.server.origin
    if name is None or source.is_given("server", "command"):
        return None
    if not os.path.lexists(home / name):
        notes.append(f"there is no {home / name}, so the result cannot be given as a patch")
        return None
    return origins.read(home / name)


def _with_inherited_variables(run: ServerRun) -> ServerRun:
    """Adds the settings that the shell exports to the baseline, unless the command sets them."""
    command, own = ServerCommand(run), {*run.env, *run.secret_env, *run.unset_env}
    exported = {n: v for n, v in os.environ.items() if command.reads(n) and n not in own}
    inherited, secret = secrets.Withholder().in_variables(exported)
    return run.model_copy(
        update={"inherited_env": inherited, "secret_env": (*run.secret_env, *secret)}
    )


def _command(source: Source, imported: Deployment | None) -> tuple[Adapter, Deployment]:
    server = source.tables.server
    named = None
    if server.framework is not None:
        named = adapters.ADAPTERS.get(server.framework.lower())
        if named is None:
            hint = suggestion(server.framework, list(adapters.ADAPTERS))
            raise source.error("server", "framework", f"no framework {server.framework!r}; {hint}")
    with source.at("server", "command"):
        if imported:
            pasted = imported
        elif isinstance(server.command, str):
            pasted = reader.from_command(server.command)
        elif server.command is not None:
            pasted = Deployment(list(server.command))
        elif named and named.program and server.model:
            pasted = Deployment([*named.program, server.model])
        else:
            raise InputError("give the server's command, or a framework and a model")
        reader.check_program(pasted.words)
        listed = {n: str(int(v) if isinstance(v, bool) else v) for n, v in server.env.items()}
        if "\0" in "".join([*listed.values(), *(server.command or ())]):
            raise InputError("the command holds a NUL character")
        pasted = replace(pasted, env=pasted.env | listed)
        adapter = named or adapters.detect(pasted.words)
        has_a_port = "{port}" in " ".join([*pasted.words, *pasted.env.values()])
        if adapter is adapters.TEMPLATE and not has_a_port:
            raise InputError(
                "this is not a vLLM, SGLang, ATOM or llama.cpp command; name its framework, or "
                "write {host} and {port} where it takes its address"
            )
    return adapter, pasted


def _model(source: Source, adapter: Adapter, argv: list[str]) -> str:
    named = source.tables.server.model
    arguments = argv[adapter.first_argument(argv) or 1 :]
    found = [adapter.dialect.value_of(arguments, flag) for flag in adapter.model_flags]
    if adapter is not adapters.TEMPLATE:
        taken = {i for use in adapter.dialect.uses(arguments) for i in range(use.start, use.end)}
        loose = [word for index, word in enumerate(arguments) if index not in taken][:1]
        # A model that stands first in the command overrides that of a config file.
        is_first = adapter.first_argument(argv) and loose == arguments[:1]
        found = [*loose, *found] if is_first else [*found, *loose]
    in_command = next((str(value) for value in found if isinstance(value, str)), "{model}")
    if named and in_command not in ("{model}", named) and adapter is not adapters.TEMPLATE:
        cause = f"the command serves {in_command}, not {named}; write {{model}} in it"
        raise source.error("server", "model", secrets.scrubbed(cause))
    if not named and any("{model}" in word for word in argv):
        raise source.error("server", "command", "the command has {model}, but no model is given")
    return named or in_command.replace("{model}", "model")


def _traits(run: ServerRun, notes: list[str]) -> ModelTraits:
    if "tp" not in adapters.ADAPTERS[run.framework].roles or secrets.UNKNOWN_VALUE in run.model:
        return ModelTraits()
    local = Path(run.folder) / run.model
    try:
        config = read_model(str(local) if os.path.lexists(local) else run.model)
        return ModelTraits(
            attention_heads=config.optional("num_attention_heads") or None,
            has_experts=config.experts > 0,
            has_latent_attention=config.optional("kv_lora_rank") > 0,
            has_sparse_attention=config.optional("index_topk") > 0,
            context_tokens=config.context_tokens,
            has_draft_layers=config.has_draft_layers,
            config=config.text,
        )
    except InputError as error:
        cause = first_line(str(error)).partition(" (")[0]
        if run.default_space:
            notes.append(
                "the default space takes the model for a dense one, as its config is unread: "
                f"{cause}"
            )
        return ModelTraits()


def limits_of(source: Source) -> dict[str, float]:
    found = {}
    for name, limit_ms in source.tables.limits.items():
        metric = name.replace("_median_", "_p50_")
        metric = metric.replace("_ms", "_mean_ms") if metric.count("_") == 1 else metric
        if not LATENCY.fullmatch(metric):
            raise source.error("limits", name, f"no limit {name!r}; {suggestion(name, _LIMITS)}")
        found[metric] = limit_ms
    return found


def _gpus(source: Source, command: ServerCommand, masks: dict[str, str]) -> list[int]:
    """Returns the run's GPUs, by default as many as the baseline uses."""
    given, needed = source.tables.server.gpus, command.gpus_needed({}) or 1
    if given is None and masks:
        name, mask = next(iter(masks.items()))
        ours = next((os.environ[n] for n in VISIBILITY_VARIABLES if os.environ.get(n)), None)
        try:
            given = [ours.split(",").index(n) if ours else int(n) for n in mask.split(",")]
        except ValueError:
            cause = f"{name}={mask} does not list GPUs that rocmtune sees; give gpus instead"
            raise source.error("server", "command", cause) from None
    given = needed if given is None else given
    gpus = given if isinstance(given, list) else list(range(min(given, _MOST_GPUS + 1)))
    if not 0 < len(gpus) <= _MOST_GPUS or min(gpus) < 0 or len(set(gpus)) < len(gpus):
        raise source.error("server", "gpus", f"gpus = {given} is not a count or a list of GPUs")
    if reason := space.why_invalid(command, {}, len(gpus)):
        raise source.error("server", "command", f"the baseline cannot run: {reason}")
    return gpus


def _overrides(source: Source) -> dict[str, object]:
    search = source.tables.search
    found: dict[str, object] = {}
    known = [*SearchTable.model_fields, *Settings.model_fields]
    for name, value in (search.model_extra or {}).items():
        with source.at("search", name):
            if name not in known:
                raise InputError(f"[search] has no key {name!r}; {suggestion(name, known)}")
            found[name] = None if value == "none" else value
            Settings().overridden({name: found[name]})
    if search.time is not None:
        with source.at("search", "time"):
            found["time_s"] = parse_duration_s(str(search.time))
    return found
