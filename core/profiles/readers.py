"""Reads a trace file, or a folder of ranks, in any of the known formats."""

from collections.abc import Sequence
from pathlib import Path

from rocmtune.core.errors import InputError
from rocmtune.core.io import progress
from rocmtune.core.io.display import shortened
from rocmtune.core.profiles import detection, rocprof
from rocmtune.core.profiles.kineto import read_kineto
from rocmtune.core.profiles.served_model import ServedModel
from rocmtune.core.profiles.trace import Trace, are_alike


def read_traces(
    paths: Sequence[Path], captures: Sequence[Path] = (), model: ServedModel | None = None
) -> Trace:
    """Returns one trace. Several files are taken as the ranks of one run, and are added up."""
    files, notes = [], []
    for path in paths:
        if not (found := detection.trace_files(path)):
            raise detection.not_a_trace(path)
        files += found
        if path.is_dir():
            notes.append(
                f"read from the folder: {shortened(', '.join(f.name for f, _ in found), 200)}"
            )
    whole: Trace | None = None
    empty = []
    what = files[0][0].name if len(files) == 1 else f"{len(files)} trace files"
    with progress.task(f"Reading {what}", _bytes_to_read(files)):
        for file, format_name in files:
            trace = _read(file, format_name, captures, model)
            if not trace.kernels:
                empty.append(file)
            elif whole is None:
                whole = trace
            elif not are_alike(trace.machine, whole.machine):
                raise InputError(f"{file} is from another kind of GPU than the traces before it")
            else:
                whole.absorb_rank(trace)
    if whole is None and detection.format_of(empty[0]) == "kineto":
        # Only now, since a GPU's server also writes a trace of its front end.
        on_a_cpu = read_kineto(empty[0], captures, may_be_a_cpu=True)
        if on_a_cpu.kernels:
            return on_a_cpu
    if whole is None:
        raise InputError(f"{empty[0]} holds no GPU kernels; was GPU activity being profiled?")
    whole.notes += notes + [f"{file.name} holds no GPU kernels, and is left out" for file in empty]
    return whole


def _bytes_to_read(files: Sequence[tuple[Path, detection.Format]]) -> int | None:
    """Returns None if a file is a database, which SQLite reads without saying how far it is."""
    if any(format_name == "rocpd" for _, format_name in files):
        return None
    return sum(
        file.stat().st_size * (rocprof.JSON_PASSES if format_name == "rocprof json" else 1)
        for file, format_name in files
    )


def _read(
    path: Path, format_name: detection.Format, captures: Sequence[Path], model: ServedModel | None
) -> Trace:
    if format_name == "kineto":
        return read_kineto(path, captures, model)
    if format_name == "rocprof json":
        return rocprof.read_json(path)
    return rocprof.read_rocpd(path) if format_name == "rocpd" else rocprof.read_csv(path)
