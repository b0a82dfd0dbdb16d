"""Markdown in which users' text stays text."""

import re
from collections.abc import Iterable, Sequence

from rocmtune.core.io.display import printable

_SPECIAL = re.compile(r"[\\`*\[\]<>&~|#$]|(?<![A-Za-z0-9])_|_(?![A-Za-z0-9])|^[-+=]")


def plain(text: str) -> str:
    """On one line."""
    return _SPECIAL.sub(lambda match: f"\\{match[0]}", " ".join(printable(text).split()))


def bullets(items: Iterable[str | None]) -> str:
    return "\n".join(f"- {plain(item)}" for item in items if item)


def table(rows: Sequence[Sequence[str]]) -> str:
    """The first row is the header."""
    header, *body = (f"| {' | '.join(map(plain, row))} |" for row in rows)
    return "\n".join([header, "|---" * len(rows[0]) + "|", *body])


def code(text: str) -> str:
    fence = "`" * max([3, *(len(run) + 1 for run in re.findall("`+", text))])
    return f"{fence}\n{printable(text).rstrip()}\n{fence}"
