"""Writes a commented run file from the operator's own command."""

from collections.abc import Sequence
from pathlib import Path

from rocmtune.core import secrets
from rocmtune.core.errors import InputError
from rocmtune.core.hardware.host import VISIBILITY_VARIABLES
from rocmtune.core.hardware.parts import PARTS, Part
from rocmtune.core.serving import run_file, space
from rocmtune.core.serving.accuracy import gate_table
from rocmtune.core.serving.command import ServerCommand
from rocmtune.core.serving.deployments.reader import Deployment
from rocmtune.core.serving.deployments.text import as_shell, shown
from rocmtune.core.serving.run_config import RunConfig, describe
from rocmtune.core.serving.run_file import TomlTables
from rocmtune.core.serving.toml_tables import toml_line, toml_value
from rocmtune.core.serving.traffic import load_table
from rocmtune.core.session.outputs import check_output, save
from rocmtune.core.session.server_run import UNSET
from rocmtune.core.session.settings import Value

_EXAMPLE_PART = PARTS["mi300x"]


def write(
    path: Path, given: TomlTables, part: Part | None = None, imported: Deployment | None = None
) -> list[str]:
    """Writes the run file, and returns notes on the command and on any earlier file.

    The origin of an imported server is written beside it.
    """
    if not run_file.is_run_file(path.name):
        raise InputError(f"{path}: a run file's name ends in .toml")
    given = given | {"load": load_table.for_a_new_file(given.get("load", {}))}
    description, origin_name = describe(None, given, imported), None
    check_output(path)
    notes = []
    if origin := description.run.origin:
        origin_name = path.with_suffix(".origin.json").name
        notes += save(path.with_name(origin_name), origin.model_dump_json() + "\n")
    notes += save(path, text_of(description, path.absolute().parent, part, origin_name))
    notes += description.notes
    if exports := ", ".join(description.secret_values):
        notes.append(f"secrets are not written to the file; export {exports} before you tune")
    return notes


def text_of(
    description: RunConfig, home: Path, part: Part | None = None, origin_name: str | None = None
) -> str:
    """Returns the text of a run file that is to lie in the folder `home`."""
    command = ServerCommand(description.run)
    sections = [
        [
            "# Tune with `rocmtune-tui FILE` or `rocmtune tune FILE` (--dry-run shows the plan).",
            f"format = {run_file.FORMAT_VERSION}",
        ],
        _server(description, home, origin_name),
        load_table.lines_of(description.run.traffic),
        _limits(description),
        gate_table.lines_of(description.run.accuracy, home),
        _search(description),
        _space(command, part or _EXAMPLE_PART, len(description.gpus)),
    ]
    return "\n\n".join("\n".join(lines) for lines in sections) + "\n"


def _server(description: RunConfig, home: Path, origin_name: str | None) -> list[str]:
    run, gpus = description.run, description.gpus
    # Only the command is expanded, so a variable whose value is still open goes in front of it.
    in_front = {name: value for name, value in run.env.items() if secrets.UNKNOWN_VALUE in value}
    words = [
        *(f"unset {name};" for name in run.unset_env),
        *(f"{name}={as_shell(value)}" for name, value in in_front.items()),
        *map(as_shell, run.command),
    ]
    lines = [
        "[server]",
        "# The baseline: what you run today. No shell runs it, and it is measured on loopback.",
        toml_line("command", " ".join(words)),
        toml_line("framework", run.framework),
    ]
    if any("{model}" in word for word in run.command):
        lines.append(toml_line("model", run.model))
    env = {name: value for name, value in run.env.items() if name not in in_front}
    if env := env | {name: secrets.reference(name) for name in description.own_secrets}:
        remark = "export each secret; none is stored" if description.own_secrets else ""
        lines.append(toml_line("env", env, remark))
    if home.resolve() != Path(run.folder):
        lines.append(toml_line("folder", run.folder, "where the command runs"))
    if origin_name:
        lines.append(toml_line("origin", origin_name, "lets `export` patch what this came from"))
    # What the command leaves open may decide its GPUs, and a count here would override that.
    has_an_open_mask = any(name in VISIBILITY_VARIABLES for name in in_front)
    is_known = description.is_complete or (gpus != [0] and not has_an_open_mask)
    counted = len(gpus) if gpus == list(range(len(gpus))) else gpus
    return [
        *lines,
        toml_line(
            "gpus",
            counted,
            "the most that a trial may use; or their numbers, [4, 5]",
            is_set=is_known,
        ),
    ]


def _limits(description: RunConfig) -> list[str]:
    limits = description.run.limits_ms
    examples = limits or {"ttft_p99_ms": 2000, "tpot_mean_ms": 50}
    return [
        "[limits]",
        "# ttft, tpot, itl or e2e; then mean or a percentile. A load past a limit cannot win.",
        *(toml_line(name, value, is_set=bool(limits)) for name, value in examples.items()),
    ]


def _search(description: RunConfig) -> list[str]:
    run, given = description.run, description.overrides
    time_s = given.get("time_s")
    return [
        "[search]",
        toml_line(
            "time",
            f"{time_s:g}s" if time_s else "4h",
            "all of it, confirmation included",
            is_set=bool(time_s),
        ),
        toml_line(
            "trials",
            given.get("trials", 32),
            "candidates; 32 unless time is set",
            is_set="trials" in given,
        ),
        toml_line("strategy", given.get("strategy", "bayesian"), "or mutate, grid, random"),
        toml_line("evaluation", given.get("evaluation", "real"), "hybrid lets the estimator lead"),
        *(
            toml_line(name, given[name], "for the estimator")
            for name in ("system", "weights")
            if name in given
        ),
        toml_line("objective", run.objective, "or tok_s_per_user, goodput_req_s, tokens_per_joule"),
        toml_line(
            "allow_lossy",
            run.allow_lossy and not run.accuracy,
            "true searches lossy settings even without a gate",
        ),
        toml_line("default_space", run.default_space, "false searches only what [space] lists"),
        *([toml_line("knobs", run.knobs_file, "your additions")] if run.knobs_file else []),
    ]


def _space(command: ServerCommand, part: Part, gpus: int) -> list[str]:
    run = command.run
    defaults = space.defaults(run, space.context_on_part(run, part, gpus))

    def line(setting: str, values: Sequence[Value]) -> str:
        today = command.baseline_value(setting)
        today = shown(today) if isinstance(today, str) else today
        remark = "today unset" if today == UNSET else f"today {toml_value(today)}"
        if any(command.lossy_changes({setting: value}) for value in values):
            remark += "; LOSSY" if run.accuracy else "; LOSSY, needs a gate or allow_lossy"
        return toml_line(command.label(setting), values, remark, is_set=setting in run.space)

    lines = [
        "[space]",
        '# Values to try, beside today\'s: of a name below, a "--flag", or an ENV_VARIABLE.',
        '# true is a bare flag, and "default" leaves a setting out.',
    ]
    if defaults:
        lines.append(f"# The default space fits the machine; on {gpus} x {part.name} it is:")
    return lines + [line(setting, values) for setting, values in (defaults | run.space).items()]
