"""Scores a server with the operator's own command, and reads the score that it prints."""

import asyncio
import contextlib
import json
import os
import re
import statistics
import tempfile
from collections.abc import Sequence
from dataclasses import replace
from typing import IO, Any
from urllib.parse import urlsplit

from rocmtune.core.io.display import duration_text, shortened
from rocmtune.core.serving.accuracy.jobs import ScoreJob
from rocmtune.core.session.accuracy import Score

RUNS_OF_A_BARE_SCORE = 3
_OUTPUT_READ_BYTES, _ERRORS_READ_BYTES = 32 << 20, 4000
_CHUNK_BYTES = 1 << 16
_SCORE_NAMES = ("score", "accuracy", "acc", "exact_match")
_COUNT_NAMES = ("count", "n", "total", "questions", "num_questions", "samples")
_NUMBER = r"[-+]?(?:\d+\.?\d*|\.\d+)(?:e[-+]?\d+)?|nan"
_FIGURE = (
    rf"(?P<value>{_NUMBER})\s*(?:/\s*(?P<count>\d+)"
    rf"|(?P<percent>%)?(?:\s*(?:±|\+/?-)\s*(?P<stderr>{_NUMBER})\s*(?P<its_percent>%)?)?)"
)
_BARE = re.compile(_FIGURE, re.IGNORECASE)
_LABELLED = re.compile(
    rf"(?:.*[\s\]])?(?:{'|'.join(_SCORE_NAMES)})\s*[:=]\s*{_FIGURE}(?:[,;]?\s.*)?", re.IGNORECASE
)
_LONGEST_PLAIN_LINE = 500


class UnreadableScoreError(Exception):
    """The command has failed, or has printed no usable score. The message says which."""


def score(job: ScoreJob) -> Score | str:
    """Returns the server's score, or a text that says why it has none."""
    before = {path: _stamp(path) for path in job.gate.files}
    try:
        found = score_in(asyncio.run(_output_of(job)))
        if found.runs:
            # Nothing says how far this score can be trusted, so its own variation must.
            more = (asyncio.run(_output_of(job)) for _ in range(RUNS_OF_A_BARE_SCORE - 1))
            runs = [found.value, *(score_in(output).value for output in more)]
            found = Score(value=statistics.fmean(runs), runs=runs)
    except UnreadableScoreError as error:
        return f"the command {error}"
    read = {path: each for path, each in job.gate.files.items() if _stamp(path) == before[path]}
    return replace(found, files=read)


def _stamp(path: str) -> int | None:
    with contextlib.suppress(OSError):
        return os.stat(path).st_mtime_ns  # noqa: PTH116
    return None


def score_in(output: str) -> Score:
    """Returns the last score in a command's output. Raises UnreadableScoreError if it has none."""
    lines = [line.strip() for line in re.split(r"[\r\n]", output) if line.strip()]
    if lines and (bare := _BARE.fullmatch(lines[-1])):
        return _of_text(bare)
    for at in reversed(range(len(lines))):
        if lines[at].startswith("{"):
            # An indented object goes on to the end of the output.
            is_opening = lines[at] == "{" and lines[-1] == "}"
            with contextlib.suppress(ValueError, RecursionError):
                whole = json.loads("".join(lines[at:]) if is_opening else lines[at])
                if found := _of_json(whole):
                    return found
        elif len(lines[at]) <= _LONGEST_PLAIN_LINE and (named := _LABELLED.fullmatch(lines[at])):
            return _of_text(named)
    ending = f"its last line is {shortened(lines[-1], 80)!r}" if lines else "its output is empty"
    raise UnreadableScoreError(
        f'printed no score, such as 412/500, "accuracy: 0.82" or {{"scores": [1, 0, 1]}}; {ending}'
    )


def _of_text(match: re.Match[str]) -> Score:
    value, stderr = float(match["value"]), float(match["stderr"] or 0)
    if match["count"]:
        count = int(match["count"])
        return _checked(value / count if count else None, count, None)
    scale = 100 if match["percent"] or match["its_percent"] else 1
    return _checked(value / scale, None, stderr / scale)


def _of_json(fields: dict[str, Any]) -> Score | None:
    def first_of(names: Sequence[str]) -> Any:
        return next((fields[name] for name in names if name in fields), None)

    if isinstance(each := fields.get("scores"), list | dict):
        named = each.items() if isinstance(each, dict) else enumerate(each)
        if not (outcomes := {str(name): _share(value) for name, value in named}):
            raise UnreadableScoreError("scored no question")
        return Score(value=statistics.fmean(outcomes.values()), outcomes=outcomes)
    if fields.keys().isdisjoint(_SCORE_NAMES):
        return None
    return _checked(first_of(_SCORE_NAMES), first_of(_COUNT_NAMES), fields.get("stderr"))


