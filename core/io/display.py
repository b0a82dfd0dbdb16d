"""Formats values for people to read, and parses the values that they type."""

import re
from collections.abc import Sequence

from rocmtune.core.errors import InputError

UNKNOWN = "N/A"

_LARGEST_COUNT = 2**31 - 1
_CONTROLS = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\ud800-\udfff]")
_ESCAPE_SEQUENCES = re.compile(r"\x1b\[[0-9;?]*[A-Za-z]")
_DURATION_PART = re.compile(r"(\d+(?:\.\d+)?)\s*(h|min|m|s|$)\s*")
_SECONDS = {"h": 3600, "min": 60, "m": 60, "s": 1, "": 1}


def printable(text: str) -> str:
    """Replaces the control characters that a terminal would obey. Line breaks and tabs stay."""
    return _CONTROLS.sub("\ufffd", text.replace("\r\n", "\n"))


def without_escapes(text: str) -> str:
    """Removes the sequences with which a program colours its output or moves the cursor."""
    return _ESCAPE_SEQUENCES.sub("", text)


def time_text(time_us: float | None) -> str:
    if time_us is None:
        return UNKNOWN
    if abs(time_us) < 10_000:
        return f"{time_us:.{2 if time_us < 100 else 1 if time_us < 1000 else 0}f} us"
    return f"{time_us / 1000:.1f} ms" if time_us < 1e7 else f"{time_us / 1e6:.1f} s"


def number_text(value: float | None) -> str:
    if value is None:
        return UNKNOWN
    return f"{value:.{0 if abs(value) >= 1000 else 1 if abs(value) >= 10 else 2}f}"


def counted(count: int, noun: str) -> str:
    """Returns a count with its noun, which takes an s unless there is one."""
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def as_table(rows: Sequence[Sequence[str]]) -> list[str]:
    """Returns the lines of a plain-text table with aligned columns."""
    cells = [[" ".join(printable(cell).split()) for cell in row] for row in rows]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    return ["  ".join(map(str.ljust, row, widths)).rstrip() for row in cells]


def percent_text(fraction: float | None, decimals: int = 0) -> str:
    return UNKNOWN if fraction is None else f"{fraction:.{decimals}%}"


def rate_text(per_second: float | None, unit: str) -> str:
    if per_second is None:
        return UNKNOWN
    scale, prefix = (1e12, "T") if per_second >= 1e12 else (1e9, "G")
    value = per_second / scale
    return f"{value:.{2 if value < 10 else 1 if value < 100 else 0}f} {prefix}{unit}"


def kernel_text(name: str) -> str:
    """Returns a kernel's name without the prefixes that most kernels' names share."""
    return re.sub(r"^void |at::native::|\(anonymous namespace\)::", "", name)


def first_line(text: str | None) -> str:
    return (text or "").partition("\n")[0]


def shortened(text: str, width: int) -> str:
    return text if len(text) <= width else f"{text[: width - 3]}..."


def duration_text(duration_s: float) -> str:
    minutes, seconds = divmod(int(duration_s), 60)
    hours, minutes = divmod(minutes, 60)
    if hours:
        return f"{hours}h{minutes:02}m"
    return f"{minutes}m{seconds:02}s" if minutes else f"{seconds}s"


def parse_duration_s(text: str) -> float:
    """Parses a duration such as `90s`, `10m` or `1h30m`. A bare number is in seconds."""
    lower = text.strip().lower()
    total_s = sum(float(n) * _SECONDS[unit] for n, unit in _DURATION_PART.findall(lower))
    if _DURATION_PART.sub("", lower) or total_s <= 0:
        raise InputError(f"{text!r} is not a duration, such as 90s, 10m or 1h30m")
    return total_s


def parse_counts(text: str) -> tuple[int, ...]:
    """Parses positive whole numbers that are separated by commas or spaces."""
    words = text.replace(",", " ").split()
    if not words or not all(
        re.fullmatch(r"[0-9]{1,10}", word) and 0 < int(word) <= _LARGEST_COUNT for word in words
    ):
        raise InputError(f"{text!r} is not a list of positive whole numbers, such as 1,16,256")
    return tuple(map(int, words))
