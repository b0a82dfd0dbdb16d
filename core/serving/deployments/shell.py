"""Follows a script's statements to the commands that it would start, without running any of them.

A condition that the text decides is followed. Where it does not, both ways are read, and a variable
on which they differ has no known value afterwards.
"""

import os
import re
import shlex
from collections.abc import Callable, Iterable, Sequence
from typing import TYPE_CHECKING

from rocmtune.core.io.files import read_text
from rocmtune.core.serving.deployments import conditions, launchers, shell_syntax, utilities
from rocmtune.core.serving.deployments.assignments import Assigner
from rocmtune.core.serving.deployments.conditions import Outcome
from rocmtune.core.serving.deployments.expansion import Expander
from rocmtune.core.serving.deployments.shell_syntax import ASSIGNMENT, Script, Token
from rocmtune.core.serving.deployments.state import Reading, Scope
from rocmtune.core.serving.deployments.text import UNSET, Text, Word, slot_before

if TYPE_CHECKING:
    from tree_sitter import Node

LARGEST_SOURCE_BYTES = 1 << 20
_MOST_ROUNDS = 64
_DECLARATIONS = ("export", "declare", "typeset", "local", "readonly")
_PROBES = ("grep", "command", "which", "type", "hash", "curl", "nc", "pgrep", "ls")


class _Jump(Exception):
    """Leaves a script, a function or a loop. Its argument is the builtin that does so."""


def read(reading: Reading, text: Text, scope: Scope) -> None:
    """Adds what a script would start to the reading, and leaves its variables in the scope."""
    shell, before = _Shell(reading, scope), len(reading.commands)
    shell.until("exit", lambda: shell.read(text))
    if reading.is_exploring and not any(map(launchers.is_a_server, reading.commands[before:])):
        for name in list(shell.functions):
            shell.in_a_subshell(lambda name=name: shell.call(name, []))  # type: ignore[misc]


