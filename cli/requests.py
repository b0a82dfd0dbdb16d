"""Turns the values of the shared options into requests to the core."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from rocmtune.core.client.new_session import TuneRequest
from rocmtune.core.inputs.detection import InputOptions, read_model
from rocmtune.core.profiles.analysis import TraceOptions
from rocmtune.core.profiles.served_model import ServedModel
from rocmtune.core.serving import run_file
from rocmtune.core.serving.run_file import TomlTables
from rocmtune.core.session.settings import PRESETS
from rocmtune.sample_sessions import input_path


def to_input_options(values: dict[str, Any]) -> InputOptions:
    return InputOptions(values["tp"], values["tokens"] or (), values["dtype"])


def to_trace_options(values: dict[str, Any], model: str | None = None) -> TraceOptions:
    served = ServedModel(read_model(model), values["tp"]) if model else None
    return TraceOptions(
        values["min_share"],
        values["capture"],
        values["gpu"],
        values["probe"],
        values["clock"],
        served,
    )


def to_inputs(values: dict[str, Any]) -> list[str]:
    return [input_path(name) for name in values["inputs"]]


def to_server_tables(values: dict[str, Any]) -> TomlTables:
    return run_file.tables_of_flags({name: values[name] for name in run_file.RUN_FLAGS})


def to_overrides(values: dict[str, Any], names: Sequence[str]) -> dict[str, object]:
    overrides: dict[str, object] = {n: values[n] for n in names if values.get(n) is not None}
    if values.get("ray") is not None:
        overrides["ray"] = None if values["ray"].lower() == "none" else values["ray"]
    return overrides


def to_phase_request(values: dict[str, Any]) -> TuneRequest:
    named = ("device", "trials", "time_s", "strategy", "stack", "evaluation", "system", "weights")
    overrides = dict(values["settings"]) | to_overrides(values, named)
    return TuneRequest(
        values["inputs"],
        values["session"],
        overrides=overrides,
        server_tables=to_server_tables(values),
        changes=values.get("changes", ()),
    )


def to_request(values: dict[str, Any]) -> TuneRequest:
    named = (
        *("device", "trials", "time_s", "seed", "sampler", "strategy", "cache", "stack", "retune"),
        *("evaluation", "system", "weights"),
    )
    overrides: dict[str, object] = {**PRESETS.get(values["preset"], {}), **dict(values["settings"])}
    overrides |= to_overrides(values, named)
    # Beside a trace, --model names the model that was traced, and not one to serve.
    has_a_trace = values["model"] and _has_a_trace(to_inputs(values))
    traced_model = values["model"] if has_a_trace else None
    return TuneRequest(
        to_inputs(values),
        values["session"],
        to_input_options(values),
        overrides,
        to_trace_options(values, traced_model),
        to_server_tables(values | {"model": None} if traced_model else values),
    )


def _has_a_trace(inputs: list[str]) -> bool:
    # The console starts sooner without the readers of traces.
    from rocmtune.core.profiles.detection import trace_files

    return any(trace_files(Path(name)) for name in inputs)
