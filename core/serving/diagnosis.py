"""Finds the cause of a server's failure in its log, where the last line is rarely it."""

import re
from dataclasses import dataclass
from typing import Literal

from rocmtune.core.io.display import shortened

Cause = Literal[
    "no room",
    "out of memory",
    "occupied",
    "layout",
    "flag",
    "model",
    "fault",
    "other",
    "killed",
    "timeout",
    "slow",
    "replies",
    "capacity",
]
"""A cause is the kind of a failure. Those from `killed` on are seen from outside the log."""

_LONGEST_LINE = 400


@dataclass(frozen=True)
class Diagnosis:
    """A diagnosis holds the kind of a failure, and the line of the log that shows it."""

    cause: Cause
    text: str
    is_recognised: bool = True


# In order: a failed graph capture, for one, also prints what a driver fault does.
_SIGNATURES: list[tuple[Cause, str, str]] = [
    (
        "occupied",
        "another process holds GPU memory",
        "less than desired (GPU|CPU) memory utilization|memory capacity is unbalanced|"
        "is less than the engine's budget",
    ),
    (
        "no room",
        "too little memory is left for the KV cache",
        "Not enough memory for KV cache|exceeds available KV budget|No available memory for the "
        "cache blocks|larger than the available KV cache memory|increase --mem-fraction-static|"
        "leave no GPU memory for the KV cache|exceeds available Mamba cache",
    ),
    (
        "out of memory",
        "it ran out of memory",
        "out of memory|OutOfMemoryError|hipErrorOutOfMemory|failed to allocate|std::bad_alloc|"
        "can't allocate memory",
    ),
    ("layout", "the model cannot be split that way", "must be divisible by tensor parallel size"),
    (
        "flag",
        "it refused its arguments",
        "unrecognized arguments|error: argument |invalid choice|error: invalid argument|"
        "error while handling argument",
    ),
    ("other", "its program could not be started", "rocmtune: cannot run"),
    (
        "model",
        "it could not load the model",
        "failed to load model|Repository Not Found|is not a local folder|gated repo|"
        "Invalid repository ID or local directory",
    ),
    (
        "fault",
        "a worker crashed",
        "Memory access fault by GPU|illegal memory access|proc died unexpectedly|"
        "Capture cuda graph failed|Segmentation fault",
    ),
    ("no room", "a request does not fit the KV cache", "will never be scheduled"),
]
_EXCEPTION = re.compile(r"\b\w*(Error|Exception): ")
# SGLang writes "failed to load model config" and "gated repo" where it goes on without them.
_HARMLESS = re.compile(r"(?i)failed to load model (config|info)|gated repo \S+; skipping")
_WRAPPERS = re.compile(r"Engine core initialization failed|See root cause above|\bWARNING\b")
_PREFIX = re.compile(
    r"^(\x1b\[[0-9;]*m|\([\w ]+ pid=\d+\) ?|(ERROR|INFO|WARNING) [\d-]+ [\d:]+ |\[[^\]]*\] ?|\s)*"
)


def diagnose(log: str) -> Diagnosis | None:
    """Returns the likeliest cause of a failure in a log, or None if the log is empty."""
    lines = [line for line in log.splitlines() if line.strip() and not _HARMLESS.search(line)]
    # A traceback quotes the source of a message just before the message itself.
    errors_first = sorted(lines, key=lambda line: not _EXCEPTION.search(line))
    for cause, meaning, pattern in _SIGNATURES:
        matches = re.compile(pattern, re.IGNORECASE).search
        if line := next(filter(matches, errors_first), None):
            return Diagnosis(cause, f"{meaning}: {_plain(line)}")
    errors = [line for line in lines if _EXCEPTION.search(line) and not _WRAPPERS.search(line)]
    if evidence := errors[:1] or lines[-1:]:
        return Diagnosis("other", _plain(evidence[0]), is_recognised=False)
    return None


def _plain(line: str) -> str:
    return shortened(_PREFIX.sub("", line[: 4 * _LONGEST_LINE]).strip(), _LONGEST_LINE)
