"""This module detects what kind of input each argument is, and gathers the distinct targets."""

import importlib
import os
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from rocmtune.core.errors import InputError
from rocmtune.core.hardware.stacks import SERVING_STACKS
from rocmtune.core.inputs import blas_log, kernel_names, model_config
from rocmtune.core.inputs.model_config import ModelConfig
from rocmtune.core.inputs.model_layers import expert_layers, linear_layers, readable
from rocmtune.core.inputs.shape_list import read_shape_list
from rocmtune.core.io.files import read_text
from rocmtune.core.kernels import registry
from rocmtune.core.kernels.gemm.shape import GemmShape
from rocmtune.core.session import database, store
from rocmtune.core.session.records import Target
from rocmtune.core.session.settings import BUILT_IN_STACK

DEFAULT_TOKENS = (1, 16, 32, 64, 128, 256, 512, 2048)
MOST_TARGETS = 100_000
_MODEL_ID = re.compile(r"\w[\w.-]*/\w[\w.-]*")
_FILE_SUFFIXES = (".csv", ".tsv", ".txt", ".json", ".gz", ".xlsx", ".toml")
# The backends that have files of their own. Each module's `read_targets(path, text)` returns the
# file's targets, or None for a file of another kind.
_BACKEND_READERS = (
    "rocmtune.core.backends.aiter.tables.moe_list",
    "rocmtune.core.backends.tunableop.files",
)


@dataclass(frozen=True)
class InputOptions:
    """These are the command line's options that decide which targets an input gives."""

    tp: int | None = None
    tokens: tuple[int, ...] = ()
    dtype: str | None = None
    """This replaces every shape's own type, and makes it a plain GEMM."""
    stack: str = BUILT_IN_STACK
    """Under a serving stack a model also gives its MoE layers, for which that has a kernel."""
    device: str = "auto"
    """A function is compiled on this device to find its kernels."""


@dataclass(frozen=True)
class Inputs:
    """The inputs gave these targets, and these notes for the user."""

    targets: list[Target]
    notes: list[str]


def read_inputs(names: Sequence[str], options: InputOptions) -> Inputs:
    """Returns the distinct targets of sessions, kernel names, models and files, in their order."""
    notes: list[str] = []
    targets: dict[object, Target] = {}
    for name in names:
        for target in _targets_in(name, options, notes):
            targets.setdefault(target.key, target)
            if len(targets) > MOST_TARGETS:
                raise InputError(f"{name}: more than the limit of {MOST_TARGETS:,} shapes")
    return Inputs(list(targets.values()), notes)


def _targets_in(name: str, options: InputOptions, notes: list[str]) -> Iterator[Target]:
    if database.is_session(Path(name)):
        for old in store.load(Path(name)).targets.values():
            if old.server:
                raise InputError(f"{name} tunes a server, so it has no shapes")
            if not registry.sizes(old.family):
                raise InputError(f"{name} tunes {old.source}; give that file itself")
            yield registry.family(old.family).target(old.spec, old.source)
        return
    if kernel_names.is_kernel_name(name) and not os.path.lexists(name):
        yield from kernel_names.targets_named(name, options.dtype)
        return
    for target in _listed_in(name, options, notes):
        if options.dtype:
            plain = {n: v for n, v in target.spec.items() if n not in ("variant", "aiter_key")}
            target = registry.family(target.family).target(
                plain | {"dtype": options.dtype}, target.source
            )
        yield target


def _listed_in(name: str, options: InputOptions, notes: list[str]) -> Iterator[Target]:
    path = Path(name)
    if _is_model_id(name):
        yield from _model_targets(model_config.fetch(name), name, options)
        return
    if os.path.isdir(path):  # noqa: PTH112 - Path.is_dir raises on odd names
        if not (path / model_config.FILE_NAME).exists():
            raise InputError(f"{path} is a folder with no session, trace or config.json")
        path /= model_config.FILE_NAME
    if path.suffix.lower() == ".toml":
        raise InputError(f"{path} describes a server's run, so it has no shapes")
    text = read_text(path)
    if path.suffix.lower() == ".json" or text.lstrip().startswith("{"):
        label = path.resolve().parent.name if path.name == model_config.FILE_NAME else path.name
        yield from _model_targets(model_config.read_config(path, text), label, options)
        return
    if options.tp or options.tokens:
        notes.append(f"{path}: --tp and --tokens apply to models, not to a list of shapes")
    for module in _BACKEND_READERS:
        if (targets := importlib.import_module(module).read_targets(path, text)) is not None:
            yield from targets
            return
    read = blas_log.read_shapes if blas_log.is_blas_log(text) else read_shape_list
    for line, shape in read(path, text, notes):
        yield shape.target(f"{path.name}, line {line}")


def _is_model_id(name: str) -> bool:
    """Returns whether the name is a model's on the hub. A mistyped path must not be sent there."""
    return (
        _MODEL_ID.fullmatch(name) is not None
        and not name.lower().endswith(_FILE_SUFFIXES)
        and not os.path.lexists(name.partition("/")[0])
    )


def read_model(name: str) -> ModelConfig:
    """Returns the config of a model's id, folder or config file."""
    if _is_model_id(name):
        return model_config.fetch(name)
    path = Path(name) / model_config.FILE_NAME if Path(name).is_dir() else Path(name)
    return model_config.read_config(path)


def _model_targets(config: ModelConfig, label: str, options: InputOptions) -> Iterator[Target]:
    config = readable(config) if options.dtype else config
    for layer in linear_layers(config, options.tp or 1):
        for tokens in options.tokens or DEFAULT_TOKENS:
            sizes = tokens, layer.n, layer.k
            shape = GemmShape(*sizes, layer.dtype, layer.bias, layer.batch, layer.variant)
            yield shape.target(f"{label} {layer.name}")
    for spec in expert_layers(config, options.tp or 1) if options.stack in SERVING_STACKS else ():
        for tokens in options.tokens or DEFAULT_TOKENS:
            source = store.storable(f"{label} experts")
            yield registry.family("moe").target({"M": tokens, **spec}, source)
