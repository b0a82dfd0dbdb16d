"""Writes Markdown in which users' text is never taken for markup."""

import re
from collections.abc import Iterable, Sequence

from rocmtune.core.io.display import printable

_SPECIAL = re.compile(r"[\\`*\[\]<>&~|#$]|(?<![A-Za-z0-9])_|_(?![A-Za-z0-9])|^[-+=]")


def plain(text: str) -> str:
    """Returns the text on one line, with Markdown's special characters escaped."""
    return _SPECIAL.sub(lambda match: f"\\{match[0]}", " ".join(printable(text).split()))


def bullets(items: Iterable[str | None]) -> str:
    return "\n".join(f"- {plain(item)}" for item in items if item)


def table(rows: Sequence[Sequence[str]]) -> str:
    """Returns a table whose header is the first row."""
    header, *body = (f"| {' | '.join(map(plain, row))} |" for row in rows)
    return "\n".join([header, "|---" * len(rows[0]) + "|", *body])


def code(text: str) -> str:
    """Returns a code block whose fence is longer than any run of backticks in the text."""
    fence = "`" * max([3, *(len(run) + 1 for run in re.findall("`+", text))])
    return f"{fence}\n{printable(text).rstrip()}\n{fence}"
