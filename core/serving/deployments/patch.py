"""Writes a trial's changes into the script or manifest that its server came from, as a diff.

A flag or variable is changed where it is written, and the rest of the source stays as it is.
"""

import json
import re
import shlex
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from rocmtune.core.serving.argv import Dialect
from rocmtune.core.serving.command import Invocation
from rocmtune.core.serving.deployments.text import escaped
from rocmtune.core.session.origin import WITHHELD, Origin, Slot


@dataclass(frozen=True)
class Patch:
    """A patch holds a unified diff, and what its reader must do or know besides."""

    diff: str
    remarks: list[str]


class _Edit(NamedTuple):
    start: int
    end: int
    text: str


def patch_of(origin: Origin, dialect: Dialect, baseline: Invocation, trial: Invocation) -> Patch:
    """Returns the patch that makes the source differ as the trial differs from the baseline."""
    editor = _Editor(origin, dialect)
    editor.change_flags(baseline.argv, trial.argv)
    editor.change_variables(baseline.env, trial.env)
    diff = _diff(origin, editor.edits)
    remarks = [f"BY HAND, as the source has no place for it: {each}." for each in editor.by_hand]
    if WITHHELD in diff:
        remarks.append(
            f"BY HAND: {WITHHELD} stands for a secret that is not stored, so `patch` refuses the "
            "lines that have it."
        )
    imported, measured = _settings(dialect, origin.words), _settings(dialect, baseline.argv)
    edited = [
        flag
        for flag in imported | measured
        if imported.get(flag) != measured.get(flag) and "${" not in str(imported.get(flag))
    ]
    if edited:
        remarks.append(
            f"The baseline was measured with another {', '.join(edited)} than the source had when "
            "it was imported. This patch holds only what tuning has changed."
        )
    return Patch(diff, remarks)


def _settings(dialect: Dialect, words: Sequence[str]) -> dict[str, list[list[str]]]:
    """Returns the values of each use of each flag."""
    found: dict[str, list[list[str]]] = {}
    for use in dialect.uses(words):
        _, equals, value = words[use.start].partition("=")
        values = [value] if equals else list(words[use.start + 1 : use.end])
        found.setdefault(use.flag, []).append(values)
    return found


class _Editor:
    def __init__(self, origin: Origin, dialect: Dialect) -> None:
        self._origin, self._dialect = origin, dialect
        self.edits: list[_Edit] = []
        self.by_hand: list[str] = []
        self._replacements: dict[int, list[str]] = {}
        """This maps the index of a word to the words that take its place."""

    def change_flags(self, baseline: Sequence[str], trial: Sequence[str]) -> None:
        before, after = _settings(self._dialect, baseline), _settings(self._dialect, trial)
        added: list[list[str]] = []
        for flag in before | after:
            if before.get(flag) == after.get(flag):
                continue
            uses = [
                list(trial[use.start : use.end])
                for use in self._dialect.uses(trial)
                if use.flag == flag
            ]
            if len(uses) == 1 and self._set_in_place(flag, after[flag][0]):
                continue
            # Of two uses of a flag the later one holds, so a new value needs no removal.
            if not self._remove(flag) and not uses:
                self.by_hand.append(f"take {flag} away")
            added += uses
        self._rewrite_sites()
        self._append(added)

    def _places_of(self, flag: str) -> list[range]:
        """Returns the words of each use of a flag, or nothing unless all can be rewritten."""
        origin = self._origin
        found = [range(u.start, u.end) for u in self._dialect.uses(origin.words) if u.flag == flag]
        for index in (index for each in found for index in each):
            site = origin.sites[index]
            mates = [w for w, s in zip(origin.words, origin.sites, strict=True) if s == site]
            if site is None or (len(mates) > 1 and any("${" in word for word in mates)):
                return []
        return found

    def _set_in_place(self, flag: str, values: list[str]) -> bool:
        places, origin = self._places_of(flag), self._origin
        if len(places) != 1 or len(values) != 1 or len(places[0]) > 2:
            return False
        index, [value] = places[0][-1], values
        if len(places[0]) == 1:
            written, equals, _ = origin.words[index].partition("=")
            if not equals:
                return False
            value = f"{written}={value}"
        site = origin.sites[index]
        if site is None or (site.quoting[0] == "split" and value.split() != [value]):
            return False
        self._replacements[index] = [value]
        return True

    def _remove(self, flag: str) -> bool:
        places = self._places_of(flag)
        self._replacements |= {index: [] for each in places for index in each}
        return bool(places)

    def _rewrite_sites(self) -> None:
        origin = self._origin
        sites = (origin.sites[index] for index in self._replacements)
        for site in dict.fromkeys(site for site in sites if site):
            words = [
                escaped(word, site.quoting)
                for index, each in enumerate(origin.sites)
                if each == site
                for word in self._replacements.get(index, [origin.words[index]])
            ]
            edit = _Edit(site.start, site.end, site.gap.join(words))
            self.edits.append(edit if words else _Edit(*site.cut, ""))

    def _drop_leading_commas(self) -> bool:
        """Takes the comma off the item that now starts a list in brackets.

        Returns whether the last such list is left empty.
        """
        is_emptied = False
        for index, site in enumerate(self._origin.sites):
            if site is None or site.gap != ", ":
                continue
            is_first = is_emptied or site.cut[0] == site.start
            is_emptied = is_first and self._replacements.get(index) == []
            if is_first and not is_emptied and site.cut[0] < site.start:
                self.edits.append(_Edit(site.cut[0], site.start, ""))
        return is_emptied

    def _append(self, uses: Sequence[Sequence[str]]) -> None:
        tail, is_emptied = self._origin.tail, self._drop_leading_commas()
        if tail is None:
            self.by_hand += [f"add {shlex.join(words)}" for words in uses]
        elif uses:
            written = (tail.gap.join(escaped(w, tail.quoting) for w in words) for words in uses)
            text = "".join(self._origin.flag_gap + each for each in written)
            self.edits.append(_Edit(tail.end, tail.end, text.lstrip(", ") if is_emptied else text))

    def change_variables(self, baseline: Mapping[str, str], trial: Mapping[str, str]) -> None:
        origin, added = self._origin, []
        for name in {**baseline, **trial}:
            slot, value = origin.variables.get(name), trial.get(name)
            if value == baseline.get(name):
                continue
            if value is None and slot and slot.removal:
                self.edits.append(_Edit(*slot.removal))
            elif value is None:
                self.by_hand.append(f"unset {name}")
            elif slot:
                self.edits.append(_Edit(slot.start, slot.end, _spelt(slot, name, value)))
            elif origin.new_variables:
                added.append(_spelt(origin.new_variables, name, value))
            else:
                self.by_hand.append(f"set {name}={shlex.quote(value)}")
        if added and (slot := origin.new_variables):
            text = "".join([slot.opening, *added, slot.closing])
            self.edits.append(_Edit(slot.start, slot.start, text))


