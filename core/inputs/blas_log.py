"""This module reads the GEMMs in hipBLASLt's and rocBLAS's logs and benchmark tables.

BLAS stores matrices by columns and computes `w.T @ x`, so its m is our N and its n is our M.
"""

import csv
import re
from collections.abc import Iterator
from pathlib import Path

from rocmtune.core.errors import InputError
from rocmtune.core.inputs.quantisation import MX_SCALES
from rocmtune.core.inputs.shape_list import BOOLEANS, BadRowError, dimension
from rocmtune.core.io.csv_table import COMMENT, commonest_delimiter, split_line
from rocmtune.core.io.display import counted
from rocmtune.core.kernels.gemm.shape import TENSOR_SCALES, BlasLayout, GemmShape, dtype_named

Fields = dict[str, str]
"""These are one call's arguments, by their names in lower case."""

_COMMAND = re.compile(r"\b(hipblaslt|rocblas)-bench(?=\s+-)")
_FLAG = re.compile(r"(?<!\S)--?([A-Za-z]\w*)(?:(?:=|\s+)(?!--?[A-Za-z])(\S+))?")
_PROFILE = re.compile(r'-\s*\{\s*(?:function: "?matmul|rocblas_function:)')
_PAIR = re.compile(r"""\b(\w+):\s*['"]?([^,'"}\s]*)""")
_HEADER = re.compile(r"\btrans[_ ]?a\b", re.IGNORECASE)
_NAMES = {
    **{"transposea": "transa", "transposeb": "transb", "trans_a": "transa", "trans_b": "transb"},
    **{"sizem": "m", "sizen": "n", "sizek": "k", "r": "precision", "input_type": "a_type"},
    **{"f": "function", "rocblas_function": "function", "output_type": "d_type"},
}
_TYPES = {"h": "fp16", "s": "fp32", "f8": "fp8", "f8_fnuz": "fp8", "f4": "fp4"}
# By hipBLASLt's `scaleA`: none, one for the tensor, one for each row, or MX blocks.
_FP8_SCALES = {"0": TENSOR_SCALES, "1": TENSOR_SCALES, "2": "", "3": MX_SCALES}


def is_blas_log(text: str) -> bool:
    """Returns whether the text is a log. A command that a comment quotes does not make it one."""
    lines = (line for line in text.splitlines() if not COMMENT.match(line.lstrip()))
    return any(_COMMAND.search(e) or _PROFILE.search(e) or _header_of(e) for e in lines)


def read_shapes(path: Path, text: str, notes: list[str]) -> Iterator[tuple[int, GemmShape]]:
    """Yields each GEMM with its line's number, and passes over the log's other lines."""
    found, left_out = 0, list[str]()
    for number, fields in _calls(path, text):
        try:
            if reason := _why_left_out(fields):
                left_out.append(f"line {number}: {reason}")
                continue
            shape = _shape_of(fields)
        except BadRowError as error:
            raise InputError(f"{path}, line {number}: {error}") from None
        found += 1
        yield number, shape
    if not found:
        raise InputError(f"{path}, {left_out[0]}" if left_out else f"{path} holds no GEMM")
    if left_out:
        notes.append(f"{path}: left out {counted(len(left_out), 'call')}, such as {left_out[0]}")


def _calls(path: Path, text: str) -> Iterator[tuple[int, Fields]]:
    header: list[str] = []
    lines = enumerate(text.splitlines(), start=1)
    for number, line in lines:
        while line.rstrip().endswith("\\"):
            line = line.rstrip()[:-1] + next(lines, (0, ""))[1]
        if COMMENT.match(line.lstrip()):
            continue
        if command := _COMMAND.search(line):
            pairs = [(n, v or "1") for n, v in _FLAG.findall(line[command.end() :])]
            # Each benchmark has its own default type.
            yield number, _named([("precision", "h" if command[1] == "hipblaslt" else "s"), *pairs])
        elif _PROFILE.search(line):
            yield number, _named(_PAIR.findall(line))
        elif columns := _header_of(line):
            header = columns
        elif header and len(cells := _cells(line)) > 2 and _is_a_row(cells, header):
            if len(cells) < len(header):
                cause = f"{len(cells)} values under a header of {len(header)} columns"
                raise InputError(f"{path}, line {number}: {cause}")
            yield number, _named(list(zip(header, cells, strict=False)))