class _Shell:
    def __init__(self, reading: Reading, scope: Scope) -> None:
        self._reading, self._scope = reading, scope
        self._expander = Expander(reading, scope, self._output_of)
        self._assigner = Assigner(self._expander)
        self.functions: dict[str, tuple[Script, Node]] = {}
        self._script: Script
        self._is_in_a_condition = False
        self._output: list[str] | None = None
        """Within `$(…)`, this holds what has been printed."""

    def read(self, text: Text) -> Outcome:
        script = shell_syntax.parse(text)
        for repair in script.repairs:
            self._reading.move_to(repair)
            self._reading.note("the command is taken to go on, though a shell would end it here")
        return self._run_in(script, script.root)

    def until(self, jump: str, step: Callable[[], Outcome]) -> Outcome:
        try:
            return step()
        except _Jump as taken:
            if jump not in ("exit", taken.args[0]):
                raise
            return bool(taken.args[1])

    def in_a_subshell(self, step: Callable[[], Outcome]) -> Outcome:
        before = self._scope.copy()
        try:
            return self.until("exit", step)
        finally:
            vars(self._scope).update(vars(before))

    def call(self, name: str, arguments: Sequence[Word]) -> Outcome:
        outer, self._scope.arguments = self._scope.arguments, tuple(arguments)
        try:
            with self._assigner.in_a_function():
                return self.until("return", lambda: self._run_in(*self.functions[name]))
        finally:
            self._scope.arguments = outer

    def _run_in(self, script: Script, node: "Node") -> Outcome:
        outer, self._script = getattr(self, "_script", script), script
        try:
            return self._run(node)
        finally:
            self._script = outer

    def _run_all(self, nodes: Iterable["Node"]) -> Outcome:
        outcome: Outcome = True
        for node in nodes:
            if node.type == "&":
                self._reading.leave_out("`&`")
            elif node.is_named:
                outcome = self._run(node)
        return outcome

    def _run(self, node: "Node") -> Outcome:
        self._reading.spend(steps=1)
        match node.type:
            case "command":
                return self._command(self._script.words_of(node))
            case "list":
                return self._list(node)
            case "pipeline":
                return self._pipeline(node)
            case "subshell":
                return self.in_a_subshell(lambda: self._run_all(node.children))
            case "negated_command":
                return conditions.negated(self._condition(node.children))
            case "if_statement":
                return self._if([node, *(c for c in node.children if c.type.endswith("_clause"))])
            case "case_statement":
                [subject] = self._script.words_of(node.child_by_field_name("value"))
                items = [child for child in node.children if child.type == "case_item"]
                return self._case(self._tested(subject), items)
            case "for_statement":
                return self.until("break", lambda: self._for(node))
            case "while_statement":
                return self.until("break", lambda: self._while(node))
            case "function_definition":
                [name] = self._script.words_of(node.child_by_field_name("name"))
                self.functions[name.value] = self._script, node.named_children[-1]
                return True
        return self._run_all(node.children)

    def _condition(self, nodes: Iterable["Node"]) -> Outcome:
        outer, self._is_in_a_condition = self._is_in_a_condition, True
        try:
            return self._run_all(nodes)
        finally:
            self._is_in_a_condition = outer

    def _branch(
        self, outcome: Outcome, if_so: Callable[[], Outcome], if_not: Callable[[], Outcome]
    ) -> Outcome:
        if outcome is not None:
            return if_so() if outcome else if_not()
        line, before = self._reading.line, self._scope.copy()
        ends, outcomes, jump = [], set(), None
        for way in (if_so, if_not):
            vars(self._scope).update(vars(before.copy()))
            try:
                outcomes.add(way())
                ends.append(self._scope.copy())
            except _Jump as taken:
                jump = taken
        if jump and not ends:
            raise jump
        self._reading.line = line
        self._assigner.merge(ends[0], ends[-1])
        return outcomes.pop() if len(outcomes) == 1 and not jump else None

    def _list(self, node: "Node") -> Outcome:
        first, second = node.named_children[0], node.named_children[-1]
        if any(child.type == "&&" for child in node.children):
            return self._branch(self._run(first), lambda: self._run(second), lambda: False)
        return self._branch(self._run(first), lambda: True, lambda: self._run(second))

    def _pipeline(self, node: "Node") -> Outcome:
        outcome: Outcome = True
        for part in node.named_children:
            outcome = self.in_a_subshell(lambda part=part: self._run(part))  # type: ignore[misc]
        self._reading.leave_out("`|`")
        return outcome

    def _if(self, clauses: Sequence["Node"]) -> Outcome:
        if not clauses:
            return True
        parts = [child for child in clauses[0].children if not child.type.endswith("_clause")]
        then = next((index for index, part in enumerate(parts) if part.type == "then"), 0)
        return self._branch(
            self._condition(parts[:then]),
            lambda: self._run_all(parts[then:]),
            lambda: self._if(clauses[1:]),
        )

    def _case(self, subject: str, items: Sequence["Node"]) -> Outcome:
        if not items:
            return True
        values = items[0].children_by_field_name("value")
        patterns = [self._tested(word) for each in values for word in self._script.words_of(each)]
        return self._branch(
            conditions.either([conditions.matches(subject, pattern) for pattern in patterns]),
            lambda: self._run_all(part for part in items[0].children if part not in values),
            lambda: self._case(subject, items[1:]),
        )

    def _for(self, node: "Node") -> Outcome:
        [name] = self._script.words_of(node.child_by_field_name("variable"))
        listed = [w for v in node.children_by_field_name("value") for w in self._script.words_of(v)]
        values = self._words(listed) if listed else list(self._scope.arguments)
        if counted := re.match(r"\(\(\s*(\w+)", name.value):
            name = Token(Text.of(counted[1]))
            values = [Word.of(self._reading.open_value(counted[1], "counts a loop"))]
        for value in values:
            self._assigner.set(name.value, value.text)
            if self._is_idle_round(node.named_children[-1]) and len(values) > _MOST_ROUNDS:
                break
        return True

    def _while(self, node: "Node") -> Outcome:
        *tests, body = node.named_children
        for _ in range(_MOST_ROUNDS):
            outcome = self._condition(tests)
            outcome = conditions.negated(outcome) if node.children[0].type == "until" else outcome
            if not self._branch(outcome, lambda: not self._is_idle_round(body), lambda: False):
                break
        return True

    def _is_idle_round(self, body: "Node") -> bool:
        """Reads a loop's body once. Returns whether that changed nothing, as when it only waits."""
        before = self._scope.copy()
        self.until("continue", lambda: self._run(body))
        return before == self._scope

    def _words(self, tokens: Iterable[Token]) -> list[Word]:
        return [word for token in tokens for word in self._expander.words(token)]

    def _tested(self, token: Token) -> str:
        """Returns a word of a condition, in which a variable that is not set is empty."""
        self._reading.move_to(token.text)
        value = self._expander.text(token.text).value
        if self._reading.is_exploring:
            return value
        for name in UNSET.findall(value):
            self._reading.note(f"${name} is not set, so this condition takes it to be empty")
        return UNSET.sub("", value)

    def _command(self, tokens: list[Token]) -> Outcome:
        reading = self._reading
        if not tokens:
            raise reading.error("this is not valid shell")
        reading.move_to(tokens[0].text)
        count = next((i for i, t in enumerate(tokens) if not ASSIGNMENT.match(t.value)), None)
        if count is None:
            for token in tokens:
                self._assigner.assign(token)
            return True
        name, rest = tokens[count].value, tokens[count + 1 :]
        if name in _DECLARATIONS:
            self._assigner.declare(tokens[count], rest)
            return True
        if name in ("[", "[[", "test"):
            tested = [self._tested(token) for token in (rest if name == "test" else rest[:-1])]
            return conditions.test(tested, has_patterns=name == "[[")
        if name.startswith("(("):
            return self._assigner.calculate(tokens[count].text[2:-2])
        line, words, stdin = reading.line, self._words(tokens[count:]), self._stdin(tokens)
        reading.line = line
        if any(token.is_redirected for token in tokens):
            reading.leave_out("a redirection")
        if not words:
            return True
        if words[0].value in self.functions:
            with self._assigner.in_front(tokens[:count]):
                return self.call(words[0].value, words[1:])
        if self._is_a_builtin(words, stdin):
            return None if words[0].value in ("read", "getopts") else words[0].value != "false"
        if self._output is not None:
            self._output.append(utilities.output_of(words, stdin, self._scope) or "\0")
        with self._assigner.in_front(tokens[:count]):
            scope = self._scope.of_a_child()
        # A variable that another file sets can be overridden only on the command itself.
        if not scope.is_in_a_container or not all(v.slot for v in scope.variables.values()):
            gap = launchers.gap_before(reading, tokens[count].site) if count else " "
            in_front = slot_before(tokens[count].site, f"{{name}}={{value}}{gap}")
            scope.new_variables = in_front or scope.new_variables
        launchers.start(reading, words, scope, stdin, read)
        return None if self._is_in_a_condition or words[0].value in _PROBES else True

    def _stdin(self, tokens: Sequence[Token]) -> Text | None:
        token = next((token for token in tokens if token.stdin), None)
        if token is None or token.stdin is None or token.is_stdin_literal:
            return token.stdin if token else None
        return self._expander.text(token.stdin, "heredoc")

    def _is_a_builtin(self, words: list[Word], stdin: Text | None) -> bool:
        """Does what a builtin does to the shell's state. Returns False for any other command."""
        scope, (name, *values) = self._scope, [word.value for word in words]
        names = [value for value in values if not value.startswith("-")]
        match name:
            case "unset":
                for each in names:
                    scope.remove(each)
            case "cd" | "pushd":
                scope.folder = os.path.normpath(os.path.join(scope.folder, *names[:1]))  # noqa: PTH118
            case "set":
                self._assigner.set_options(words[1:])
            case "shift":
                scope.arguments = scope.arguments[conditions.calculate("".join(names)) or 1 :]
            case "exit" if self._is_a_guard(values):
                pass
            case "exit" | "return" | "break" | "continue":
                raise _Jump(name, values in ([], ["0"]))
            case "read" | "mapfile" | "readarray":
                self._assigner.read(names, stdin)
            case "eval" if not self._reading.is_literal:
                self.read(Text.joined((word.text for word in words[1:]), " "))
            case "source" | "." if not self._reading.is_literal:
                self._source(names[0] if names else "")
            case _:
                return name in (":", "true", "false", "getopts")
        return True

    def _is_a_guard(self, values: list[str]) -> bool:
        """While exploring, a script that fails for want of a value is read on."""
        return self._reading.is_exploring and values not in ([], ["0"])

    def _source(self, name: str) -> None:
        folders = (self._scope.folder, self._reading.home / self._scope.folder)
        paths = [os.path.join(folder, name) for folder in folders]  # noqa: PTH118
        path = next(filter(os.path.isfile, paths), None)
        is_a_setup = re.search(r"activate|conda|profile|bashrc", os.path.basename(name))  # noqa: PTH119
        if path is None or is_a_setup or self._scope.is_in_a_container:
            shown = shlex.quote(name) if "\0" not in name else "a file"
            self._reading.note(f"{shown} was not read, so whatever it sets is left out")
            return
        text = read_text(self._reading.home.joinpath(os.path.abspath(path)), LARGEST_SOURCE_BYTES)  # noqa: PTH100
        self._reading.spend(len(text))
        self.until("return", lambda: self.read(Text.of(text.replace("\r\n", "\n"))))

    def _output_of(self, text: Text) -> str:
        """Returns what `$(…)` yields, if it only uses utilities whose output is plain to see."""
        reading, outer = self._reading, self._output
        line, commands, left_out = reading.line, len(reading.commands), len(reading.left_out)
        printed: list[str] = []
        self._output = printed
        try:
            self.in_a_subshell(lambda: self.read(text))
        finally:
            self._output, reading.line = outer, line
        started = reading.commands[commands:]
        is_piped = any(what == "`|`" for _, what in reading.left_out[left_out:])
        reading.commands[commands:] = filter(launchers.is_a_server, started)
        del reading.left_out[left_out:]
        if printed and "\0" not in printed and not is_piped:
            return "".join(printed).rstrip("\n")
        program = re.search(r"[A-Za-z][\w.-]*", text.value)
        name = f"OUTPUT_OF_{program[0].upper() if program else 'COMMAND'}"
        if reading.why_unknown.get(name):
            name += f"_{len(reading.why_unknown)}"
        return reading.open_value(name, "is the output of a command")