def _spelt(slot: Slot, name: str, value: str) -> str:
    parts = {
        "{name}": name,
        "{value}": escaped(value, slot.quoting),
        "{pair}": escaped(f"{name}={value}", slot.quoting),
    }
    return re.sub("|".join(map(re.escape, parts)), lambda part: parts[part[0]], slot.form)


def _applied(text: str, edits: Sequence[_Edit], start: int, end: int) -> str:
    """Returns a range of the text after its edits, of which removals may overlap."""
    pieces, done = [], start
    for edit in edits:
        pieces += [text[done : edit.start], edit.text]
        done = max(done, edit.end)
    return "".join([*pieces, text[done:end]])


def _groups(text: str, edits: Sequence[_Edit]) -> Iterator[tuple[int, int, list[_Edit]]]:
    """Yields the ranges of whole lines that the edits touch, each with its edits."""
    group: list[_Edit] = []
    start = end = 0
    for edit in sorted(edits):
        if group and edit.start >= end + (not text.endswith("\n", 0, end)):
            yield start, end, group
            group = []
        if not group:
            start = text.rfind("\n", 0, edit.start) + 1
        end = max(end, text.find("\n", edit.end) + 1 or len(text))
        group.append(edit)
    if group:
        yield start, end, group


def _diff(origin: Origin, edits: Sequence[_Edit]) -> str:
    """Returns a diff without context, as the lines around a change are not stored."""
    text, hunks, shift = origin.text, [], 0
    for start, end, group in _groups(text, edits):
        old, new = (
            re.findall(".*\n|.+", t) for t in (text[start:end], _applied(text, group, start, end))
        )
        first = text.count("\n", 0, start) + 1
        # One old line stays, so that `patch` finds the place even if lines have moved since. It
        # goes too if it has a secret, since `patch` could never find that.
        while old and new and (len(old) > 1 or WITHHELD in old[0]):
            if old[0] == new[0]:
                old, new, first = old[1:], new[1:], first + 1
            elif old[-1] == new[-1]:
                old, new = old[:-1], new[:-1]
            else:
                break
        hunks.append(f"@@ -{_span(first, old)} +{_span(first + shift, new)} @@\n")
        hunks += [_line("-", each, origin) for each in old] + [
            _line("+", each, origin) for each in new
        ]
        shift += len(new) - len(old)
    name = origin.name or "command"
    name = name if re.fullmatch(r"[\w.+-]+", name) else json.dumps(name, ensure_ascii=False)
    return f"--- {name}\n+++ {name}\n{''.join(hunks)}" if hunks else ""


def _span(first: int, lines: Sequence[str]) -> str:
    return f"{first - (not lines)},{len(lines)}"


def _line(sign: str, line: str, origin: Origin) -> str:
    if line.endswith("\n"):
        return sign + line.replace("\n", origin.newline)
    return f"{sign}{line}\n\\ No newline at end of file\n"
