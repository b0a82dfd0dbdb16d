"""Which of a table's rows the operator wants to see, and in what order."""

import contextlib
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

from rocmtune.core.errors import InputError
from rocmtune.core.session import rules
from rocmtune.core.session.settings import Value

_NUMBER = re.compile(r"[~*]?(-?\d+(?:\.\d+)?(?:e[-+]?\d+)?) ?(us|ms|s|x|%|/\d+)?")
_DURATION = re.compile(r"(\d+)([hm])(\d+)[ms]")
_MICROSECONDS = {"ms": 1e3, "s": 1e6, "m": 6e7, "h": 3.6e9}


@dataclass(frozen=True)
class Arrangement:
    filter: str = ""
    column: int | None = None
    is_inverted: bool = False

    def of(
        self,
        ids: Sequence[int],
        texts_of: Callable[[int], Sequence[str]],
        values_of: Callable[[int], Mapping[str, Value]],
    ) -> Sequence[int]:
        for word in self.filter.lower().split():
            ids = list(filter(_test_for(word, texts_of, values_of), ids))
        if self.column is None:
            return ids[::-1] if self.is_inverted else ids
        cells = {each: (*texts_of(each)[self.column : self.column + 1], "")[0] for each in ids}
        # An unknown value is neither the largest nor the smallest.
        unknown = [each for each in ids if cells[each].strip() in ("", "N/A")]
        known = [each for each in ids if cells[each].strip() not in ("", "N/A")]
        known.sort(key=lambda each: _rank_of(cells[each]), reverse=self.is_inverted)
        return known + unknown


def _test_for(
    word: str,
    texts_of: Callable[[int], Sequence[str]],
    values_of: Callable[[int], Mapping[str, Value]],
) -> Callable[[int], bool]:
    is_wanted, word = not word.startswith("!") or word == "!", word.removeprefix("!") or "!"

    def has_the_word(row: int) -> bool:
        return word in " ".join(texts_of(row)).lower()

    with contextlib.suppress(InputError):
        conditions = rules.parse(word)

        def obeys(row: int) -> bool:
            values = values_of(row)
            return rules.matches(conditions, values) if values else has_the_word(row)

        return lambda row: obeys(row) == is_wanted
    return lambda row: has_the_word(row) == is_wanted


def _rank_of(text: str) -> list[tuple[float, str]]:
    """Times by their length, and names by the numbers in them: 9x64 comes before 10x64."""
    text = text.strip(" █░")
    if match := _NUMBER.fullmatch(text):
        return [(float(match[1]) * _MICROSECONDS.get(match[2], 1), "")]
    if match := _DURATION.fullmatch(text):
        return [((int(match[1]) + int(match[3]) / 60) * _MICROSECONDS[match[2]], "")]
    pieces = re.findall(r"([0-9]+(?:\.[0-9]+)?)|([^0-9]+)", text.lower())
    return [(float(number), "") if number else (float("inf"), words) for number, words in pieces]
