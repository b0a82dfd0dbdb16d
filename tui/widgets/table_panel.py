"""This module holds the panel that shows a table, and the filter and order of its rows."""

import contextlib
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from rocmtune.core.errors import InputError, RocmtuneError
from rocmtune.core.io.csv_table import as_csv
from rocmtune.core.io.display import counted, printable
from rocmtune.core.io.files import numbered
from rocmtune.core.session import rules
from rocmtune.core.session.outputs import save
from rocmtune.core.session.settings import Value
from rocmtune.tui import keys
from rocmtune.tui.text import Piece
from rocmtune.tui.widgets.dialogs import PromptDialog
from rocmtune.tui.widgets.panel import Panel, State
from rocmtune.tui.widgets.table import Column, Table

_NUMBER = re.compile(r"[~*]?(-?\d+(?:\.\d+)?(?:e[-+]?\d+)?) ?(us|ms|s|x|%|/\d+)?")
_DURATION = re.compile(r"(\d+)([hm])(\d+)[ms]")
_MICROSECONDS = {"ms": 1e3, "s": 1e6, "m": 6e7, "h": 3.6e9}


@dataclass(frozen=True)
class Arrangement:
    """An arrangement says which rows of a table the operator wants to see, and in what order."""

    filter: str = ""
    column: int | None = None
    is_inverted: bool = False

    def of(
        self,
        ids: Sequence[int],
        texts_of: Callable[[int], Sequence[str]],
        values_of: Callable[[int], Mapping[str, Value]],
    ) -> Sequence[int]:
        """Returns the ids of the rows that pass the filter, in the chosen order."""
        for word in self.filter.lower().split():
            ids = list(filter(_row_filter(word, texts_of, values_of), ids))
        if self.column is None:
            return ids[::-1] if self.is_inverted else ids
        cells = {each: (*texts_of(each)[self.column : self.column + 1], "")[0] for each in ids}
        # An unknown value is neither the largest nor the smallest.
        unknown = [each for each in ids if cells[each].strip() in ("", "N/A")]
        known = [each for each in ids if cells[each].strip() not in ("", "N/A")]
        known.sort(key=lambda each: _sort_key(cells[each]), reverse=self.is_inverted)
        return known + unknown


