"""Defines the model that a traced server ran, with the settings that change its kernels' work.

A server's profile has this in a file beside its traces, so they are ranked without `--model`.
"""

from dataclasses import dataclass, replace
from pathlib import Path
from typing import Literal

from pydantic import BaseModel, ConfigDict, PositiveInt, ValidationError

from rocmtune.core.errors import InputError
from rocmtune.core.inputs.model_config import ModelConfig
from rocmtune.core.io.files import read_text, write_atomically
from rocmtune.core.io.json_text import parse_json
from rocmtune.core.session.routing import Routing

FILE_NAME = "served_model.json"


@dataclass(frozen=True)
class ServedModel:
    """A model's config, with what is known of how it was served. The trace shows the rest."""

    config: ModelConfig
    tp: int | None = None
    is_expert_parallel: bool = False
    kv_dtype: str | None = None
    graph_sizes: tuple[int, ...] = ()
    """These are empty if the server chose its own."""
    routing: tuple[Routing, ...] = ()


class _File(BaseModel):
    model_config = ConfigDict(defer_build=True)
    format_version: Literal[1]
    model: str
    tp: PositiveInt | None
    is_expert_parallel: bool
    kv_dtype: Literal["fp8"] | None
    graph_sizes: tuple[PositiveInt, ...]
    routing: tuple[Routing, ...]
    config: str


def write(model: ServedModel, folder: Path) -> None:
    fields = vars(model) | {"model": model.config.label, "config": model.config.text}
    text = _File.model_validate({"format_version": 1, **fields}).model_dump_json(indent=1)
    write_atomically(folder / FILE_NAME, text + "\n")


def beside(trace: Path, given: ServedModel | None) -> ServedModel | None:
    """Returns the model that is recorded with a trace. A config or TP that is given comes first."""
    path = (trace if trace.is_dir() else trace.parent) / FILE_NAME
    if not path.is_file():
        return given
    try:
        stored = _File.model_validate(parse_json(read_text(path), path))
    except ValidationError as error:
        problem = error.errors()[0]
        place = ".".join(map(str, problem["loc"])) or "its content"
        raise InputError(
            f"{path} is damaged ({place}: {problem['msg']}); move it away, and give --model"
        ) from None
    settings = stored.tp, stored.is_expert_parallel, stored.kv_dtype
    found = ServedModel(
        ModelConfig(stored.model, stored.config), *settings, stored.graph_sizes, stored.routing
    )
    return replace(found, config=given.config, tp=given.tp or found.tp) if given else found
