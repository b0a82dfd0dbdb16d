"""Reads the winners that the plug-in carries, and gives them out only on the setup that was tuned.

Each folder in the variable has a file `KIND.json` for each kind of kernel. The module of that name
in this package, its carrier, has a function `install` that attaches it to the server. From then on
the carrier asks `entries` what to run, so that a running server can be given other winners.
"""

import functools
import importlib
import importlib.metadata
import json
import os
from pathlib import Path
from typing import Any

from . import KERNELS_VARIABLE, hooks

FORMAT_VERSION = 1
KINDS = ("gemm", "attention", "aiter_tiles", "mxfp4_moe", "norm")
USE_TEXT = "runs"
"""The line in the log that shows the use of an entry has this word, and then the entry's name."""

Entry = dict[str, Any]
"""An entry is one winner. Its `name` is for the log, and its `file` is added as it is read."""

DTYPE_NAMES = {"torch.bfloat16": "bf16", "torch.float16": "fp16"}
"""An entry names torch's types so."""

# Under either of these, a result must not depend on the size of its batch, and a winner does.
_BATCH_INVARIANCE = ("VLLM_BATCH_INVARIANT", "SGLANG_ENABLE_DETERMINISTIC_INFERENCE")
_DISTRIBUTIONS = {"aiter": ("amd-aiter", "aiter")}
# The memory that a driver reports varies a little, and parts of one architecture differ by more.
_MEMORY_TOLERANCE = 0.05
_installed: set[str] = set()
used: set[str] = set()
"""This holds the name of each entry that has run in this process."""


def install() -> None:
    """Attaches each carrier that has winners for the installed packages."""
    for kind in KINDS:
        with hooks.stepping_aside(f"its winners of {kind}"):
            if kind not in _installed and _files_for_these_packages(kind):
                _installed.add(kind)
                importlib.import_module(f".{kind}", __package__).install()


@functools.cache
def entries(kind: str) -> tuple[Entry, ...]:
    """Returns the winners of one kind. It looks at the GPU, so only a worker may call it."""
    found: list[Entry] = []
    with hooks.stepping_aside(f"its winners of {kind}"):
        for path, content in _files_for_these_packages(kind).items():
            differences = _differences_of_the_gpu(content) + _differences_of_tools(content)
            if _holds(path, differences + _promises_it_would_break()):
                found += [entry | {"file": str(path)} for entry in content["entries"]]
    return tuple(found)


def note_a_use(entry: Entry) -> None:
    used.add(entry["name"])
    hooks.say_once(f"{USE_TEXT} {entry['name']} from {entry['file']}")


def _files_for_these_packages(kind: str) -> dict[Path, dict[str, Any]]:
    found = {}
    for folder in filter(None, os.environ.get(KERNELS_VARIABLE, "").split(os.pathsep)):
        if not Path(folder).is_dir():
            hooks.say_once(f"finds no folder {folder}, which {KERNELS_VARIABLE} names")
        if (path := Path(folder, f"{kind}.json")).is_file():
            content = json.loads(path.read_bytes())
            if _holds(path, _differences_of_packages(content)):
                found[path] = content
    return found


def _holds(path: Path, differences: list[str]) -> bool:
    if differences:
        hooks.say_once(f"steps aside from {path}: {'; '.join(differences)}")
    return not differences


def _difference(what: str, tuned: object, here: object) -> list[str]:
    return [] if tuned == here else [f"it is for {what} {tuned}, and this is {here}"]


def _promises_it_would_break() -> list[str]:
    return [
        f"{name} asks for results that do not depend on the batch"
        for name in _BATCH_INVARIANCE
        if os.environ.get(name, "").lower() in ("1", "true", "yes", "y")
    ]


def _differences_of_packages(content: dict[str, Any]) -> list[str]:
    if differences := _difference("format", content["format_version"], FORMAT_VERSION):
        return differences
    for module, version in content["packages"].items():
        names = _DISTRIBUTIONS.get(module, (module,))
        found = (each for name in names for each in importlib.metadata.distributions(name=name))
        differences += _difference(module, version, next((e.version for e in found), None))
    return differences


def _differences_of_tools(content: dict[str, Any]) -> list[str]:
    """Compares torch and Triton by their modules, as ROCm distributes those under other names."""
    return [
        text
        for name, version in content["tools"].items()
        for text in _difference(name, version, str(importlib.import_module(name).__version__))
    ]


def _differences_of_the_gpu(content: dict[str, Any]) -> list[str]:
    import torch

    if (tuned := content["gpu"]) is None:
        return []
    if not torch.cuda.is_available():
        return [f"it is for {tuned['name']}, and there is no GPU"]
    gpu = torch.cuda.get_device_properties(torch.cuda.current_device())
    arch = gpu.gcnArchName.split(":")[0] if torch.version.hip else f"sm_{gpu.major}{gpu.minor}"
    is_alike = (arch, gpu.multi_processor_count) == (tuned["arch"], tuned["compute_units"])
    if is_alike and abs(gpu.total_memory / tuned["memory_bytes"] - 1) < _MEMORY_TOLERANCE:
        return []
    return [
        f"it is for {tuned['name']}, and this is {gpu.name} with {gpu.multi_processor_count} CUs"
    ]
