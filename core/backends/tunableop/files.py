"""The files of PyTorch's TunableOp: the GEMMs that it recorded, and its results."""

import contextlib
import csv
import os
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

from rocmtune.core.errors import InputError
from rocmtune.core.io.csv_table import first_delimiter, lines_in, split_line
from rocmtune.core.io.files import read_text
from rocmtune.core.kernels.gemm.shape import (
    LARGEST_DIMENSION,
    TENSOR_SCALES,
    BlasLayout,
    GemmShape,
    dtype_named,
)
from rocmtune.core.session.records import Target

_OP = re.compile(r"(Gemm|GemmAndBias|GemmStridedBatched|ScaledGemm)TunableOp_(\w+)_[NT]{2}")
_NUMBER = r"([1-9]\d{0,9})"
_SIGNATURE = re.compile(
    rf"([nt]{{2}})_{_NUMBER}_{_NUMBER}_{_NUMBER}(?:_B_{_NUMBER})?"
    rf"(?:_ld_{_NUMBER}_{_NUMBER}_{_NUMBER})?(?:_rw_([01]))?(?:_bias_(\w+))?"
)
_FIRST_CELL = re.compile(r'^[\s"]*(Validator\b|\w*Gemm\w*TunableOp_)', re.MULTILINE)


@dataclass(frozen=True)
class Entry:
    """An entry is one GEMM in a TunableOp file, with its solution if it has been tuned."""

    op: str
    signature: str
    solution: str = ""
    time_ms: str = ""
    line: int = 0

    @property
    def key(self) -> str:
        return f"{self.op},{self.signature}"

    @property
    def shape(self) -> GemmShape | None:
        """This is the entry's GEMM, or None if its op or its signature has an unknown form."""
        op, sizes = _OP.fullmatch(self.op), _SIGNATURE.fullmatch(self.signature)
        if op is None or sizes is None:
            return None
        transposes, *numbers, by_rows, bias = sizes.groups()
        n, m, k, batch, *leading = (int(number or 0) for number in numbers)
        dense = k if transposes[0] == "t" else n, m if transposes[1] == "t" else k, n
        layout = BlasLayout(transposes, tuple(leading) if all(leading) else dense)
        if max(n, m, k, batch) > LARGEST_DIMENSION:
            return None
        traits = [] if layout == BlasLayout("tn", (k, k, n)) else [layout.name]
        dtype = dtype_named(op[2]) or op[2]
        if op[1] == "ScaledGemm":
            result = dtype_named(op[2].rpartition("_")[2])
            if by_rows != "1":
                traits.append(TENSOR_SCALES)
            if result != "bf16":
                traits.append(f"{result} output")
        has_bias = op[1] == "GemmAndBias" or bias not in (None, "None")
        return GemmShape(m, n, k, dtype, has_bias, batch or 1, " and ".join(traits))


@dataclass
class Results:
    """These are the contents of a TunableOp file."""

    validators: dict[str, str] = field(default_factory=dict)
    entries: list[Entry] = field(default_factory=list)


def is_tunableop_file(text: str) -> bool:
    return _FIRST_CELL.search(text) is not None


def read_results(path: Path) -> Results:
    """Reads a file of results, or one of untuned GEMMs, whose entries have no solution."""
    results = Results()
    for number, line in enumerate(lines_in(read_text(path)), start=1):
        try:
            cells = [cell.strip() for cell in split_line(line, first_delimiter(line))]
        except csv.Error as error:
            raise InputError(f"{path}, line {number}: {error}") from None
        op, signature, solution, time_ms = [*cells, "", "", "", ""][:4]
        if op == "Validator":
            results.validators[signature] = solution
        elif "TunableOp" in op or _SIGNATURE.fullmatch(signature):
            results.entries.append(Entry(op, signature, solution, time_ms, number))
    return results


def names_a_tunableop_file(name: str) -> bool:
    """Returns whether an input on the command line is a readable file of TunableOp's."""
    with contextlib.suppress(InputError):
        is_csv = name.lower().endswith(".csv") and os.path.isfile(name)  # noqa: PTH113
        return is_csv and is_tunableop_file(read_text(Path(name)))
    return False


def read_targets(path: Path, text: str) -> Iterator[Target] | None:
    """Returns the targets of a TunableOp file, or None for a file of another kind."""
    if not is_tunableop_file(text):
        return None
    return (shape.target(f"{path.name}, line {line}") for line, shape in read_shapes(path))


def read_shapes(path: Path) -> Iterator[tuple[int, GemmShape]]:
    entries = read_results(path).entries
    if not entries:
        raise InputError(f"{path} is a TunableOp file that holds no GEMM")
    for entry in entries:
        if (shape := entry.shape) is None:
            raise InputError(
                f"{path}, line {entry.line}: {entry.key[:120]!r} is no GEMM of TunableOp's"
            )
        yield entry.line, replace(shape, dtype="fp32") if shape.dtype == "tf32" else shape


def as_text(validators: Mapping[str, str], entries: Sequence[Entry]) -> str:
    """Returns a file of results. Of two entries with one key the first is kept, as torch does."""
    lines = {name: f"Validator,{name},{value}" for name, value in validators.items()}
    for entry in entries:
        lines.setdefault(entry.key, f"{entry.key},{entry.solution},{entry.time_ms or 0}")
    return "".join(f"{line}\n" for line in lines.values())


def file_of_gpu(path: Path, ordinal: int) -> Path:
    """Returns the file that torch reads for a GPU when PYTORCH_TUNABLEOP_FILENAME is `path`."""
    text = str(path)
    if "%d" in text:
        return Path(text.replace("%d", str(ordinal), 1))
    head, dot, tail = text.rpartition(".")
    return Path(f"{head}{ordinal}.{tail}" if dot else f"{text}{ordinal}")