def _checked(value: object, count: object, stderr: object) -> Score:
    share = _share(value)
    if count is not None:
        if type(count) is not int or count < 1:
            raise UnreadableScoreError(f"printed {count!r} as its number of questions")
        return Score(value=share, count=count)
    # The usual formula gives no error at all where every answer is right, however few there are.
    if stderr:
        return Score(value=share, stderr=_share(stderr))
    return Score(value=share, runs=[share])


def _share(value: object) -> float:
    # Taking 83 for a percentage would take a collapse to 0.9 percent for 90.
    if not isinstance(value, int | float) or not 0 <= value <= 1:
        raise UnreadableScoreError(
            f"printed {shortened(repr(value), 40)}, which is not a score from 0 to 1; a percentage "
            "needs its % sign"
        )
    return float(value)


class _Relay:
    """A relay passes connections on to the server, and counts them.

    A command that asks another server, or answers from a cache, would give every change the
    baseline's score. This is how that is noticed.
    """

    def __init__(self, host: str, port: int) -> None:
        self._host, self._port = host, port
        self.connections = 0

    async def carry(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        self.connections += 1
        with contextlib.closing(writer), contextlib.suppress(OSError, asyncio.CancelledError):
            far_reader, far_writer = await asyncio.open_connection(self._host, self._port)
            with contextlib.closing(far_writer):
                await asyncio.gather(self._copy(reader, far_writer), self._copy(far_reader, writer))

    @staticmethod
    async def _copy(reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        while data := await reader.read(_CHUNK_BYTES):
            writer.write(data)
            await writer.drain()
        writer.write_eof()


async def _output_of(job: ScoreJob) -> str:
    address = urlsplit(job.url)
    assert address.hostname and address.port
    relay = _Relay(address.hostname, address.port)
    listener = await asyncio.start_server(relay.carry, address.hostname, 0, backlog=1024)
    port = listener.sockets[0].getsockname()[1]
    filling = {"host": address.hostname, "port": str(port), "model": job.model}
    filling["url"] = f"http://{address.hostname}:{port}"
    words = [
        re.sub(r"\{(url|host|port|model)\}", lambda match: filling[match[1]], word)
        for word in job.command
    ]
    with (
        contextlib.closing(listener),
        tempfile.TemporaryFile() as output,
        tempfile.TemporaryFile() as errors,
    ):
        if failure := await _run(job, words, address.hostname, output, errors):
            last_words = _end_of(errors, _ERRORS_READ_BYTES) or _end_of(output, _ERRORS_READ_BYTES)
            lines = last_words.splitlines()
            cause = f": {shortened(lines[-1].strip(), 300)}\n{last_words}" if lines else ""
            raise UnreadableScoreError(failure + cause)
        if not relay.connections:
            raise UnreadableScoreError(
                "sent the server no request; it must ask {url}, and keep no answers in a cache"
            )
        return _end_of(output, _OUTPUT_READ_BYTES)


async def _run(
    job: ScoreJob, words: Sequence[str], host: str, output: IO[bytes], errors: IO[bytes]
) -> str | None:
    """Returns how the command failed, if it did. It ends with this process's group."""
    environment = dict(os.environ)
    exempt = os.environ.get("no_proxy") or os.environ.get("NO_PROXY")
    # A cluster's proxy could not reach the server, and must not see the questions.
    environment |= dict.fromkeys(("no_proxy", "NO_PROXY"), ",".join(filter(None, [exempt, host])))
    try:
        process = await asyncio.create_subprocess_exec(
            *words,
            cwd=job.gate.folder,
            env=environment,
            stdin=asyncio.subprocess.DEVNULL,
            stdout=output,
            stderr=errors,
        )
    except OSError as error:
        return f"cannot be run: {words[0]}: {error.strerror}"
    try:
        status = await asyncio.wait_for(process.wait(), job.gate.timeout_s)
    except asyncio.TimeoutError:
        process.kill()
        await process.wait()
        return f"ran past its timeout of {duration_text(job.gate.timeout_s)}"
    return f"exited with status {status}" if status else None


def _end_of(file: IO[bytes], most_bytes: int) -> str:
    file.seek(max(0, file.seek(0, os.SEEK_END) - most_bytes))
    return file.read().decode(errors="replace").strip()
