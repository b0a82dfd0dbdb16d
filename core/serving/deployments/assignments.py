"""Sets the variables of a script, and notes where each one's value is written."""

import contextlib
import re
from collections.abc import Iterator, Sequence
from dataclasses import replace

from rocmtune.core.serving.deployments.conditions import Outcome
from rocmtune.core.serving.deployments.expansion import Expander
from rocmtune.core.serving.deployments.shell_syntax import ASSIGNMENT, Token
from rocmtune.core.serving.deployments.state import Scope, Variable
from rocmtune.core.serving.deployments.text import (
    NAMELESS,
    UNKNOWN,
    UNSET,
    Text,
    Word,
    removal_of,
    slot_at,
    unknown,
    unset,
)
from rocmtune.core.session.origin import Slot

_STEP = re.compile(r"\s*(\w+)\s*(?:([-+])\2|([-+*/]?)=(?!=)(.*))\s*", re.DOTALL)


class Assigner:
    """An assigner carries out the statements that change a scope's variables."""

    def __init__(self, expander: Expander) -> None:
        self._expander, self._reading, self._scope = expander, expander.reading, expander.scope
        self._exports_all = False
        self._shadowed: list[dict[str, Variable | None]] = []

    def set(self, name: str, text: Text, slot: Slot | None = None, *, export: bool = False) -> None:
        reading, earlier = self._reading, self._scope.variables.get(name)
        # As in PATH=/opt/bin:$PATH, a variable that extends itself may well start out empty.
        if unset(name) in text.value and text.value != unset(name):
            text = text.sub(re.compile(re.escape(unset(name))), lambda _: "")
        mark = UNKNOWN.fullmatch(text.value)
        # A value without a name of its own, such as a command's output, takes the variable's.
        if mark and mark[1].startswith(NAMELESS) and mark[1] in reading.why_unknown:
            reading.why_unknown[name] = reading.why_unknown[mark[1]]
            text = Text.of(unset(name) if UNSET.match(text.value) else unknown(name))
        reading.mind(name, text.value)
        reading.assigned[name] = None
        was_exported = earlier.is_exported if earlier else self._scope.inherited(name) is not None
        if slot and earlier:  # Taking this line away would only bring the earlier value back.
            slot = slot.model_copy(update={"removal": None})
        is_exported = export or was_exported or self._exports_all
        self._scope.variables[name] = Variable(text, is_exported, slot)

    def assign(
        self, token: Token, *, export: bool = False, removal: tuple[int, int, str] | None = None
    ) -> None:
        """Carries out NAME=value, NAME+=value, NAME[key]=value or NAME=(items)."""
        match = ASSIGNMENT.match(token.value)
        assert match
        name, key, is_appended = match.groups()
        earlier, written = self._scope.variables.get(name), token.text[match.end() :]
        if token.items is None and key is None:
            before = [self._expander.value_of(name) or Text()] if is_appended else []
            text = Text.joined([*before, self._expander.text(written)])
            self.set(name, text, slot_at(token.site, "{name}={value}", removal), export=export)
            return
        items = dict(earlier.items or {}) if earlier and (is_appended or key) else {}
        if key is not None:
            items[self._expander.text(Text.of(key)).value] = Word(self._expander.text(written))
        for item in token.items or ():
            if keyed := re.match(r"\[([^\]]*)\]=", item.value):
                value = self._expander.text(item.text[keyed.end() :])
                items[self._expander.text(Text.of(keyed[1])).value] = Word(value)
            else:
                for word in self._expander.words(item):
                    items[str(len(items))] = word
        self._reading.spend(len(items))
        self._scope.variables[name] = Variable(is_exported=False, items=items)

    def declare(self, builtin: Token, tokens: Sequence[Token]) -> None:
        """Carries out `export`, `declare`, `local` and their like."""
        options = "".join(token.value for token in tokens if token.value.startswith("-"))
        export = (builtin.value == "export" or "x" in options) and "n" not in options
        for token in tokens:
            if match := ASSIGNMENT.match(token.value):
                self._shadow(builtin, match[1])
                removal = removal_of(token.site)
                if len(tokens) == 1 and builtin.site and token.site:
                    removal = builtin.site.start, token.site.end, f"unset {match[1]}"
                self.assign(token, export=export, removal=removal)
                continue
            for word in self._expander.words(token):
                name, equals, _ = word.value.partition("=")
                if "\0" in name:
                    self._reading.note("variables that only a command can name are left out")
                elif equals:
                    self.set(name, word.text[len(name) + 1 :], export=export)
                elif name.isidentifier():
                    self._shadow(builtin, name)
                    self._mark(name, export=export)

    def _mark(self, name: str, *, export: bool) -> None:
        if variable := self._scope.variables.get(name):
            self._scope.variables[name] = replace(variable, is_exported=export)
        elif export and (value := self._expander.value_of(name)):
            self.set(name, value, export=True)

    def _shadow(self, builtin: Token, name: str) -> None:
        if self._shadowed and builtin.value in ("local", "declare", "typeset"):
            self._shadowed[-1].setdefault(name, self._scope.variables.get(name))

    @contextlib.contextmanager
    def in_a_function(self) -> Iterator[None]:
        """Gives the variables that the block declares as local their earlier values again."""
        self._shadowed.append({})
        try:
            yield
        finally:
            for name, variable in self._shadowed.pop().items():
                self._scope.variables.pop(name, None)
                self._scope.variables |= {name: variable} if variable else {}

    @contextlib.contextmanager
    def in_front(self, tokens: Sequence[Token]) -> Iterator[None]:
        """Exports the assignments in front of a command, for the block alone."""
        with self.in_a_function():
            for token in tokens:
                name = re.split(r"\W", token.value)[0]
                self._shadowed[-1].setdefault(name, self._scope.variables.get(name))
                self.assign(token, export=True, removal=removal_of(token.site))
            yield

    def set_options(self, words: Sequence[Word]) -> None:
        """Carries out `set`, of which only `-a` and new arguments matter here."""
        for index, word in enumerate(words):
            if word.value == "--":
                self._scope.arguments = tuple(words[index + 1 :])
                return
            if word.value == "allexport" or re.fullmatch(r"[-+]\w*a\w*", word.value):
                option = words[index - 1] if word.value == "allexport" else word
                self._exports_all = option.value.startswith("-")

    def read(self, names: Sequence[str], stdin: Text | None) -> None:
        """Carries out `read`. With an empty delimiter, it takes a whole here-document."""
        for name in filter(str.isidentifier, names):
            if stdin and list(names) == ["", name]:
                self.set(name, Text.of(stdin.value.strip()))
            else:
                self.set(name, Text.of(self._reading.open_value(name, "is read from input")))

    def calculate(self, text: Text) -> Outcome:
        """Carries out `((…))`, which is a condition or changes one variable."""
        if step := _STEP.fullmatch(text.value):
            name, sign, operand = step[1], step[2] or step[3], step[4] or "1"
            result = self._expander.arithmetic(
                Text.of(f"{name} {sign} ({operand})" if sign else operand)
            )
            self.set(name, Text.of(result))
        else:
            result = self._expander.arithmetic(text)
        return None if "\0" in result else result != "0"

    def merge(self, one: Scope, other: Scope) -> None:
        """Goes on from two ways through a condition, either of which the script may take."""
        vars(self._scope).update(vars(one.copy()))
        why = "depends on the condition"
        if one.folder != other.folder:
            self._scope.folder = self._reading.open_value("folder", why)
        for name in one.variables | other.variables:
            ours, theirs = one.variables.get(name), other.variables.get(name)
            if _content(ours) == _content(theirs):
                continue
            value = self._reading.open_value(name, why)
            ways = [variable for variable in (ours, theirs) if variable]
            merged = Variable(Text.of(value), any(way.is_exported for way in ways))
            if any(way.items is not None for way in ways):
                merged = Variable(is_exported=False, items={"0": Word(merged.text, splits=True)})
            self._scope.variables[name] = merged


def _content(variable: Variable | None) -> object:
    items = variable and [item.value for item in (variable.items or {}).values()]
    return variable and (variable.text.value, variable.is_exported, items)
