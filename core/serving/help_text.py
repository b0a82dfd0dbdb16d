"""Reads the flags that an installed server's help lists, and their choices."""

import difflib
import re
from collections.abc import Mapping
from dataclasses import dataclass, replace

from rocmtune.core.io.display import without_escapes
from rocmtune.core.serving.argv import Dialect, negation
from rocmtune.core.session.server_run import UNSET
from rocmtune.core.session.settings import Value

# Only a line that begins with a flag defines one; descriptions mention flags that are gone.
_DEFINITION = re.compile(r"^ {0,4}(-{1,2}[A-Za-z].*?)(?:(?<![, ]) {2,}(.*))?$", re.MULTILINE)
_FLAG = re.compile(r"(?:^|, +)(--?[A-Za-z][\w-]*)")
_CHOICES = re.compile(r" \{([^{} ]*,[^{} ]*)\}")
_FEWEST_FLAGS = 10


@dataclass(frozen=True)
class Help:
    """A server's help says which flags and values the installed release takes."""

    dialect: Dialect
    choices: Mapping[str, tuple[str, ...]]
    """This maps each flag to its allowed values, which are empty where any value may do."""

    @classmethod
    def parse(cls, text: str, dialect: Dialect) -> "Help | None":
        """Returns the help in a text, or None if it lists too few flags to be one."""
        choices, whole = {}, replace(dialect, known=frozenset())
        for definition, remark in _DEFINITION.findall(without_escapes(text)):
            if "has been removed" not in remark:
                listed = _CHOICES.search(definition)
                for flag in _FLAG.findall(definition):
                    choices[whole.canonical(flag)] = tuple(listed[1].split(",") if listed else ())
        return cls(dialect, choices) if len(choices) >= _FEWEST_FLAGS else None

    @property
    def negatable(self) -> tuple[str, ...]:
        """Returns the flags that have a `--no-` twin."""
        return tuple(flag for flag in self.choices if negation(flag) in self.choices)

    def rejection_reason(self, flag: str, value: Value = UNSET) -> str | None:
        """Returns why the server would refuse this flag or value, or None if it would not."""
        name, dot, _ = replace(self.dialect, known=frozenset()).canonical(flag).partition(".")
        if name not in self.choices:
            # argparse takes any prefix that is not ambiguous, and vLLM takes -O3. A flag that the
            # server once had is refused all the same.
            longer = [known for known in self.choices if known.startswith(name)]
            may_be_short = self.dialect.known and name not in self.dialect.known
            if (len(longer) == 1 and may_be_short) or re.fullmatch(r"-O\d?", name):
                return None
            close = longer or difflib.get_close_matches(name, self.choices, n=1, cutoff=0.7)
            hint = f"; did you mean {' or '.join(close[:2])}?" if close else ""
            return f"it has no {flag}{hint}"
        allowed = () if dot or value == UNSET or isinstance(value, bool) else self.choices[name]
        if allowed and str(value) not in allowed:
            return f"its {flag} takes {', '.join(allowed)}, not {value}"
        return None