def _header_of(line: str) -> list[str] | None:
    if not _HEADER.search(line):
        return None
    # hipBLASLt numbers each result in front of its header.
    cells = [re.sub(r"^\[\d+\]:", "", cell.lower()) for cell in _cells(line)]
    columns = [cell.replace(" ", "_") for cell in cells]
    return columns if {"m", "n", "k"} <= set(columns) else None


def _cells(line: str) -> list[str]:
    try:
        return [cell.strip() for cell in split_line(line, commonest_delimiter(line))]
    except csv.Error:
        return []


def _is_a_row(cells: list[str], header: list[str]) -> bool:
    """Tells a row from the prose around it, which has neither transposes nor sizes."""
    fields = _named(list(zip(header, cells, strict=False)))
    if cells[0].lower() in ("total", "sum"):
        return False  # Added in a spreadsheet.
    return len(fields.get("transa", "")) == 1 or fields.get("m", "").isdigit()


def _named(pairs: list[tuple[str, str]]) -> Fields:
    return {_NAMES.get(name.lower(), name.lower()): value for name, value in pairs if value}


def _why_left_out(fields: Fields) -> str | None:
    function = fields.get("function", "matmul")
    if "gemm" not in function and function != "matmul":
        return f"{function[:40]} is not a GEMM"
    if BOOLEANS.get(fields.get("grouped_gemm", "").lower(), True):
        return "a grouped GEMM cannot be tuned"
    if "0" in (fields.get(name) for name in ("m", "n", "k", "batch_count")):
        return "the GEMM is empty"
    weights, inputs = _type(fields, "a_type"), _type(fields, "b_type")
    if weights != inputs or dtype_named(weights) is None:
        return f"a GEMM of {inputs[:20]} and {weights[:20]} cannot be tuned"
    return None


def _type(fields: Fields, name: str) -> str:
    """Returns our name for an operand's type, or else BLAS's."""
    # rocBLAS's profile has the type only in the function's name, as in rocblas_sgemm.
    by_function = re.match(r"rocblas_([hsdcz])gemm", fields.get("function", ""))
    usual = fields.get("a_type") or fields.get("precision") or fields.get("dtype")
    text = fields.get(name) or usual or (by_function[1] if by_function else "bf16")
    text = text.lower().removesuffix("_r")
    return _TYPES.get(text) or dtype_named(text) or text


def _shape_of(fields: Fields) -> GemmShape:
    n, m, k = (dimension(name, fields.get(name, "")) for name in "mnk")
    batch = dimension("batch_count", fields.get("batch_count", "1"))
    # For real numbers, the conjugate transpose C is the transpose.
    transposes = "".join(fields.get(name, "n") for name in ("transa", "transb")).lower()
    if not re.fullmatch("[ntc]{2}", transposes):
        raise BadRowError(f"transA and transB are {transposes[:20].upper()!r}; each is N or T")
    transposes = transposes.replace("c", "t")
    dense = k if transposes[0] == "t" else n, m if transposes[1] == "t" else k, n
    leading = tuple(
        dimension(name, fields[name]) if fields.get(name, "0") != "0" else usual
        for name, usual in zip(("lda", "ldb", "ldc"), dense, strict=True)
    )
    layout, dtype = BlasLayout(transposes, leading), _type(fields, "a_type")
    traits = [] if layout == BlasLayout("tn", (k, k, n)) else [layout.name]
    if dtype == "fp8":
        mode = fields.get("scalea", "0")
        traits.append(_FP8_SCALES.get(mode, f"scales of mode {mode[:8]}"))
    usual_result = dtype if dtype in ("bf16", "fp16", "fp32") else "bf16"
    if "d_type" in fields and (result := _type(fields, "d_type")) != usual_result:
        traits.append(f"{result[:20]} output")
    bias = fields.get("bias_vector") or fields.get("bias", "")
    if bias.lower() not in BOOLEANS:
        raise BadRowError(f"bias_vector is {bias[:40]!r}, which is neither true nor false")
    variant = " and ".join(filter(None, traits))
    return GemmShape(m, n, k, dtype, BOOLEANS[bias.lower()], batch, variant)