def _row_filter(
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


def _sort_key(text: str) -> list[tuple[float, str]]:
    """Returns a key that orders times by their length, and names by the numbers in them.

    So 9x64 comes before 10x64.
    """
    text = text.strip()
    if match := _NUMBER.fullmatch(text):
        return [(float(match[1]) * _MICROSECONDS.get(match[2], 1), "")]
    if match := _DURATION.fullmatch(text):
        return [((int(match[1]) + int(match[3]) / 60) * _MICROSECONDS[match[2]], "")]
    pieces = re.findall(r"([0-9]+(?:\.[0-9]+)?)|([^0-9]+)", text.lower())
    return [(float(number), "") if number else (float("inf"), words) for number, words in pieces]


_MOST_ROWS_FILTERED_WHILE_TYPING = 2000


class TablePanel(Table, Panel[State]):
    """A table panel lets the operator filter, sort, mark, save and copy its rows."""

    BINDINGS = keys.TABLE

    def __init__(self) -> None:
        super().__init__()
        self.values_of: Callable[[int], Mapping[str, Value]] = lambda _: {}
        """This gives the values of a row that a rule in the filter can name."""
        self._arrangement = Arrangement()
        self._all_ids: Sequence[int] = ()
        self._arranged: tuple[Sequence[int], Arrangement] | None = None

    @property
    def marked(self) -> list[int]:
        """Returns the marked rows that are shown, so that no key acts on what is hidden."""
        return [each for each in self.ids if each in self.marks] if self.marks else []

    def _title_remarks(self) -> list[str]:
        arrangement, remarks = self._arrangement, []
        if arrangement.filter:
            remarks.append(f"/{arrangement.filter}: {len(self.ids)} of {len(self._all_ids)}")
        if arrangement.column is not None and self.columns[arrangement.column :]:
            remarks.append(f"by {self.columns[arrangement.column].title or 'its last column'}")
        if arrangement.is_inverted:
            remarks.append("inverted")
        if self.marks:
            remarks.append(f"{len(self.marked)} marked")
        return remarks

    def set_rows(
        self,
        columns: Sequence[Column],
        ids: Sequence[int],
        cells_of: Callable[[int], Sequence[Piece]],
    ) -> None:
        """Shows the rows. They are filtered and sorted again only if `ids` is another object."""
        self.cells_of, self._all_ids, shown = cells_of, ids, self.ids
        if (
            not self._arranged
            or self._arranged[0] is not ids
            or self._arranged[1] != self._arrangement
        ):
            self._arranged = ids, self._arrangement
            shown = self._arrangement.of(ids, self._texts_of, self.values_of)
            self.marks = self.marks.intersection(ids) if self.marks else self.marks
        super().set_rows(columns, shown, cells_of)
        self.set_title(self._title)

    def drop_marks_or_filter(self) -> bool:
        """Drops the marks, or else the filter and the order. Returns False if it had none."""
        if not self.marks and self._arrangement == Arrangement():
            return False
        had_marks, self.marks = bool(self.marks), set()
        self._arrange(self._arrangement if had_marks else Arrangement())
        return True

    def action_filter(self) -> None:
        before = self._arrangement

        def apply(text: str | None) -> None:
            self._arrange(before if text is None else replace(before, filter=text.strip()))

        def keep(text: str | None) -> None:
            apply(text)
            if text and self._all_ids and not self.ids:
                ends = (self._all_ids[0], self._all_ids[len(self._all_ids) // 2], self._all_ids[-1])
                names = ", ".join(dict.fromkeys(name for e in ends for name in self.values_of(e)))
                hint = f"; a rule in this table can name {names}" if names else ""
                self.notify(printable(f"no row matches{hint}"), markup=False, timeout=10)

        is_small = len(self._all_ids) <= _MOST_ROWS_FILTERED_WHILE_TYPING
        self.app.push_screen(PromptDialog("/", before.filter, apply if is_small else None), keep)

    def action_sort(self) -> None:
        now = -1 if self._arrangement.column is None else self._arrangement.column
        shown = (i for i in self.shown_widths(self.columns) if not self.columns[i].is_picture)
        column = next((index for index in shown if index > now), None)
        self._arrange(replace(self._arrangement, column=column))

    def action_invert(self) -> None:
        self._arrange(replace(self._arrangement, is_inverted=not self._arrangement.is_inverted))

    def action_toggle_mark(self) -> None:
        if self.selected is not None:
            self.marks ^= {self.selected}
            self.action_move(1)
            self._arrange(self._arrangement)

    def action_mark_all(self) -> None:
        self.marks = set() if self.marks else set(self.ids)
        self._arrange(self._arrangement)

    def action_save(self) -> None:
        columns = [each for each in self.columns if not each.is_picture]
        titles = [each.title.strip() or f"column {n}" for n, each in enumerate(columns, start=1)]
        titles = [f"{t} {n}" if t in titles[:n] else t for n, t in enumerate(titles)]
        rows = [dict(zip(titles, self._data_of(each), strict=False)) for each in self.ids]
        try:
            path = numbered(Path(self.ID).absolute(), "-", ".csv")
            save(path, as_csv(titles, rows))
        except (RocmtuneError, OSError) as error:
            self.notify(printable(str(error)), severity="error", markup=False)
        else:
            self.notify(printable(f"wrote {counted(len(rows), 'row')} to {path}"), markup=False)

    def action_copy(self) -> None:
        if rows := self.marked or [each for each in [self.selected] if each is not None]:
            lines = ("\t".join(self._data_of(each)) for each in rows)
            self.app.copy_to_clipboard(printable("\n".join(lines)))
            self.notify(f"sent {counted(len(rows), 'row')} to the terminal's clipboard")

    def _texts_of(self, row_id: int) -> list[str]:
        return [text for text, _ in self.cells_of(row_id)]

    def _data_of(self, row_id: int) -> list[str]:
        cells = zip(self.columns, self._texts_of(row_id), strict=False)
        return [text.strip() for column, text in cells if not column.is_picture]

    def _arrange(self, arrangement: Arrangement) -> None:
        self._arrangement = arrangement
        self.set_rows(self.columns, self._all_ids, self.cells_of)
        self.when_moved()
